"""One model at one provider: its client, its requests, its prices and its faults."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

from pydantic_ai import direct, exceptions
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.providers import infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from temporalio.exceptions import ApplicationError

from ..core.budget import Usage
from ..core.definitions import Model, Price
from ..core.spec import Offer
from ..core.wire import cut, digest
from .prompting import Messages, Names


class Endpoint:
    def __init__(self, name: str, base_url: str | None, key: str | None) -> None:
        self.name = name

        def provider(kind: str) -> Any:
            if base_url is None and key is None:
                return infer_provider(kind)
            make: Any = infer_provider_class(kind)
            return make(api_key=key or "none", **({"base_url": base_url} if base_url else {}))

        try:
            self.model = infer_model(name, provider)
        except Exception as error:
            raise ApplicationError(f"{name}: {error}", non_retryable=True) from None
        client: Any = getattr(self.model, "client", None)
        client.max_retries = 0
        self.reader = digest(name, self.model.base_url or "")[:8]
        self.messages = Messages(self.reader)

    async def request(
        self,
        model: Model,
        instructions: str,
        messages: list[ModelMessage],
        offers: Sequence[Offer],
        names: Names,
        on_text: Callable[[str], None] | None,
    ) -> ModelResponse:
        tools = [
            ToolDefinition(
                name=names.outward(o.name),
                description=o.description,
                parameters_json_schema=o.parameters or {"type": "object", "properties": {}},
                strict=False,
            )
            for o in offers
        ]
        parameters = ModelRequestParameters(
            function_tools=tools, instruction_parts=[InstructionPart(instructions)] if instructions else []
        )
        settings = cast(ModelSettings, model.settings)
        try:
            async with asyncio.timeout(model.timeout):
                if not on_text:
                    return await direct.model_request(
                        self.model, messages, model_settings=settings, model_request_parameters=parameters
                    )
                async with direct.model_request_stream(
                    self.model, messages, model_settings=settings, model_request_parameters=parameters
                ) as stream:
                    async for _ in stream:
                        on_text(stream.get().text or "")
                    return stream.get()
        except (exceptions.AgentRunError, TimeoutError) as error:
            delay = getattr(error, "retry_after", None)
            raise ApplicationError(
                cut(f"{self.name}: {error}", 2000),
                non_retryable=getattr(error, "status_code", 0) in (400, 401, 403, 404),
                next_retry_delay=timedelta(seconds=min(delay, 120)) if delay else None,
            ) from None

    def usage(self, response: ModelResponse, price: Price | None) -> Usage:
        used = response.usage
        cost = (used.input_tokens * price.input + used.output_tokens * price.output) / 1e6 if price else 0
        return Usage(input_tokens=used.input_tokens, output_tokens=used.output_tokens, cost=cost)
