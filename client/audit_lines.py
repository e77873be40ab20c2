"""An event as one short line, for the terminal, the HTML page and chat alike."""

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
            return "handover", joined(said, _pairs(event.inputs), f"task {quoted(event.task)}"), "plain"
        case events.Message():
            return "message", f"{name(event.user)}: {joined(quoted(event.text), _pairs(event.variables))}", "plain"
        case events.Turn():
            return f"turn {event.turn}", "", "plain"
        case events.Plan():
            outcome = "not used" if not event.used else event.status
            return "plan", joined(outcome, _tries(event), event.text and quoted(event.text)), "quiet"
        case events.Call(name=spec.ASK):
            return "call", spec.ASK, "plain"
        case events.Call():
            label = "call" if event.choice in ("builtin", "unknown") else event.choice
            return label, f"{name(event.name)}({_pairs(event.arguments)})", "plain"
        case events.Result():
            text = joined(_tries(event), "" if event.used else "too late to be used", quoted(event.text))
            return event.status, text, "good" if event.status == "ok" else "bad"
        case events.Reply():
            ok = event.status == "ok"
            text = joined(quoted(event.text), _pairs(event.outputs), *cost(event.total))
            return "reply" if ok else event.status, text, "plain" if ok else "bad"
        case events.Request():
            who = f"needs {event.quorum} of {', '.join(map(name, event.by))}" if event.by else f"for {name(event.user)}"
            return event.request, f"{who}: {quoted(event.question or event.why)}", "open"
        case events.Decision():
            text = joined(f"by {name(event.by)}", "signed", event.reason and quoted(event.reason))
            return ("approved", text, "good") if event.verdict == "approve" else ("rejected", text, "bad")
        case events.Answer():
            return "answered", f"by {name(event.by)}: {quoted(event.text)}", "good"
        case events.Refused():
            what = "a signal" if event.signal or not event.message else "a message"
            return "refused", f"{what}{event.by and f' from {name(event.by)}'}: {quoted(event.why)}", "bad"
        case events.Unjudged():
            return "unjudged", f"signal {name(event.signal)}", "open"
        case events.Announced():
            return "webhook", joined(event.status, _tries(event)), "quiet" if event.status == "ok" else "bad"
        case events.Settled():
            return event.ending, "", "good" if event.ending in ("approved", "answered") else "bad"
        case events.Resolution():
            found = f"{name(event.caller)} {'took' if event.done else 'did not take'} effect"
            return "resolved", joined(f"by {name(event.by)}: {found}", event.note and quoted(event.note)), "plain"
        case events.Interrupted():
            return event.how, joined("requested", event.why and quoted(event.why)), "bad"
        case events.Ended():
            done = event.how == "completed"
            return "closed" if done else event.how, event.why and quoted(event.why), "quiet" if done else "bad"
        case events.Missing():
            return "missing", f"{name(event.workflow_id)}: {event.why}", "bad"


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _pairs(values: Values) -> str:
    return ", ".join(f"{name(key)}={quoted(value)}" for key, value in values.items())


def _tries(event: events.Tried) -> str:
    if event.attempts < 2:
        return ""
    return f"{event.attempts} attempts{event.last_failure and f' (last failure {quoted(event.last_failure)})'}"
