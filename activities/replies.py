"""A model's response, which is untrusted, as a plan that history can hold."""

import json
from typing import Any

from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
from pydantic_core import from_json

from ..core import limits
from ..core.protocol import Planned
from ..core.transcript import Call, Plan
from ..core.wire import Values, cut
from .planning import View
from .prompting import Names

_STATE = ("id", "signature", "provider_name", "provider_details")


def read(response: ModelResponse, view: View, names: Names, reader: str) -> Planned:
    """`reader` names the model, which alone gets the plan's opaque state back."""
    if response.finish_reason == "length":
        why = "The model's reply hit its length limit and was not used. Raise max_tokens in its settings."
        return Planned(status="cut", why=why)
    if response.finish_reason == "content_filter":
        refusal = cut(str((response.provider_details or {}).get("refusal", "")), 500)
        return Planned(status="error", why=f"The model or its content filter refused. {refusal}".strip())
    if response.finish_reason == "error":
        return Planned(status="error", why="The provider broke off the model's reply. Try again.")
    text, calls, layout = "", list[Call](), list[Values]()
    for part in response.parts:
        state = {key: value for key in _STATE if (value := getattr(part, key, None))}
        if isinstance(part, ThinkingPart):
            layout.append({"kind": "thinking", "content": clean(part.content), **state})
        elif isinstance(part, TextPart) and part.content:
            text += clean(part.content)
            layout.append({"kind": "text", "length": len(part.content), **state})
        elif isinstance(part, ToolCallPart):
            name = names.inward(cut(clean(part.tool_name or ""), 256))
            calls.append(view.call(len(calls), name, *_arguments(part.args)))
            layout.append({"kind": "call", **state})
    if not calls and not text.strip():
        return Planned(status="error", why="The model's reply was empty. Try again.")
    needed = any(each["kind"] == "thinking" or "provider_details" in each for each in layout)
    opaque = {"by": reader, "provider": response.provider_name, "parts": layout} if needed else None
    plan = Plan(text=text, calls=calls, opaque=opaque)
    if len(plan.encode()) > limits.PLAN:
        why = f"The model's reply is over {limits.PLAN // limits.KB} KB and was not used. Lower max_tokens."
        return Planned(status="cut", why=why)
    return Planned(plan=plan)


def clean(text: str) -> str:
    """Without lone surrogates, which UTF-8 cannot hold. The length stays the same."""
    return text.encode(errors="replace").decode()


def _arguments(given: Any) -> tuple[Values, str]:
    """The arguments, or else why they cannot be read. The reason never quotes them."""
    try:
        text = given if isinstance(given, str) else json.dumps(given)
        value = from_json(clean(text).strip() or "null", allow_inf_nan=False)
        # A number such as 1e999 is valid JSON, and is read as infinity.
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        return {}, f"The arguments are not valid JSON: {error}."
    if value is None:
        return {}, ""
    if not isinstance(value, dict):
        return {}, "The arguments must be one JSON object."
    arguments: Any = value
    if _too_deep(arguments, limits.NESTING):
        return {}, f"The arguments are nested more than {limits.NESTING} deep."
    return arguments, ""


def _too_deep(value: Any, left: int) -> bool:
    items: Any = value
    if not isinstance(value, dict | list):
        return False
    children = items.values() if isinstance(value, dict) else items
    return not left or any(_too_deep(child, left - 1) for child in children)
