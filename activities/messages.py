"""Entries as pydantic-ai's messages, and a model's response, which is untrusted, as a plan."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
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
from pydantic_core import from_json

from ..core import limits
from ..core.protocol import Planned
from ..core.transcript import Call, Entry, Plan, Result, Said
from ..core.wire import Values, cut, digest
from .planning import View
from .prompting import inward, outward, sequence, shown

_CACHED_BYTES = 32 * limits.KB * limits.KB
_STATE = ("id", "signature", "provider_name", "provider_details")


@dataclass(slots=True)
class Message:
    """One entry, converted for one model."""

    value: ModelMessage
    weight: int
    """About how much memory it takes."""
    is_result: bool
    has_state: bool
    encoded: bytes = b""
    """Its JSON in a Chat Completions request, once it has been sent in one."""


class Messages:
    """Converts each entry once for each model that reads it."""

    def __init__(self) -> None:
        self._cache = LRUCache[tuple[str, str, str], Message](_CACHED_BYTES, lambda each: each.weight)

    def of(self, view: View, reader: str) -> list[Message]:
        context = digest(reader, view.spec.digest, view.mask.key)
        messages: list[Message] = []
        for entry, mark, tool in sequence(view.transcript, view.mask):
            try:
                message = self._cache[mark, tool, context]
            except KeyError:
                message = self._cache[mark, tool, context] = _convert(entry, tool, view, reader)
            messages.append(message)
        return messages

    def forget(self, marks: set[str]) -> None:
        """For entries that a summary has replaced, so that one long session does not fill the cache."""
        for key in [key for key in self._cache if key[0] in marks]:
            del self._cache[key]


def _convert(entry: Entry, tool: str, view: View, reader: str) -> Message:
    state: Values = {}
    if isinstance(entry, Plan):
        opaque: Any = entry.opaque
        state = opaque if isinstance(entry.opaque, dict) and opaque.get("by") == reader else {}
        value = ModelResponse([*_parts(entry, state, view)], provider_name=state.get("provider"))
    elif isinstance(entry, Result):
        value = ModelRequest([ToolReturnPart(outward(tool, view.spec), shown(entry, view.mask), entry.call)])
    elif isinstance(entry, Said) and entry.role == "agent":
        value = ModelResponse([TextPart(shown(entry, view.mask))])
    else:
        value = ModelRequest([UserPromptPart(shown(entry, view.mask))])
    return Message(value, 2 * (len(entry.encode()) + limits.KB), isinstance(entry, Result), bool(state))


def _parts(plan: Plan, state: Values, view: View) -> Iterator[ModelResponsePart]:
    """The state has the order of the parts and what the provider attached to each. The plan has the rest."""
    plain: list[Values] = [{"kind": "text", "length": len(plan.text)}] if plan.text else []
    calls, text = iter(plan.calls), plan.text
    for part in state.get("parts") or plain + [{"kind": "call"}] * len(plan.calls):
        attached = {key: part[key] for key in _STATE if key in part}
        if part["kind"] == "thinking":
            yield ThinkingPart(part["content"], **attached)
        elif part["kind"] == "text":
            yield TextPart(view.mask.text(text[: part["length"]]), **attached)
            text = text[part["length"] :]
        elif call := next(calls, None):
            name = outward(call.name, view.spec)
            yield ToolCallPart(name, view.mask.value(call.arguments), call.id, **attached)


def read(response: ModelResponse, view: View, reader: str) -> Planned:
    """`reader` names the model, which alone gets the plan's opaque state back."""
    if response.finish_reason == "length":
        why = "The model's reply hit its length limit and was not used. Raise max_tokens in its settings."
        return Planned(status="cut", why=why)
    if response.finish_reason == "content_filter":
        refusal = cut(str((response.provider_details or {}).get("refusal", "")), 500)
        return Planned(status="error", why=f"The model or its content filter refused. {refusal}".strip())
    text, calls, parts = "", list[Call](), list[Values]()
    for part in response.parts:
        attached = {key: value for key in _STATE if (value := getattr(part, key, None))}
        if isinstance(part, ThinkingPart):
            parts.append({"kind": "thinking", "content": clean(part.content), **attached})
        elif isinstance(part, TextPart) and part.content:
            text += clean(part.content)
            parts.append({"kind": "text", "length": len(part.content), **attached})
        elif isinstance(part, ToolCallPart):
            name = inward(cut(part.tool_name or "", 256), view.spec)
            calls.append(view.call(len(calls), name, *_arguments(part.args)))
            parts.append({"kind": "call", **attached})
    if not calls and not text.strip():
        return Planned(status="error", why="The model's reply was empty. Send the message again.")
    needed = any(each["kind"] == "thinking" or "provider_details" in each for each in parts)
    opaque = {"by": reader, "provider": response.provider_name, "parts": parts} if needed else None
    plan = Plan(text=text, calls=calls, opaque=opaque)
    if len(plan.encode()) > limits.PLAN:
        why = f"The model's reply is over {limits.PLAN // limits.KB} KB and was not used. Lower max_tokens."
        return Planned(status="cut", why=why)
    return Planned(plan=plan)


def clean(text: str) -> str:
    """With `?` for each lone surrogate, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _arguments(given: Any) -> tuple[Values, str]:
    """The arguments, or else why they cannot be read. The reason never quotes them."""
    try:
        text = given if isinstance(given, str) else json.dumps(given)
        value = from_json(text.strip().encode(errors="surrogatepass") or b"null", allow_inf_nan=False)
        # A number such as 1e999 is valid JSON, but is read as infinity.
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        return {}, f"The arguments are not valid JSON: {error}."
    if value is None:
        return {}, ""
    arguments: Any = value
    if not isinstance(value, dict):
        return {}, "The arguments must be one JSON object."
    if _too_deep(arguments, limits.NESTING):
        return {}, f"The arguments are nested more than {limits.NESTING} deep."
    return arguments, ""


def _too_deep(value: Any, left: int) -> bool:
    items: Any = value
    if not isinstance(value, dict | list):
        return False
    children = items.values() if isinstance(value, dict) else items
    return not left or any(_too_deep(child, left - 1) for child in children)
