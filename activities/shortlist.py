"""Which choices a language model is offered in one step."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from cachetools import LRUCache

from ..core import limits
from ..core.catalog import Catalog
from ..core.spec import ASK, FINISH, READ, SEARCH, Offer, Spec
from ..core.transcript import Entry, Plan, Result, Said
from .planning import View
from .prompting import turn_start

FOUND = 10
"""How many choices one search returns, and how many a turn keeps from the turns before it."""


def search(catalog: Catalog, spec: Spec, query: str) -> list[Offer]:
    """The choices that fit the query, best first. It may have to learn them first, so run it in a thread."""
    named = [offer.name for offer in spec.choices if offer.name == query.strip()]
    names = dict.fromkeys(named + _ranked(catalog, spec, query))
    return [spec.by_name[name] for name in names][:FOUND]


class Shortlists:
    """Ranks the choices once for each turn's message."""

    def __init__(self) -> None:
        self._ranks = LRUCache[tuple[str, str], list[str]](1024)

    async def offers(self, view: View) -> list[Offer]:
        """In the spec's order, with the builtins last. Within a turn, nothing is ever taken away."""
        spec, entries = view.spec, view.transcript.entries
        many = len(spec.choices) > limits.CHOICES
        builtins = {
            FINISH: FINISH in spec.by_name,
            ASK: not view.root,
            SEARCH: many,
            READ: any(type(entry) is Result and entry.stored for entry in entries),
        }
        choices = await self._shortlist(view) if many else spec.choices
        return choices + [spec.by_name[name] for name, offered in builtins.items() if offered]

    async def _shortlist(self, view: View) -> list[Offer]:
        spec, entries = view.spec, view.transcript.entries
        start = turn_start(entries)
        key = (spec.digest, view.transcript.marks[start])
        if (ranked := self._ranks.get(key)) is None:
            first = entries[start]
            message = first.text if isinstance(first, Said) else getattr(first, "summary", "")
            ranked = self._ranks[key] = await asyncio.to_thread(_ranked, view.catalog, spec, message)
        valid = {offer.name for offer in spec.choices}
        # "Yes, do it" says nothing about what it needs, so what was lately in use stays.
        recent = [name for name in dict.fromkeys(reversed([*_used(entries[:start])])) if name in valid]
        best = [name for name in dict.fromkeys([spec.fallback, *recent[:FOUND], *ranked]) if name in valid]
        chosen = {*best[: limits.CHOICES], *_used(entries[start:])}
        return [offer for offer in spec.choices if offer.name in chosen]


def _ranked(catalog: Catalog, spec: Spec, text: str) -> list[str]:
    from .routers import router_for

    return [name for name, _ in router_for(catalog, spec).rank(text)[: limits.CHOICES]]


def _used(entries: Sequence[Entry]) -> Iterator[str]:
    """The names that were called or that searches returned, oldest first."""
    searches: set[str] = set()
    for entry in entries:
        if isinstance(entry, Plan):
            searches = {call.id for call in entry.calls if call.name == SEARCH}
            yield from (call.name for call in entry.calls)
        elif isinstance(entry, Result) and entry.call in searches:
            found: Any = entry.data or []
            yield from reversed(found)
