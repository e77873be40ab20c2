"""An audit as one HTML page. It has no script, and its policy lets it load nothing."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from typing import Any

from ..core.display import visible
from ..core.events import Event
from .audit_lines import Node, duration, line, name, totals
from .audit_outline import outline
from .audit_timeline import Bar, Timeline

STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1c2330, #e4e8ef); --dim: light-dark(#5d6778, #9aa4b5);
  --paper: light-dark(#fff, #14181f); --wash: light-dark(#f3f5f8, #1e242e); --rule: light-dark(#d5dae3, #343d4c);
  --good: light-dark(#16713a, #5fcf8a); --bad: light-dark(#b42318, #ff8f85); --open: light-dark(#946200, #f0b94b); }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 72rem;
  margin: 0 auto; padding: 1.5rem; }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1rem; margin: 1.5rem 0 .5rem; }
p { margin: .25rem 0; color: var(--dim); }
.lanes { display: grid; grid-template-columns: fit-content(12rem) minmax(0, 1fr); gap: 3px .75rem; }
.lanes > span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
svg { width: 100%; height: 24px; display: block; overflow: visible; }
svg text { font-size: 11px; fill: var(--dim); text-anchor: middle; }
.active { --fill: var(--rule); } .plan { --fill: #6f7fe8; } .call { --fill: #2f9e8f; }
.request { --fill: #e8a82f; } .fault { --fill: #dd4b3e; } .short { --fill: var(--wash); }
rect { fill: var(--fill); stroke: var(--fill); } a:hover rect { stroke: var(--ink); }
.key { font-size: .85rem; }
.key span::before { content: ""; display: inline-block; width: .75em; height: .75em; margin-right: .35em;
  background: var(--fill); outline: 1px solid var(--rule); }
.key span { margin-right: 1em; white-space: nowrap; }
ul { list-style: none; margin: 0; padding: 0; }
li > ul { margin-left: .4rem; padding-left: 1rem; border-left: 1px solid var(--rule); }
summary { display: flex; gap: .5rem; cursor: pointer; padding: 1px .25rem; border-radius: 4px; }
summary:hover, details[open] > summary, :target > details > summary { background: var(--wash); }
:target > details > summary { outline: 1px solid var(--open); }
summary b { white-space: nowrap; }
summary bdi { flex: 1; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
summary time, dt { color: var(--dim); font-size: .85rem; font-variant-numeric: tabular-nums; }
.good { color: var(--good); } .bad { color: var(--bad); } .open { color: var(--open); } .quiet { color: var(--dim); }
dl { display: grid; grid-template-columns: 7rem minmax(0, 1fr); gap: 1px .75rem; margin: .4rem 0 .6rem;
  padding: .5rem .75rem; background: var(--wash); border-radius: 6px; }
dd { margin: 0; font: 13px/1.6 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere;
  overflow: auto; max-height: 24rem; unicode-bidi: isolate; }
@media print { details::details-content { content-visibility: visible; } dd { max-height: none; } }
"""

KEY = {
    "active": "at work",
    "plan": "planning",
    "call": "a call",
    "request": "waiting for a person",
    "fault": "not ok",
    "short": "a wait, drawn short",
}
# Top and height in a lane. Later kinds are drawn over earlier ones.
_SHAPES = {"active": (2, 20), "plan": (5, 14), "call": (5, 14), "fault": (5, 14), "request": (8, 8)}


def html_page(events: Sequence[Event]) -> str:
    """A timeline of the agents, and the tree. Each line opens to show its events in full."""
    anchors: dict[int, int] = {}
    tree = "".join(_item(node, anchors) for node in outline(events))
    title = _text(f"Audit of {events[0].workflow_id}")
    digest = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    key = " ".join(f'<span class="{kind}">{words}</span>' for kind, words in KEY.items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{STYLE}</style>
<h1>{title}</h1>
<p>{events[0].time:%F %T} to {events[-1].time:%F %T} UTC · {_text(" · ".join(totals(events)))}</p>
<h2>Timeline</h2>
<div class="lanes">{_lanes(Timeline(events), anchors)}</div>
<p class="key">{key}</p>
<h2>Transcript</h2>
<p>Open a line to see its whole record.</p>
<ul>{tree}</ul>
</html>
"""


def _text(text: str) -> str:
    """Every string that is not a constant enters the page through this."""
    return html.escape(visible(text))


def _item(node: Node, anchors: dict[int, int]) -> str:
    """Notes in `anchors` which line holds each event."""
    number = len(anchors)
    anchors |= {id(each): number for each in (node, *node.events)}
    time = f"<time>{node.events[0].time:%T}</time>" if node.events else ""
    summary = f'<summary><b class="{node.tone}">{_text(node.label)}</b><bdi>{_text(node.text)}</bdi>{time}</summary>'
    records = "".join(map(_record, node.events)) or f"<dl><dt>{_text(node.label)}<dd>{_text(node.text)}</dl>"
    below = "".join(_item(child, anchors) for child in node.children)
    return f'<li id="e{number}"><details>{summary}{records}</details>{below and f"<ul>{below}</ul>"}</li>\n'


def _record(event: Event) -> str:
    fields = {"kind": event.kind} | event.model_dump(mode="json", exclude_defaults=True)
    rows = (
        f"<dt>{field}<dd>{_text(_value(value))}" for field, value in fields.items() if value not in ("", None, {}, [])
    )
    return f"<dl>{''.join(rows)}</dl>"


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _lanes(timeline: Timeline, anchors: dict[int, int]) -> str:
    waits = "".join(f'<rect class="short" {_across(start, end)} height="24"/>' for start, end, _ in timeline.shortened)
    rows: list[str] = []
    for lane in timeline.lanes:
        bars = "".join(_bar(bar, anchors) for kind in _SHAPES for bar in lane.bars if bar.kind == kind)
        rows.append(f"<span>{_text(name(lane.agent))}</span><svg>{waits}{bars}</svg>\n")
    lengths = "".join(
        f'<text x="{(start + end) / 2:.3%}" y="12">{duration(seconds)}</text>'
        for start, end, seconds in timeline.shortened
        if end - start > 0.03
    )
    return "".join(rows) + (lengths and f"<span></span><svg>{lengths}</svg>")


def _bar(bar: Bar, anchors: dict[int, int]) -> str:
    (top, height), said = _SHAPES[bar.kind], line(bar.event)
    title = _text(f"{duration(bar.seconds)}: {said.label} {said.text}")
    shape = f'<rect class="{bar.kind}" {_across(bar.start, bar.end)} y="{top}" height="{height}"/>'
    return f'<a href="#e{anchors[id(bar.event)]}"><title>{title}</title>{shape}</a>'


def _across(start: float, end: float) -> str:
    return f'x="{start:.3%}" width="{max(end - start, 0.0002):.3%}"'
