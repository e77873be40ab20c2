"""The one gate that every call passes, in its own activity, just before it acts."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from .authority import rule_on
from .catalog import Catalog, Choice
from .decisions import Tally
from .errors import ToolError
from .privacy import Mask
from .protocol import Block, CallJob
from .requests import Kind, RemoteTask, Request, Settled, Subject
from .transcript import Result, Status
from .wire import Values, canonical


@dataclass(frozen=True)
class Gate:
    catalog: Catalog
    job: CallJob
    choice: Choice
    arguments: Values
    """Checked and complete: exactly what would run."""
    mask: Mask
    namespace: str
    workflow_id: str
    reset: str
    now: datetime

    def check(self, normalise: Callable[[Values], Values]) -> Result | Request | None:
        """A result that ends the call, a request that must be settled first, or None to go ahead.

        `normalise` spells the arguments of an earlier call as `arguments` are spelt.
        """
        job, choice = self.job, self.choice
        ruling = rule_on(self.catalog, self.chain, job.scope.user, choice, self.arguments)
        if ruling.verdict == "denied":
            return self._end("denied", f"Denied: {ruling.why}.")
        if choice.offer.effect == "write" and not job.once:
            return self._end("denied", f"{job.call.name} became a write during this turn. Try it in the next.")

        for block in job.blocks:
            if block.why == "unknown" and self._repeats(block, normalise):
                text = "The same call was made before and may have taken effect."
                return self._end("blocked", f"{text} A person must resolve {block.id} before it can run again.")
            # Twin calls have a request each, and rejecting one must not undo the approval of the other.
            if block.why == "rejected" and not job.settled and self._repeats(block, normalise):
                return self._end("blocked", "A person already declined this call. Do not try it again.")

        repeats_reset = bool(self.reset) and choice.offer.effect == "write"
        if choice.confirm and not self.settled("consent"):
            return self.ask("consent", why=f"{job.call.name} needs the user's consent")
        if ruling.verdict == "approval" and not self._approved():
            rule = self.catalog.definitions.approvals[choice.permission or ""]
            why = f"{ruling.why}; {_RESET}" if repeats_reset else ruling.why
            return self.ask("approval", why=why, by=rule.by, quorum=rule.quorum, expires=rule.expires)
        if repeats_reset and ruling.verdict == "free" and not self.settled("consent"):
            return self.ask("consent", why=_RESET)
        return None

    def ask(self, kind: Kind, **details: Any) -> Request:
        announce = self.catalog.definitions.webhook is not None
        details.setdefault("resume", self.resume)
        return Request(kind=kind, subject=self._subject, announce=announce, **details)

    @property
    def resume(self) -> RemoteTask | None:
        """The A2A task that this call has already begun."""
        return self.job.settled[-1].opened.request.resume if self.job.settled else None

    def settled(self, kind: Kind) -> list[Settled]:
        """The requests of this kind that were settled in favour of exactly this call."""
        return [
            each
            for each in self.job.settled
            if each.ending in ("approved", "answered")
            and each.opened.request.kind == kind
            and each.opened.request.subject == self._subject
        ]

    @cached_property
    def chain(self) -> list[str]:
        return [*self.job.scope.callers, self.catalog.link(self.job.agent)]

    @cached_property
    def _subject(self) -> Subject:
        job = self.job
        return Subject(
            session=job.scope.session,
            user=job.scope.user,
            chain=self.chain,
            call=f"{self.workflow_id}#{job.call.id}",
            tool=job.call.name,
            permission=self.choice.permission,
            arguments=self.mask.variables(self.arguments),
            variables=self.mask.variables(job.variables),
            unmasked=hashlib.sha256(canonical([job.scope.origin, self.arguments, job.variables])).hexdigest(),
            reset=self.reset if self.choice.offer.effect == "write" else "",
        )

    def _approved(self) -> bool:
        """Signatures are checked again here, so a key withdrawn since the decision no longer counts."""
        return any(
            Tally(self.catalog, self.namespace, each.opened, self.now, each.decisions).approved
            for each in self.settled("approval")
        )

    def _repeats(self, block: Block, normalise: Callable[[Values], Values]) -> bool:
        if block.tool != self.choice.offer.target:
            return False
        try:
            # A default such as a new UUID spells the same call differently each time.
            return block.arguments == self.job.call.arguments or normalise(block.arguments) == self.arguments
        except ToolError:
            return False

    def _end(self, status: Status, text: str) -> Result:
        return Result(call=self.job.call.id, status=status, text=text)


_RESET = "the workflow was reset, so this write may already have run"
