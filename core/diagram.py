"""The agent graph as a Mermaid flowchart."""

import re

from .chains import Bar, Graph
from .reach import grantees

SHOWN = 3
"""Permissions named on one link."""

# Mermaid takes any line with `direction TB` in it for a command, even inside quotes.
_PLAIN = r"[^\W_]|,|(?<!direction) |(?<=[^\W_])[._-][^\W_]"


def mermaid(graph: Graph) -> str:
    """A link is thick if its caller lacks a permission that is needed beyond it."""
    catalog = graph.catalog
    outside = {name: agents for name, agents in grantees(catalog).items() if "/" in name}
    names = [*catalog.agents, *catalog.definitions.services, *outside]
    ids = {name: f"n{index}" for index, name in enumerate(names)}
    lines = ["flowchart LR"]
    for name in names:
        shape = '(["{}"])' if name in catalog.entries else '["{}"]' if name in catalog.agents else '{{{{"{}"}}}}'
        lines.append(f"  {ids[name]}{shape.format(_text(name))}")
    for caller, callees in [
        *((name, each.connected) for name, each in catalog.agents.items()),
        *outside.items(),
    ]:
        for callee in callees:
            beyond = _beyond(graph, graph.lacks(caller) & graph.below.get(callee, 0))
            labels = beyond.copy()
            if link := catalog.choices.get(caller, {}).get(callee):
                labels += [f"needs {link.permission}"] * bool(link.permission) + ["consent"] * link.confirm
            arrow = "==>" if beyond else "-->" if callee in catalog.agents else "-.->"
            label = f'|"{"<br>".join(map(_text, labels))}"|' if labels else ""
            lines.append(f"  {ids[caller]} {arrow}{label} {ids[callee]}")
    return "\n".join(lines)


def _beyond(graph: Graph, needs: int) -> list[str]:
    found = sorted(set(graph.permissions(needs)))
    labels: list[str] = []
    for bar, word in ((Bar.APPROVAL, "escalates to"), (Bar.DENIED, "denied")):
        if permissions := [permission for permission, outcome in found if outcome is bar]:
            more = f" and {len(permissions) - SHOWN} more" if len(permissions) > SHOWN else ""
            labels.append(f"{word} {', '.join(permissions[:SHOWN])}{more}")
    return labels


def _text(text: str) -> str:
    """Mermaid reads Markdown and HTML in a label, so punctuation goes in as character codes."""
    return re.sub(f"(?s)(?!{_PLAIN}).", lambda each: f"#{ord(each[0])};", text)
