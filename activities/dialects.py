"""Repairs what servers that are nearly compatible with OpenAI's Chat Completions send."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any


def accept_replies(model: Any) -> None:
    """Makes a pydantic-ai chat model accept arguments that are an object or null."""
    validate = model.validate_completion

    def repaired(response: Any) -> Any:
        for choice in response.choices or ():
            for call in getattr(choice.message, "tool_calls", None) or ():
                call.id, call.type = call.id or "", call.type or "function"
                if function := getattr(call, "function", None):
                    function.arguments = _as_json(function.arguments)
        return validate(response)

    model.validate_completion = repaired


@dataclass
class _Call:
    index: int
    id: str | None
    arguments: str = ""


def accept_chunks(stream: Any) -> None:
    """The same for a stream. It also keeps calls apart that share an index, and notices a missing end."""
    validate = stream.validate_chunks

    async def repaired() -> AsyncIterator[Any]:
        current: dict[int | None, _Call] = {}
        count, finished = 0, False
        async for chunk in validate():
            for choice in chunk.choices or ():
                finished = finished or bool(choice.finish_reason)
                for delta in getattr(choice.delta, "tool_calls", None) or ():
                    more = _as_json(delta.function.arguments) if delta.function else ""
                    call = current.get(delta.index)
                    if call is None or _starts_another(call, delta, more):
                        call = current[delta.index] = _Call(count, delta.id)
                        count += 1
                    call.arguments += more
                    delta.index = call.index
                    if delta.function:
                        delta.function.arguments = more
            yield chunk
        if not finished:
            raise EOFError("The stream ended before the reply did.")

    stream.validate_chunks = repaired


def _starts_another(call: _Call, delta: Any, more: str) -> bool:
    if not (delta.function and delta.function.name):
        return False
    other_id = bool(delta.id) and delta.id != call.id
    return other_id or (call.arguments.rstrip().endswith("}") and more.lstrip().startswith("{"))


def _as_json(arguments: Any) -> str:
    return "" if arguments is None else arguments if isinstance(arguments, str) else json.dumps(arguments)
