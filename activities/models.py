"""The planner that asks a language model. Importing this module does not import pydantic-ai."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from cachetools import LRUCache
from temporalio import activity
from temporalio.exceptions import ApplicationError

from ..core.budget import Usage
from ..core.definitions import Model
from ..core.protocol import Compaction, Planned
from ..core.spec import Offer
from ..core.transcript import Entry, Plan, Said, Summary, Transcript, conversation
from . import compaction, faults
from .planning import View
from .prompting import Prompt, instructions
from .shortlist import Shortlists

if TYPE_CHECKING:
    from .providers import Connections, Endpoint

_Address = tuple[str, str | None, str | None]
"""A model's name, its base URL and the variable with its key."""
_SHRINKS = 5
"""How often one step shortens a request that the provider calls too long."""
_SUMMARY_ATTEMPTS = 3
"""From this attempt of the activity on, old turns that cannot be summarised are left out."""


class ModelPlanner:
    """One for each worker. It owns the HTTP clients and the caches."""

    def __init__(self) -> None:
        self._connections: Connections | None = None
        self._endpoints: dict[_Address, Endpoint] = {}
        self._building = threading.Lock()
        self._shortlists = Shortlists()
        self._offer_sizes = LRUCache[tuple[str, str], int](16_384)
        self._summaries = LRUCache[tuple[str, ...], Planned](256)

    async def plan(self, view: View) -> Planned:
        """One step of the agent. See `planning.Planner`."""
        assert view.spec.model, "An agent with no model has the local planner."
        return await self._fitted(view, view.spec.model, await self._shortlists.offers(view), summarise=True)

    async def complete(self, view: View, model: Model, prompt: str) -> Planned:
        """A topic's prompt, after the conversation so far and with no tools. The answer is `plan.text`."""
        entries = view.transcript.entries
        summary = [entry for entry in entries[:1] if isinstance(entry, Summary)]
        told: list[Entry] = [*summary, *conversation(entries), Said(role="user", text=view.mask.text(prompt))]
        told[0] = told[0].replace(variables=view.transcript.variables)
        view = replace(view, transcript=Transcript().plus(told))
        planned = await self._fitted(view, model, [], summarise=False)
        if planned.plan.calls and not planned.plan.text.strip():
            planned = planned.replace(status="error", why="The model answered a prompt with a call.")
        return planned.replace(plan=Plan(text=planned.plan.text), compaction=None)

    async def warm(self, models: Iterable[Model]) -> None:
        """Imports and builds ahead of the first call. That call reports whatever is wrong."""
        for address in {address for model in models for address in _addresses(model)}:
            with suppress(Exception):
                await self._endpoint(address)

    async def close(self) -> None:
        connections, self._connections, self._endpoints = self._connections, None, {}
        if connections:
            await connections.closing.aclose()

    async def _fitted(self, view: View, model: Model, offers: Sequence[Offer], summarise: bool) -> Planned:
        """Asks the model, on a transcript that is first cut down if it does not fit."""
        whole, spent, shrinks = view.transcript, Usage(), 0
        prompt = Prompt(view, instructions(view), offers)
        fixed = len(prompt.instructions) + sum(self._size(view, offer) for offer in offers)
        room = compaction.room(model.context_tokens or await self._window(model), fixed)
        count = compaction.count(whole, room)
        while True:
            made = None
            if count:
                written = await self._summarise(view, model, count, room) if summarise else Planned(status="error")
                text = written.plan.text if written.status == "ok" and written.plan.text.strip() else None
                made = Compaction(count=count, summary=compaction.summary(whole, count, text, room))
                spent += written.usage
                kept = replace(whole.summarised(count, made.summary), variables=whole.variables)
                shorter = replace(view, transcript=kept)
                prompt = Prompt(shorter, instructions(shorter), offers)
            try:
                planned = await self._ask(model, prompt)
            except ApplicationError as fault:
                if fault.type != faults.TOO_LONG or shrinks == _SHRINKS:
                    raise
                room, shrinks = min(room, prompt.view.transcript.size) // 2, shrinks + 1
                if not (count := compaction.count(whole, room)):
                    raise
            else:
                if not made:
                    return planned
                self._summaries.pop(_summary_key(view, count), None)
                if self._connections:
                    self._connections.messages.forget(set(whole.marks[:count]))
                return planned.replace(compaction=made, usage=planned.usage + spent)

    async def _summarise(self, view: View, model: Model, count: int, room: int) -> Planned:
        """The answer is kept until the step succeeds, so that the next attempt need not pay for it again."""
        if kept := self._summaries.get(_summary_key(view, count)):
            return kept
        task = compaction.INSTRUCTIONS.format(words=max(compaction.longest_summary(room) // 10, 20))
        for limit in (room, room // 4, room // 16):
            record = Said(role="user", text=compaction.record(view.transcript.entries[:count], view.mask, limit))
            quiet = replace(view, transcript=Transcript().plus([record]), on_text=None)
            try:
                written = self._summaries[_summary_key(view, count)] = await self._ask(model, Prompt(quiet, task))
                return written
            except ApplicationError as fault:
                if fault.type == faults.TOO_LONG:
                    continue
                attempt = activity.info().attempt if activity.in_activity() else 1
                if not fault.non_retryable and attempt < _SUMMARY_ATTEMPTS:
                    raise
                break
        return Planned(status="error")

    async def _ask(self, model: Model, prompt: Prompt) -> Planned:
        """Tries the model, then each fallback, until one gives a usable answer or is cut short."""
        failed: list[ApplicationError] = []
        unusable: Planned | None = None
        for address in _addresses(model):
            streamed = _Streamed(prompt.view.on_text)
            watched = replace(prompt, view=replace(prompt.view, on_text=streamed)) if streamed.to else prompt
            try:
                planned = await (await self._endpoint(address)).ask(model, watched)
            except ApplicationError as fault:
                failed.append(fault)
            else:
                if unusable:
                    planned = planned.replace(usage=planned.usage + unusable.usage)
                if planned.status != "error":
                    return planned
                unusable = planned
            streamed.take_back()
        if unusable and all(fault.non_retryable for fault in failed):
            return unusable
        raise faults.combined(failed)

    def _size(self, view: View, offer: Offer) -> int:
        if (size := self._offer_sizes.get((view.spec.digest, offer.name))) is None:
            size = self._offer_sizes[view.spec.digest, offer.name] = len(offer.replace(topic=None).encode())
        return size

    async def _window(self, model: Model) -> int | None:
        try:
            return (await self._endpoint(_addresses(model)[0])).window
        except ApplicationError:
            return None  # A fallback may still serve.

    async def _endpoint(self, address: _Address) -> "Endpoint":
        return self._endpoints.get(address) or await asyncio.to_thread(self._build, address)

    def _build(self, address: _Address) -> "Endpoint":
        with self._building:
            from .providers import Connections, Endpoint

            self._connections = self._connections or Connections()
            if address not in self._endpoints:
                self._endpoints[address] = Endpoint(self._connections, *address)
            return self._endpoints[address]


class _Streamed:
    """Passes text on, and can tell the reader to forget it."""

    def __init__(self, to: Callable[[str], None] | None) -> None:
        self.to, self._text = to, ""

    def __call__(self, text: str) -> None:
        self._text = text
        if self.to:
            self.to(text)

    def take_back(self) -> None:
        if self._text:
            self("")


def _addresses(model: Model) -> list[_Address]:
    return [(model.name, model.base_url, model.api_key_env), *((name, None, None) for name in model.fallback)]


def _summary_key(view: View, count: int) -> tuple[str, ...]:
    return view.spec.digest, view.transcript.digest, view.mask.key, str(count)
