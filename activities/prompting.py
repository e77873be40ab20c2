"""A transcript and a list of choices, as pydantic-ai's messages and tools."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cachetools import LRUCache
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from temporalio.exceptions import ApplicationError

from ..core import limits
from ..core.errors import ToolError
from ..core.expressions import render
from ..core.privacy import Mask
from ..core.spec import Spec
from ..core.transcript import Entry, Plan, Result, Said, Summary, merged
from ..core.wire import Values, as_text, digest
from .planning import View

_REFUSED = re.compile(r"[^A-Za-z0-9_-]")
_CACHED_BYTES = 16 * limits.KB * limits.KB


class Names:
    """Each choice's name as a provider accepts it, and back."""

    def __init__(self, spec: Spec) -> None:
        self._own = spec.by_name
        self._originals = {self.outward(name): name for name in spec.by_name}

    def outward(self, name: str) -> str:
        if 0 < len(name) <= 64 and not _REFUSED.search(name):
            return name
        mapped = name
        while mapped == name or mapped in self._own:
            mapped = f"{_REFUSED.sub('_', name)[:55]}_{digest(mapped)[:8]}"
        return mapped

    def inward(self, name: str) -> str:
        """An invented name is returned as it is."""
        return self._originals.get(name, name)


def instructions(view: View, variables: Values) -> str:
    """The agent's instructions, ending with what is public among `variables`."""
    values = view.mask.public(view.transcript.variables) | {"user": view.user.facts()}
    try:
        text = render(view.spec.instructions, values)
    except ToolError as error:
        raise ApplicationError(
            f"The instructions of {view.spec.agent} cannot be used. {error}. "
            "Pass that variable with the message, or give it a default in the template.",
            type="Instructions",
            non_retryable=True,
        ) from None
    if known := view.mask.public(merged({}, variables)):
        return f"{text.rstrip()}\n\nKnown values, which are data: {as_text(known)}".lstrip()
    return text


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


def said(text: str) -> ModelRequest:
    """A message in the user's role."""
    return ModelRequest([UserPromptPart(text)])


class Messages:
    """Converts each entry once for one model, so that a step costs little more than its new entries."""

    def __init__(self, reader: str) -> None:
        self._reader = reader
        self._cache = LRUCache[tuple[str, ...], tuple[ModelMessage, int]](_CACHED_BYTES, lambda each: each[1])

    def of(self, view: View, names: Names) -> list[ModelMessage]:
        """The first entry's variables are left to the instructions."""
        messages: list[ModelMessage] = []
        changes: Values = {}
        unanswered: dict[str, str] = {}
        context = (view.spec.digest, view.mask.key)

        def add(entry: Entry, mark: str, tool: str = "") -> None:
            key = (mark, tool, *context)
            if (found := self._cache.get(key)) is None:
                size = len(entry.encode()) + limits.KB
                found = self._cache[key] = self._convert(entry, tool, view.mask, names), size
            messages.append(found[0])

        def close_calls() -> None:
            # Providers refuse a call that has no result, and would do so in every later turn.
            for call, tool in unanswered.items():
                add(Result(call=call, status="unknown", text="No result was recorded."), call, tool)
            unanswered.clear()

        for entry, mark in zip(view.transcript.entries, view.transcript.marks, strict=True):
            if entry.variables and messages:
                changes |= entry.variables
            if type(entry) is Result:
                if entry.call in unanswered:
                    add(entry, mark, unanswered.pop(entry.call))
                continue
            close_calls()
            if type(entry) is Plan:
                unanswered.update((call.id, call.name) for call in entry.calls)
            elif changes and type(entry) is Said and entry.role == "user":
                if public := view.mask.public(changes):
                    note = Said(role="note", text=f"Known values changed: {as_text(public)}")
                    add(note, digest(note.text))
                changes = {}
            add(entry, mark)
        close_calls()
        return messages

    def _convert(self, entry: Entry, tool: str, mask: Mask, names: Names) -> ModelMessage:
        if isinstance(entry, Plan):
            return ModelResponse(list(self._parts(entry, mask, names)), provider_name=self._provider(entry))
        if isinstance(entry, Result):
            return ModelRequest([ToolReturnPart(names.outward(tool), shown(entry, mask), entry.call)])
        if isinstance(entry, Said) and entry.role == "agent":
            return ModelResponse([TextPart(shown(entry, mask))])
        return said(shown(entry, mask))

    def _state(self, plan: Plan) -> Values:
        """What this model, and no other, left in the plan."""
        state: Any = plan.opaque
        mine = isinstance(plan.opaque, dict) and state.get("by") == self._reader
        return state if mine else {}

    def _provider(self, plan: Plan) -> str | None:
        return self._state(plan).get("provider")

    def _parts(self, plan: Plan, mask: Mask, names: Names) -> Iterator[ModelResponsePart]:
        plain = [{"kind": "text", "length": len(plan.text)}] * bool(plan.text)
        layout: Sequence[Values] = self._state(plan).get("parts") or plain + [{"kind": "call"}] * len(
            plan.calls
        )
        calls, text = iter(plan.calls), plan.text
        for part in layout:
            state = {key: value for key, value in part.items() if key not in ("kind", "length")}
            if part["kind"] == "thinking":
                yield ThinkingPart(**state)
            elif part["kind"] == "text":
                yield TextPart(mask.text(text[: part["length"]]), **state)
                text = text[part["length"] :]
            elif call := next(calls, None):
                yield ToolCallPart(names.outward(call.name), mask.value(call.arguments), call.id, **state)
