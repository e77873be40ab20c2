"""The planner that asks a language model. Importing this module does not import pydantic-ai."""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..core.definitions import Model
from ..core.protocol import Planned
from ..core.spec import ASK, FINISH, READ
from ..core.transcript import Result, Said, Summary, Transcript, conversation
from .planning import View


class ModelPlanner:
    def __init__(self) -> None:
        self._endpoints: dict[Any, Any] = {}

    async def plan(self, view: View) -> Planned:
        spec = view.spec
        assert spec.model
        stored = any(isinstance(e, Result) and e.stored for e in view.transcript.entries)
        extra = [
            n for n, on in ((FINISH, FINISH in spec.by_name), (ASK, not view.root), (READ, stored)) if on
        ]
        return await self._ask(view, spec.model, spec.choices + [spec.by_name[n] for n in extra])

    async def complete(self, view: View, model: Model, prompt: str) -> Planned:
        entries = view.transcript.entries
        kept = [
            *(e.replace(variables={}) for e in entries[:1] if isinstance(e, Summary)),
            *conversation(entries),
            Said(role="user", text=prompt),
        ]
        transcript = replace(Transcript().plus(kept), variables=view.transcript.variables)
        return await self._ask(replace(view, transcript=transcript), model, [])

    async def warm(self, models: Iterable[Model]) -> None:
        for model in models:
            with contextlib.suppress(Exception):
                await self._endpoint(model)

    async def close(self) -> None:
        for each in self._endpoints.values():
            await each.model.client.close()

    async def _endpoint(self, model: Model) -> Any:
        key = (model.name, model.base_url, os.environ.get(model.api_key_env or ""))

        def build() -> Any:
            from .providers import Endpoint

            return Endpoint(*key)

        if key not in self._endpoints:
            self._endpoints[key] = await asyncio.to_thread(build)
        return self._endpoints[key]

    async def _ask(self, view: View, model: Model, offers: Any) -> Planned:
        endpoint = await self._endpoint(model)
        from . import prompting, replies

        names = prompting.Names(view.spec)
        text = prompting.instructions(view, view.transcript.entries[0].variables)
        response = await endpoint.request(
            model, text, endpoint.messages.of(view, names), offers, names, view.on_text
        )
        planned = replies.read(response, view, names, endpoint.reader)
        return planned.replace(usage=endpoint.usage(response, model.price), model=model.name)
