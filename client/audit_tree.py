"""An audit as a tree for the terminal."""

import shutil
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from ..core.events import Event
from .audit_lines import Node, totals
from .audit_outline import outline

UNBOUNDED = (200, 0)
"""The size taken for a pipe or a file."""


def tree_text(events: Sequence[Event], width: int | None = None) -> str:
    """A line for each thing that happened, and the totals. No line is wider than the terminal, or `width`."""
    if not events:
        return ""
    width = width or shutil.get_terminal_size(UNBOUNDED).columns
    lines = [line for node in outline(events) for line in _lines(node, "", "", width)]
    return "\n".join(clipped(line, width) for line in [*lines, ", ".join(totals(events))])


def clipped(line: str, width: int) -> str:
    return line if cell_len(line) <= width else set_cell_size(line, width - 1) + "…"


def _lines(node: Node, first: str, rest: str, width: int) -> Iterator[str]:
    own = f"{first}{node.label} {node.text}".rstrip()
    # A call that simply returned needs no second line.
    if [child.label for child in node.children] == ["ok"] and cell_len(own) < width - 30:
        yield f"{own} → {node.children[0].text}"
        return
    yield own
    for child in node.children:
        last = child is node.children[-1]
        yield from _lines(child, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  "), width)
