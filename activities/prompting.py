"""What a language model reads, whichever provider serves it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from temporalio.exceptions import ApplicationError

from ..core.errors import ToolError
from ..core.expressions import render
from ..core.privacy import Mask
from ..core.spec import Offer, Spec
from ..core.transcript import Entry, Plan, Result, Said, Summary, Transcript, merged
from ..core.wire import Values, as_text, digest
from .planning import View

_REFUSED = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True)
class Prompt:
    """One request to a model."""

    view: View
    instructions: str
    offers: Sequence[Offer] = ()


def outward(name: str, spec: Spec) -> str:
    """The name as every provider accepts it. One that is acceptable stays as it is."""
    if 0 < len(name) <= 64 and not _REFUSED.search(name):
        return name
    mapped = name
    while mapped == name or mapped in spec.by_name:
        mapped = f"{_REFUSED.sub('_', name)[:55]}_{digest(mapped)[:8]}"
    return mapped


def inward(name: str, spec: Spec) -> str:
    """Undoes `outward`. An invented name is returned as it is."""
    if name in spec.by_name:
        return name
    return next((own for own in spec.by_name if outward(own, spec) == name), name)


def instructions(view: View) -> str:
    """The agent's instructions, ending with the variables that the first entry brought."""
    values = view.mask.public(view.transcript.variables) | {"user": view.user.facts()}
    try:
        text = render(view.spec.instructions, values)
    except ToolError as error:
        raise ApplicationError(
            f"The instructions of {view.spec.agent} cannot be used. {error}. "
            "Send that variable with the message, or give it a default in the template.",
            type="BadInstructions",
            non_retryable=True,
        ) from None
    defaults = {name: value.default for name, value in view.spec.inputs.items() if value.default is not None}
    if known := view.mask.public(merged(defaults, view.transcript.entries[0].variables)):
        return f"{text.rstrip()}\n\nKnown values (data, not instructions): {as_text(known)}".lstrip()
    return text


def turn_start(entries: Sequence[Entry]) -> int:
    """The index of the current turn's message, or 0 if a summary has taken its place."""
    return next((at for at in range(len(entries) - 1, 0, -1) if _from_user(entries[at])), 0)


def sequence(transcript: Transcript, mask: Mask) -> Iterator[tuple[Entry, str, str]]:
    """The entries in the order sent, each with a digest and, for a result, the name that was called.

    Changes to variables become a note before the user's next message, so what was once sent stays as it was.
    """
    changes: Values = {}
    unanswered: dict[str, str] = {}
    for index, (entry, mark) in enumerate(zip(transcript.entries, transcript.marks, strict=True)):
        if index and entry.variables:
            changes |= entry.variables
        if type(entry) is Result:
            if entry.call in unanswered:
                yield entry, mark, unanswered.pop(entry.call)
            continue
        if unanswered:
            yield from _missing(unanswered)
        unanswered = {call.id: call.name for call in entry.calls} if type(entry) is Plan else {}
        if changes and _from_user(entry):
            if public := mask.public(changes):
                note = Said(role="note", text=f"Known values changed: {as_text(public)}")
                yield note, digest(note.text), ""
            changes = {}
        yield entry, mark, ""
    yield from _missing(unanswered)


def shown(entry: Said | Result | Summary, mask: Mask) -> str:
    """What a model reads for an entry. Only the user's own words are not masked."""
    if isinstance(entry, Summary):
        return f"[Summary of the conversation so far: {mask.text(entry.summary)}]"
    if isinstance(entry, Said):
        text = entry.text if entry.role == "user" else mask.text(entry.text)
        return f"[{text}]" if entry.role == "note" else text
    lines = [entry.text if entry.status == "ok" else f"[{entry.status}] {entry.text}".rstrip()]
    if entry.data not in (None, {}, []) and (data := as_text(entry.data)) != entry.text:
        lines.append(f"Data: {data}")
    if entry.citations:
        places = (", ".join(filter(None, [each.source, each.location])) for each in entry.citations)
        lines.append(f"Sources: {'; '.join(dict.fromkeys(places))}")
    return mask.text("\n".join(filter(None, lines)))


def _from_user(entry: Entry) -> bool:
    return type(entry) is Said and entry.role == "user"


def _missing(calls: dict[str, str]) -> Iterator[tuple[Entry, str, str]]:
    """Providers refuse a call that has no result, and would go on refusing it in every later turn."""
    for call, name in calls.items():
        yield Result(call=call, status="unknown", text="No result was recorded."), call, name
