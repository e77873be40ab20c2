"""An audit's events as a tree of short lines, for the terminal and the HTML page alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..core import events, spec
from ..core.budget import Usage
from ..core.display import one_line
from ..core.events import Event
from ..core.wire import Values, as_text

Tone = Literal["plain", "quiet", "good", "open", "bad"]
QUOTE = 100
"""The most characters of one value in a line."""

# The tree's own strokes, so that text which a terminal wraps cannot pass for a branch.
_STROKES = re.compile("[\u2500-\u257f]")
_NAME = re.compile(r"[\w.@/#-]{1,255}")


@dataclass
class Node:
    """One line. Its label is Retinue's own word, and whatever others wrote is quoted in its text."""

    label: str
    text: str
    tone: Tone = "plain"
    events: list[Event] = field(default_factory=list[Event])
    children: list["Node"] = field(default_factory=list["Node"])

    def add(self, node: "Node") -> "Node":
        self.children.append(node)
        return node


def quoted(value: Any) -> str:
    """As JSON, so that it has a clear end, and cut short."""
    text = as_text([value[: QUOTE + 1] if isinstance(value, str) else value])[1:-1]
    if len(text) > QUOTE + 2:
        text = text[:QUOTE].rstrip("\\") + ('…"' if isinstance(value, str) else "…")
    return _STROKES.sub(lambda found: ascii(found[0])[1:-1], one_line(text))


def name(text: str) -> str:
    return text if _NAME.fullmatch(text) else quoted(text)


def cost(usage: Usage) -> list[str]:
    return [
        text
        for amount, text in [(usage.tokens, f"{usage.tokens:,} tokens"), (usage.cost, f"${usage.cost:.4f}")]
        if amount
    ]


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def totals(listed: Sequence[Event]) -> list[str]:
    kinds = [event.kind for event in listed]
    counted = [count(kinds.count(kind), kind) for kind in ("turn", "call", "handover", "request") if kind in kinds]
    span = max(event.time for event in listed) - min(event.time for event in listed)
    gaps = [f"INCOMPLETE: {count(kinds.count('missing'), 'gap')}"] if "missing" in kinds else []
    return [*gaps, *counted, *cost(events.spent(listed)), duration(span.total_seconds())]


def line(event: Event) -> Node:
    """What one event says, on its own."""
    label, text, tone = _words(event)
    return Node(label, text.strip(), tone, [event])


def _words(event: Event) -> tuple[str, str, Tone]:
    match event:
        case events.Session():
            how = f"{name(event.workflow_id)} with {name(event.agent)}" if event.how == "started" else event.how
            return "session", f"{how}, {event.time:%F %T} UTC", "plain"
        case events.Workflow():
            return "workflow", f"{name(event.name)} as {name(event.workflow_id)}", "plain"
        case events.Handover():
            said = count(len(event.history), "earlier message") if event.history else "no conversation"
            return "handover", _listed(said, _pairs(event.inputs), f"task {quoted(event.task)}"), "plain"
        case events.Message():
            return "message", f"{name(event.user)}: {_listed(quoted(event.text), _pairs(event.variables))}", "plain"
        case events.Turn():
            return f"turn {event.turn}", "", "plain"
        case events.Plan():
            outcome = "not used" if not event.used else event.status
            return "plan", _listed(outcome, _tries(event), event.text and quoted(event.text)), "quiet"
        case events.Call(name=spec.ASK):
            return "call", spec.ASK, "plain"
        case events.Call():
            label = "call" if event.choice in ("builtin", "unknown") else event.choice
            return label, f"{name(event.name)}({_pairs(event.arguments)})", "plain"
        case events.Result():
            text = _listed(_tries(event), "" if event.used else "too late to be used", quoted(event.text))
            return event.status, text, "good" if event.status == "ok" else "bad"
        case events.Reply():
            ok = event.status == "ok"
            text = _listed(quoted(event.text), _pairs(event.outputs))
            return "reply" if ok else event.status, text, "plain" if ok else "bad"
        case events.Request():
            who = f"{event.quorum} of {', '.join(map(name, event.by))}" if event.by else name(event.user)
            return event.request, f"from {who}: {quoted(event.question or event.why)}", "open"
        case events.Decision():
            text = _listed(f"by {name(event.by)}", "signed", event.reason and quoted(event.reason))
            return ("approved", text, "good") if event.verdict == "approve" else ("rejected", text, "bad")
        case events.Answer():
            return "answered", f"by {name(event.by)}: {quoted(event.text)}", "good"
        case events.Refused():
            what = "a signal" if event.signal or not event.message else "a message"
            return "refused", f"{what}{event.by and f' from {name(event.by)}'}: {quoted(event.why)}", "bad"
        case events.Unjudged():
            return "unjudged", f"signal {name(event.signal)}", "open"
        case events.Announced():
            return "webhook", _listed(event.status, _tries(event)), "quiet" if event.status == "ok" else "bad"
        case events.Settled():
            return event.ending, "", "good" if event.ending in ("approved", "answered") else "bad"
        case events.Resolution():
            found = f"{name(event.caller)} {'took' if event.done else 'did not take'} effect"
            return "resolved", _listed(f"by {name(event.by)}: {found}", event.note and quoted(event.note)), "plain"
        case events.Interrupted():
            return event.how, _listed("requested", event.why and quoted(event.why)), "bad"
        case events.Ended():
            done = event.how == "completed"
            return "closed" if done else event.how, event.why and quoted(event.why), "quiet" if done else "bad"
        case events.Missing():
            return "missing", f"{name(event.workflow_id)}: {event.why}", "bad"


def _listed(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _pairs(values: Values) -> str:
    return ", ".join(f"{name(key)}={quoted(value)}" for key, value in values.items())


def _tries(event: events.Tried) -> str:
    if event.attempts < 2:
        return ""
    return f"{event.attempts} attempts{event.last_failure and f' (last failure {quoted(event.last_failure)})'}"


def outline(listed: Sequence[Event]) -> list[Node]:
    """Every event is in exactly one node. Those that would only repeat a line share its node."""
    builder = _Builder(listed)
    for event in listed:
        builder.add(event)
    for node in builder.unfinished.values():
        node.add(Node("no result", "", "open"))
    return builder.top.children


class _Builder:
    def __init__(self, listed: Sequence[Event]) -> None:
        self.top = Node("", "")
        self.unfinished: dict[tuple[str, str], Node] = {}
        self._homes: dict[str, Node] = {}
        """Each workflow's own node."""
        self._turns: dict[str, Node] = {}
        self._calls: dict[str, Node] = {}
        self._before_reset: set[str] = set()
        self._messages: dict[tuple[str, str], events.Message] = {}
        self._taken = {(each.workflow_id, each.message) for each in listed if isinstance(each, events.Turn)}
        self._answers = {each.message for each in listed if isinstance(each, events.Answer)}
        self._foreign = {each.workflow_id for each in listed if isinstance(each, events.Workflow)}
        self._held: dict[tuple[str, str], list[Event]] = {}

    def add(self, event: Event) -> None:
        own, node = event.workflow_id, line(event)
        home = self._homes.get(own)
        place = self._turns.get(own) or home or self._above(event)
        match event:
            case events.Session() | events.Workflow() if home is None:
                self._homes[own] = place.add(node)
            case events.Session() if event.how == "continued":
                place.events.append(event)
            case events.Request():
                self._homes[own] = self._above(event).add(node)
            case events.Handover():
                above = self._above(event)
                if above is not self._calls.get(event.caller):
                    above = above.add(Node("agent", name(event.agent)))
                above.text = f"{name(event.agent)} as {name(own)}"
                self._homes[own] = above
                above.add(node)
            case events.Message():
                self._messages[own, event.message] = event
                if (own, event.message) in self._taken:
                    self._held.setdefault((own, event.message), []).append(event)
                elif event.message in self._answers:
                    place.events.append(event)
                else:
                    place.add(node)
            case events.Turn():
                if message := self._messages.get((own, event.message)):
                    node.text = line(message).text
                node.events[:0] = self._held.pop((own, event.message), [])
                self._turns[own] = (home or place).add(node)
            case events.Plan() if event.attempts < 2 and event.used:
                place.events.append(event)
            case events.Call():
                (self._call(f"{own}#{event.within}") or place).add(node)
                self._before_reset.discard(f"{own}#{event.call}")
                self._calls[f"{own}#{event.call}"] = self.unfinished[event.run_id, event.call] = node
                if event.choice == "agent":
                    node.add(Node("why", _listed(*map(quoted, filter(None, [event.reason, event.description])))))
            case events.Result():
                self._result(event, node, self._call(f"{own}#{event.call}") or place)
            case events.Reply():
                place.add(node)
                self._turns.pop(own, None)
            case events.Settled() if event.by and event.ending in ("approved", "rejected", "answered"):
                place.events.append(event)
            case events.Interrupted(how="reset"):
                self._turns[own] = (home or place).add(node)
                self._before_reset |= {key for key in self._calls if key.startswith(f"{own}#")}
            case events.Ended():
                place.add(node)
                self._turns.pop(own, None)
            case _:
                place.add(node)

    def _result(self, event: events.Result, node: Node, call: Node) -> None:
        self.unfinished = {key: each for key, each in self.unfinished.items() if each is not call}
        last = call.children[-1].events[-1:] if call.children else []
        if last and isinstance(last[0], events.Reply) and (last[0].status, last[0].text) == (event.status, event.text):
            call.events.append(event)
        else:
            call.add(node)

    def _call(self, key: str) -> Node | None:
        """A call that was chosen before a reset and goes on after it gets a second line, below the reset."""
        if key in self._before_reset and (turn := self._turns.get(key.rpartition("#")[0])):
            self._before_reset.remove(key)
            self._calls[key] = turn.add(Node(self._calls[key].label, self._calls[key].text))
        return self._calls.get(key)

    def _above(self, event: Event) -> Node:
        """Where a workflow's first event belongs."""
        parent = event.parent_id or ""
        call = None if parent in self._foreign else self._call(getattr(event, "caller", ""))
        return call or self._turns.get(parent) or self._homes.get(parent) or self.top
