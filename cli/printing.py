"""Turns and requests, as the terminal and `-o json` show them."""

import shlex
from collections.abc import Sequence

from ..client import OpenRequest, Turn
from ..core.display import describe_request, one_line
from ..core.wire import Values
from .common import FAILED, WAITING, Options, say

EXIT_CODES = {"replied": 0, "waiting": WAITING, "failed": FAILED, "cancelled": FAILED}


def request_text(request: OpenRequest, how: bool = True) -> str:
    lines = describe_request(request.opened.request)
    if request.approved_by:
        lines.append(("Approved", f"by {', '.join(request.approved_by)}"))
    lines.append(("Expires", f"{request.expires.astimezone():%Y-%m-%d %H:%M %Z}"))
    if how:
        quoted = shlex.quote(request.id)
        next_step = {
            "approval": f"retinue approve {quoted} --key KEY",
            "consent": f"retinue answer {quoted} yes|no",
            "question": f"retinue answer {quoted} TEXT",
        }
        lines.append(("Next", next_step[request.kind]))
    heading = f"{request.kind.capitalize()} {one_line(request.id)}"
    return "\n".join([heading, *(f"  {label:<10}{text}" for label, text in lines)])


def sources(turn: Turn) -> str:
    places = dict.fromkeys(", ".join(filter(None, [each.source, each.location])) for each in turn.citations)
    return "".join(f"\n  [{number}] {one_line(place)}" for number, place in enumerate(places, 1))


def show_turn(options: Options, turn: Turn) -> int:
    """Returns the exit code."""
    document: Values = {"session": turn.session, "status": turn.status, "reply": turn.reply, "requests": turn.requests}
    document |= {name: value for name in ("outputs", "citations", "unknown") if (value := getattr(turn, name))}
    if turn.status == "failed":
        document["outcome"] = turn.outcome
    text = "\n\n".join(map(request_text, turn.requests)) if turn.reply is None else turn.reply + sources(turn)
    options.show(document, text)
    if not options.json or turn.status == "failed":
        why = f" {turn.reply}" if options.json else ""
        say(f"Session {turn.session}: {turn.status}.{why}", err=True, dim=True)
    return EXIT_CODES[turn.status]


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
