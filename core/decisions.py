"""Signing a decision, and judging whether one counts under the current rules."""

import hashlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from . import keys
from .catalog import Catalog
from .definitions import Definitions, Rule
from .requests import Answer, Decision, Judgement, Opened, consents
from .wire import canonical

CLOCK_SKEW = timedelta(minutes=5)


def decide(
    key: keys.PrivateKey,
    namespace: str,
    opened: Opened,
    verdict: Literal["approve", "reject"],
    now: datetime,
    reason: str = "",
) -> Decision:
    unsigned = Decision(verdict=verdict, reason=reason, time=now.isoformat(), key=keys.public_line(key), signature="")
    return unsigned.replace(signature=keys.sign(key, signed_bytes(namespace, opened, unsigned)))


def signed_bytes(namespace: str, opened: Opened, decision: Decision) -> bytes:
    """What a signature covers. The request's digest takes in everything that the approver is shown."""
    shown = hashlib.sha256(canonical(opened.request.model_dump(mode="json", exclude_defaults=True)))
    covered = [namespace, opened.id, opened.run_id, decision.verdict, decision.reason, decision.time]
    return canonical(["retinue.decision/1", *covered, shown.hexdigest()])


def person(definitions: Definitions, approver: str) -> str:
    """Approvers with the same `user` are one person."""
    return (definitions.approvers[approver].user or approver).strip().casefold()


def eligible(definitions: Definitions, rule: Rule) -> list[str]:
    """The approvers whom the rule names, by name or by role."""
    return [name for name, each in definitions.approvers.items() if not {name, *each.roles}.isdisjoint(rule.by)]


class Tally:
    """The decisions on one request, judged against the catalog as it is now."""

    def __init__(
        self, catalog: Catalog, namespace: str, opened: Opened, now: datetime, earlier: Sequence[Decision]
    ) -> None:
        self._catalog, self._namespace, self._opened, self._now = catalog, namespace, opened, now
        self._rule = catalog.definitions.approvals.get(opened.request.subject.permission or "")
        self._people: set[str] = set()
        self.approved = False
        for decision in earlier:
            self.add(decision)

    def add(self, decision: Decision) -> Judgement:
        if not keys.verifies(decision.key, decision.signature, signed_bytes(self._namespace, self._opened, decision)):
            return Judgement(note="The signature is not valid for this request.", decision=decision)
        approver = next((name for name, key in self._catalog.keys.items() if key == decision.key), None)
        if approver is None:
            return Judgement(note="The key belongs to no approver.", decision=decision)
        judged = Judgement(by=approver, decision=decision)
        if refusal := self._refusal(approver, decision):
            return judged.replace(note=refusal)
        assert self._rule
        if decision.verdict == "reject":
            return judged.replace(counted=True, ends="rejected")
        self._people.add(person(self._catalog.definitions, approver))
        self.approved = len(self._people) >= self._rule.quorum
        note = f"{len(self._people)} of {self._rule.quorum} approvals."
        return judged.replace(counted=True, note=note, ends="approved" if self.approved else None)

    def _refusal(self, approver: str, decision: Decision) -> str | None:
        definitions, opened, subject = self._catalog.definitions, self._opened, self._opened.request.subject
        if self._catalog.fault:
            return "The agents file is invalid, so no decision can be checked. Mend it and decide again."
        if opened.request.kind != "approval":
            return "This request is for the session's user to answer."
        if self._rule is None or approver not in eligible(definitions, self._rule):
            return f"{approver} may not decide on {subject.permission}."
        if person(definitions, approver) == subject.user.name.strip().casefold():
            return "Nobody decides on a request of their own session."
        if self._now >= opened.time + timedelta(seconds=min(self._rule.expires, opened.request.expires)):
            return "The request has expired."
        try:
            timely = opened.time - CLOCK_SKEW <= datetime.fromisoformat(decision.time) <= self._now + CLOCK_SKEW
        except (ValueError, TypeError):
            timely = False
        if not timely:
            return "The decision's time is outside the life of the request. Check the signer's clock."
        if decision.verdict == "approve" and person(definitions, approver) in self._people:
            return f"{approver} has already approved."
        return None


def judge_answer(opened: Opened, answer: Answer) -> Judgement:
    request = opened.request
    if request.kind == "approval":
        return Judgement(note="An approval needs a signed decision.", answer=answer)
    if (answer.session, answer.user) != (request.subject.session, request.subject.user.name):
        return Judgement(note="Only the session's user may answer.", answer=answer)
    counted = Judgement(counted=True, by=answer.user, answer=answer)
    if request.kind == "question":
        return counted.replace(ends="answered")
    if (agreed := consents(answer.text)) is None:
        return Judgement(note="Answer yes or no.", answer=answer)
    return counted.replace(ends="approved" if agreed else "rejected")
