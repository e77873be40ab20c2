"""Skips the work that pydantic-ai and the providers' SDKs would repeat on every request.

None of it changes a request: a test compares each with what the unchanged libraries send.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from ..core.wire import Values
from .messages import Message

_SPLICE = "retinue.splice"


def transform_tools_once(model: Model[Any]) -> Callable[[ToolDefinition], ToolDefinition]:
    """Takes the rewriting of schemas out of the model's requests, and returns it as a function of a tool."""
    customize = model.customize_request_parameters
    model.customize_request_parameters = lambda model_request_parameters: replace(model_request_parameters)
    return lambda tool: customize(ModelRequestParameters(function_tools=[tool])).function_tools[0]


def skip_type_walk(resource: Any) -> None:
    """OpenAI's SDK walks each value of a request against its type hints, except those in `extra_body`."""
    create = resource.create

    async def quick(**arguments: Any) -> Any:
        ready = {key: arguments[key] for key in ("input", "tools") if arguments.get(key)}
        extra: Values = {**ready, **(arguments.get("extra_body") or Values())}
        return await create(**arguments | dict.fromkeys(ready, ()) | {"extra_body": extra})

    resource.create = quick


@dataclass(frozen=True)
class _Splice:
    sent: Sequence[Message]
    new: Sequence[Message]
    instructions: int
    """How many messages come before the conversation."""

    def join(self, mapped: list[Values]) -> bytes:
        encoded = [to_json(each) for each in mapped]
        head, tail = encoded[: self.instructions], encoded[self.instructions :]
        if len(tail) == len(self.new):
            for message, data in zip(self.new, tail, strict=True):
                message.encoded = data
        return b",".join([*head, *(message.encoded for message in self.sent), *tail])


def only_new(messages: Sequence[Message], instructions: str, settings: Values) -> tuple[list[ModelMessage], Values]:
    """For a client that has `splice_messages`: the messages that pydantic-ai has yet to map, and settings."""
    # Reasoning and cache marks make one message's JSON depend on the others.
    if any("cache" in key for key in settings) or any(message.has_state for message in messages):
        return [message.value for message in messages], settings
    start = next((at for at, message in enumerate(messages) if not message.encoded), len(messages) - 1)
    while messages[start].is_result:
        start -= 1
    splice = _Splice(messages[:start], messages[start:], 1 if instructions else 0)
    extra: Values = {**(settings.get("extra_body") or Values()), _SPLICE: splice}
    return [message.value for message in splice.new], settings | {"extra_body": extra}


def splice_messages(client: Any) -> None:
    """Makes an OpenAI client reuse the JSON of the Chat Completions messages that it sent before."""
    from openai import AsyncStream, NotGiven, Omit
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    chunks = AsyncStream[ChatCompletionChunk]

    async def create(*, extra_body: Values | None, extra_headers: Any, timeout: Any, **given: Any) -> Any:
        fields = {**given, **(extra_body or {})}
        body = {key: value for key, value in fields.items() if type(value) not in (Omit, NotGiven)}
        splice: _Splice = body.pop(_SPLICE, None) or _Splice((), (), 0)
        messages = splice.join(body.pop("messages"))
        return await client.post(
            "/chat/completions",
            content=b'%b,"messages":[%b]}' % (to_json(body)[:-1], messages),
            options={"headers": extra_headers, "timeout": timeout, "security": {"bearer_auth": True}},
            cast_to=ChatCompletion,
            stream=body["stream"],
            stream_cls=chunks,
        )

    client.chat.completions.create = create
