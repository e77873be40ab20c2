"""Shows untrusted text as text: in a terminal, and in the Web UI's Markdown."""

import re
from collections.abc import Sequence

from .requests import Request
from .wire import Values, as_text, cut

# Control characters, and those that are invisible or reorder what is around them.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff"
    "\U000e0000-\U000e007f]"
)


def visible(text: str) -> str:
    """With anything that could move the cursor or hide text written as an escape."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def signature(tool: str, arguments: Values) -> str:
    """A call, on one line: `delete_record(record_id=42)`."""
    listed = ", ".join(f"{name}={as_text([value])[1:-1]}" for name, value in arguments.items())
    return one_line(f"{tool}({listed})")


def short_chain(chain: Sequence[str]) -> list[str]:
    """Links on the root's task queue by their bare names."""
    home = chain[0].rpartition("/")[0] + "/"
    return [link.removeprefix(home) for link in chain]


def code_span(text: str, limit: int = 150) -> str:
    """Markdown that shows the start of `text` literally, within a line."""
    # The Web UI's timeline shows a summary unrendered, so a name that Markdown leaves alone gets no backticks.
    if len(text) <= limit and re.fullmatch("[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", text):
        return text
    return "`" + cut(one_line(text), limit).replace("`", "'") + "`"


def code_block(text: str, limit: int) -> str:
    """Markdown that shows the start of `text` literally. An indented block has no fence to break out of."""
    indented = "\n".join(f"    {line}" for line in visible(text).split("\n"))
    shown = cut(indented, limit)
    return shown if shown == indented else f"{shown} … (cut short)"


def describe_request(request: Request) -> list[tuple[str, str]]:
    """What a person is shown before deciding, as labelled lines."""
    subject, asks = request.subject, request.kind == "question"
    needs = f"{request.quorum} of: {', '.join(request.by)}" if request.by else ""
    lines = [
        ("Question", request.question),
        ("Call", "" if asks else signature(subject.tool, subject.arguments)),
        ("Chain", " → ".join(short_chain(subject.chain))),
        ("User", subject.user.name),
        ("Variables", as_text(subject.variables) if subject.variables and not asks else ""),
        ("Why", request.why),
        ("Needs", needs),
    ]
    return [(label, one_line(text)) for label, text in lines if text]
