"""What one version of the definitions allows that the one before did not."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from . import handover
from .catalog import Catalog, Choice, McpSource
from .chains import Bar, Graph
from .decisions import eligible, person
from .definitions import Knowledge, Link, Rule, ToolUse
from .errors import Location, Problem
from .reach import Reach, grantees, survey, verdict
from .tools import Tool


@dataclass(frozen=True)
class Change:
    kind: Literal["reach", "rule", "handover", "target"]
    problem: Problem
    reach: Reach | None = None
    """For the kind `reach`: the verdict as it now is."""


def newly_allowed(old: Catalog, new: Catalog, reached: Sequence[Reach]) -> list[Change]:
    """`reached` is the survey of `new`. A change that only tightens is not listed."""
    return [
        *_reach(survey(Graph(old), grantees(new)), reached, new.agents),
        *(Change("rule", each) for each in _rules(old, new)),
        *(Change("handover", each) for each in _handover(old, new)),
        *(Change("target", each) for each in _targets(old, new)),
    ]


def _reach(earlier: Sequence[Reach], reached: Sequence[Reach], agents: Container[str]) -> Iterator[Change]:
    known: dict[tuple[str, str, str], list[Reach]] = {}
    for each in earlier:
        if each.chain:  # A verdict that was only possible must not hide one that is now real.
            known.setdefault((each.caller, each.agent, each.choice.offer.name), []).append(each)
    for now in (each for each in reached if each.verdict != "denied"):
        before = known.get((now.caller, now.agent, now.choice.offer.name), [])
        if not before and now.choice.offer.kind == "agent" and now.choice.offer.name in agents:
            continue  # The link was plain, which is looser, or it is new and is reported as a handover.
        if not any(_covers(each, now) for each in before):
            best = min(before, key=lambda each: each.before | each.own, default=None)
            was = _standing(best, now) if best else "out of reach"
            call = f"{now.caller} {'can' if now.chain else 'can possibly'} reach {now.choice.offer.name}"
            message = f"{call} of {now.agent}: {_standing(now, best)} (was {was})."
            yield Change("reach", Problem(now.choice.at, message), now)


def _covers(then: Reach, now: Reach) -> bool:
    """Whether `then` already allowed all that `now` does."""
    if then.choice.offer.effect == "read" != now.choice.offer.effect:
        return False
    if then.own >= Bar.CONDITIONAL and then.choice.permission != now.choice.permission:
        return False  # Other people decide now.
    return all(
        was & ~Bar.CONSENT <= bars & ~Bar.CONSENT and was & Bar.CONSENT <= bars & Bar.CONSENT
        for was, bars in ((then.own, now.own), (_strictest(then.before), _strictest(now.before)))
    )


def _strictest(bars: Bar) -> Bar:
    return bars & ~Bar.CONDITIONAL if bars & Bar.APPROVAL else bars


def _standing(reach: Reach, other: Reach | None) -> str:
    """The verdict in a few words, with whatever sets it apart from the other."""
    if reach.verdict == "denied":
        return "denied"
    words = [verdict(reach.own), *(["with consent"] if reach.own & Bar.CONSENT else [])]
    if other and other.choice.permission != reach.choice.permission:
        words.append(f"under {reach.choice.permission or 'no permission'}")
    if other and other.choice.offer.effect != reach.choice.offer.effect:
        words.append("as a read" if reach.choice.offer.effect == "read" else "as a write")
    if reach.before:
        words.append(f"behind a link's {verdict(reach.before) if reach.before > Bar.CONSENT else 'consent'}")
    return " ".join(words)


def _rules(old: Catalog, new: Catalog) -> Iterator[Problem]:
    was, now = old.definitions.approvals, new.definitions.approvals
    for permission in {**was, **now}:
        at, then, rule = ("approvals", permission), was.get(permission), now.get(permission)
        if then and then.also_when is not None and then.also_when != (rule and rule.also_when):
            instead = f", but when {rule.also_when}" if rule and rule.also_when is not None else ""
            yield Problem(at, f"{permission} no longer needs approval when {then.also_when}{instead}.")
        if rule and not then:
            yield Problem(at, f"{', '.join(rule.by)} can now approve escalations to {permission}.")
        if rule and then:
            yield from _rule(old, new, permission, then, rule)


def _rule(old: Catalog, new: Catalog, permission: str, then: Rule, rule: Rule) -> Iterator[Problem]:
    at = ("approvals", permission)
    if rule.quorum < then.quorum:
        yield Problem((*at, "quorum"), f"The quorum for {permission} falls from {then.quorum} to {rule.quorum}.")
    if rule.expires > then.expires:
        hours = f"{rule.expires / 3600:g}h (was {then.expires / 3600:g}h)"
        yield Problem((*at, "expires"), f"A request for {permission} can be approved for {hours}.")
    before = eligible(old.definitions, then)
    for name in eligible(new.definitions, rule):
        if name not in before:
            yield Problem(("approvers", name), f"{name} can now approve {permission}.")
            continue
        if new.keys[name] != old.keys[name]:
            yield Problem(("approvers", name, "key"), f"{name} approves {permission} with a new key.")
        if (was := person(old.definitions, name)) != (now := person(new.definitions, name)):
            message = f"{name} now counts as {now}, so can approve {permission} in the sessions of {was}."
            yield Problem(("approvers", name, "user"), message)


def _handover(old: Catalog, new: Catalog) -> Iterator[Problem]:
    for agent, choices in new.choices.items():
        earlier = old.choices.get(agent, {})
        for name, choice in choices.items():
            if isinstance(choice.source, Link):
                then = earlier[name].source if name in earlier else None
                gains = _link(then if isinstance(then, Link) else None, choice.source)
                if isinstance(then, Link):
                    written = earlier[name].offer.parameters["properties"]
                    gains += [
                        f"lets the planner write {key}"
                        for key in choice.offer.parameters["properties"]
                        if key not in written
                    ]
                if gains:
                    yield Problem(choice.at, f"The link {agent} → {name} {'; '.join(gains)}.")
        for variable in old.private(agent) if agent in old.agents else ():
            if variable not in new.private(agent):
                yield Problem(("agents", agent), f"{variable} is no longer private in {agent}.")


def _link(then: Link | None, link: Link) -> list[str]:
    gains: list[str] = [] if then else ["is new"]
    if _turns(link) > (_turns(then) if then else 0):
        gains.append(f"hands over history: {link.history}" + (f" (was {then.history})" if then else ""))
    gains += [
        f"binds {key} to {value}"
        for key, value in link.inputs.items()
        if not then or key not in then.inputs or then.inputs[key] != value
    ]
    if then and then.permission and then.permission != link.permission:
        gains.append(f"no longer needs {then.permission}")
    if then and then.confirm and not link.confirm:
        gains.append("no longer needs the user's consent")
    if then and then.hidden and not link.hidden:
        gains.append("is now offered to the planner")
    return gains


def _turns(link: Link) -> float:
    turns = handover.earlier_turns(link)
    return float("inf") if turns is None else turns


def _targets(old: Catalog, new: Catalog) -> Iterator[Problem]:
    """Calls that keep their name and their verdict, but are not what they were."""
    for agent, choices in new.choices.items():
        for name, choice in choices.items():
            if then := old.choices.get(agent, {}).get(name):
                (was, _), (now, at) = _target(old, then), _target(new, choice)
                if was != now and now:
                    yield Problem(at, f"{name} of {agent} now goes to {now} (was {was or 'within this file'}).")
                if (then.offer.effect, choice.offer.effect) in (("write", "idempotent"), ("write", "read")):
                    yield Problem(choice.at, f"{name} of {agent} ran at most once, and can now be retried.")
                if then.offer.hidden and not choice.offer.hidden and not isinstance(choice.source, Link):
                    yield Problem(choice.at, f"{name} of {agent} is now offered to the planner.")


def _target(catalog: Catalog, choice: Choice) -> tuple[str, Location]:
    """What carries the call out, and where that is written."""
    source, name = choice.source, choice.offer.name
    if isinstance(source, Tool):
        references = (key for key, each in catalog.functions.items() if each is source)
        return next(references, source.name), choice.at
    if isinstance(source, ToolUse):
        return f"{choice.offer.target} on {source.task_queue or 'its own task queue'}", choice.at
    if isinstance(source, Knowledge):
        return f"the folder {source.folder}", choice.at
    if isinstance(source, McpSource):
        server = catalog.definitions.mcp_servers[source.server]
        variables = ", ".join(sorted([*server.env, *server.headers.values()])) or "no variables"
        return f"{server.url or ' '.join(server.command or [])} with {variables}", (
            "mcp_servers",
            source.server,
        )
    if isinstance(source, Link) and (service := catalog.definitions.services.get(name)):
        token = f" with {service.token_env}" if service.token_env else ""
        return f"{service.a2a or service.task_queue}{token}", ("services", name)
    return "", choice.at
