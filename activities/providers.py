"""One model at one provider, through pydantic-ai. Importing this takes a second, so do it in a thread."""

import asyncio
import importlib
import inspect
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, cast

from cachetools import LRUCache
from pydantic_ai import direct
from pydantic_ai.exceptions import ModelAPIError, UserError
from pydantic_ai.messages import (
    InstructionPart,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.providers import infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from ..core.budget import Usage
from ..core.definitions import Model, Price
from ..core.protocol import Planned
from ..core.spec import Offer, Spec
from ..core.wire import Values, digest
from . import dialects, faults, shortcuts
from .messages import Messages, clean, read
from .prompting import Prompt, outward

_SDKS = {"openai-chat": "openai", "openai": "openai", "openai-responses": "openai", "anthropic": "anthropic"}
"""The providers of the base install, each with its SDK."""
_ANTHROPIC: Values = {"max_tokens": 16_384, "cache": True}
_NO_KEY = "no-key-was-configured"


class Connections:
    """What a worker's endpoints share."""

    def __init__(self) -> None:
        self.messages = Messages()
        self.closing = AsyncExitStack()
        self._clients: dict[str, Any] = {}

    def provider(self, kind: str, base_url: str | None, key: str | None) -> Any:
        given: Values = {}
        if base_url:
            # Given no key, the provider would send its usual one to this other address.
            given = {"base_url": base_url, "api_key": _NO_KEY}
        if key:
            given["api_key"] = key
        if kind in _SDKS:
            given["http_client"] = self._client(_SDKS[kind])
        if not given:
            return infer_provider(kind)
        make: Any = infer_provider_class(kind)
        if refused := given.keys() - inspect.signature(make).parameters.keys():
            raise UserError(f"{kind} takes no {min(refused)}. For a compatible server, write openai-chat:NAME.")
        return make(**given)

    def _client(self, sdk: str) -> Any:
        if sdk not in self._clients:
            self._clients[sdk] = importlib.import_module(sdk).DefaultAioHttpClient(
                event_hooks={"response": [faults.unmask_error]},
                # A redirect would take the conversation, and Anthropic's key header, to another address.
                follow_redirects=False,
            )
            self.closing.push_async_callback(self._clients[sdk].aclose)
        return self._clients[sdk]


class Endpoint:
    """Build it in a thread. Raises a final ApplicationError for an unknown provider or a missing key."""

    def __init__(self, shared: Connections, name: str, base_url: str | None, key_env: str | None) -> None:
        kind = name.partition(":")[0]
        key = os.environ.get(key_env, "").strip() if key_env else None
        if key == "":
            raise faults.refusal(name, f"Set {key_env} in the worker's environment.")
        if kind == name or not name.partition(":")[2]:
            raise faults.refusal(name, "Write it as provider:name, such as openai-chat:NAME or anthropic:NAME.")
        if base_url and not base_url.lower().startswith(("http://", "https://")):
            raise faults.refusal(name, "Its base_url must start with http:// or https://.")
        try:
            self._model = infer_model(name, lambda kind: shared.provider(kind, base_url, key))
        except Exception as error:
            # What follows pydantic-ai's first sentence on a missing key is advice for its own API.
            why, advice, _ = str(error).partition(" or pass it via")
            raise faults.refusal(name, f"{why} for the worker." if advice else why) from None
        self._name, self._kind, self._messages = name, kind, shared.messages
        self._reader = digest(name, self._model.base_url or "")[:8]
        self._tools = LRUCache[tuple[str, str], ToolDefinition](4096)
        self._priced = True
        self.window = self._model.context_window
        """In tokens, if it is published."""

        client: Any = getattr(self._model, "client", None)
        self._key = key or str(getattr(client, "api_key", None) or "").strip()
        self._settings: Values = {}
        if hasattr(client, "max_retries"):
            client.max_retries = 0
        else:
            self._settings = {"max_retries": 0}
        self._speaks_chat = hasattr(self._model, "validate_completion")
        if self._speaks_chat:
            dialects.accept_replies(self._model)
        self._transform: Callable[[ToolDefinition], ToolDefinition] = lambda tool: tool
        if kind not in _SDKS:
            self._unopened = shared.closing
            return
        self._unopened = None
        self._transform = shortcuts.transform_tools_once(self._model)
        if kind == "openai-chat":
            shortcuts.splice_messages(client)
        elif kind == "anthropic":
            _ = client.beta.messages  # Its first use imports much, which must not happen on the event loop.
        else:
            shortcuts.skip_type_walk(client.responses)

    async def ask(self, model: Model, prompt: Prompt) -> Planned:
        """One request, never retried. Raises ApplicationError."""
        if closing := self._unopened:
            self._unopened = None
            await closing.enter_async_context(self._model)
        try:
            async with asyncio.timeout(model.timeout):
                response = await self._request(model, prompt)
            if response.finish_reason == "error":
                raise ModelAPIError(self._name, "The provider broke off its reply.")
            planned = read(response, prompt.view, self._reader)
        except TimeoutError:
            late = TimeoutError(f"It did not answer within its timeout of {model.timeout:g} s.")
            raise faults.classify(self._name, late, "") from None
        except Exception as error:
            raise faults.classify(self._name, error, self._key) from None
        price = model.price if self._name == model.name else None
        return planned.replace(model=self._name, usage=self._usage(response, price))

    async def _request(self, model: Model, prompt: Prompt) -> ModelResponse:
        view = prompt.view
        own = {key: value for key, value in model.settings.items() if key != "max_retries"}
        settings: Values = {"timeout": model.timeout, **self._defaults(own), **own, **self._settings}
        converted = self._messages.of(view, self._reader)
        # A model with no system role has its instructions merged into the first message.
        if self._kind == "openai-chat" and self._model.profile.get("openai_system_prompt_role") != "user":
            messages, settings = shortcuts.only_new(converted, prompt.instructions, settings)
        else:
            messages = [message.value for message in converted]
        options: Values = {
            "model_settings": cast(ModelSettings, settings),
            "model_request_parameters": ModelRequestParameters(
                function_tools=[self._tool(offer, view.spec) for offer in prompt.offers],
                instruction_parts=[InstructionPart(prompt.instructions)] if prompt.instructions else [],
            ),
        }
        if view.on_text is None:
            return await direct.model_request(self._model, messages, **options)
        text = ""
        async with direct.model_request_stream(self._model, messages, **options) as stream:
            if self._speaks_chat:
                dialects.accept_chunks(stream)
            async for event in stream:
                match event:
                    case (
                        PartStartEvent(part=TextPart(content=more))
                        | PartDeltaEvent(delta=TextPartDelta(content_delta=more))
                    ) if more:
                        text += clean(more)
                        view.on_text(text)
                    case _:
                        pass
            response = stream.get()
        if response.finish_reason is None and self._kind in _SDKS and not self._speaks_chat:
            raise EOFError("The stream ended before the reply did.")
        return response

    def _defaults(self, own: Values) -> Values:
        if self._kind != "anthropic":
            return {}
        return _ANTHROPIC | ({"cache": False} if any("cache" in key for key in own) else {})

    def _tool(self, offer: Offer, spec: Spec) -> ToolDefinition:
        if (tool := self._tools.get((spec.digest, offer.name))) is None:
            last_resort = " Use it when nothing else fits." if offer.name == spec.fallback else ""
            tool = self._tools[spec.digest, offer.name] = self._transform(
                ToolDefinition(
                    name=outward(offer.name, spec),
                    description=(offer.description + last_resort).strip(),
                    parameters_json_schema=offer.parameters or {"type": "object", "properties": {}},
                    # Strict mode rewrites schemas and refuses many. The gate validates arguments anyway.
                    strict=False,
                )
            )
        return tool

    def _usage(self, response: ModelResponse, price: Price | None) -> Usage:
        tokens_in, tokens_out = max(response.usage.input_tokens, 0), max(response.usage.output_tokens, 0)
        cost = 0.0
        if price:
            cost = (tokens_in * price.input + tokens_out * price.output) / 1e6
        elif self._priced:
            try:
                cost = max(float(response.cost().total_price), 0)
            except LookupError:
                # The search for an unknown model's price is slow, and would fail again.
                self._priced = False
            except ValueError:
                pass  # The provider reported no usage, or figures that contradict each other.
        return Usage(input_tokens=tokens_in, output_tokens=tokens_out, cost=cost)
