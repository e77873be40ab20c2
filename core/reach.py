"""What each caller can reach, by which chain, and what stands in the way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from .authority import USER, standing
from .catalog import Catalog, Choice
from .chains import ANYONE, Arrival, Bar, Graph, is_a2a
from .definitions import Link, Topic

Verdict = Literal["free", "conditional", "approval", "denied"]


@dataclass(frozen=True)
class Stop:
    """One call of a chain at which something stands in the way."""

    agent: str
    choice: Choice
    bars: Bar
    why: str


@dataclass(frozen=True)
class Reach:
    """All the chains from one caller on which one call meets the same kinds of bar."""

    caller: str
    """An entry, an outside agent, or `user` for a user whose set of permissions is empty."""
    agent: str
    choice: Choice
    before: Bar
    """What stands in the way at the links."""
    own: Bar
    """What stands in the way of the call itself."""
    chain: tuple[str, ...] = ()
    """An example. Empty if arrivals were merged and none was found, so the verdict is only possible."""
    stops: tuple[Stop, ...] = ()
    """Along the example."""

    @property
    def verdict(self) -> Verdict:
        return verdict(self.before | self.own)


def verdict(bars: Bar) -> Verdict:
    """The strictest among them. Consent is no approval, so it leaves a call free."""
    if bars >= Bar.DENIED:
        return "denied"
    return "approval" if bars >= Bar.APPROVAL else "conditional" if bars >= Bar.CONDITIONAL else "free"


def effect(catalog: Catalog, choice: Choice) -> str:
    """`write`, `read`, `open read`, `link`, `service` or `a2a`."""
    if isinstance(choice.source, Link):
        return "link" if choice.offer.name in catalog.agents else "a2a" if is_a2a(catalog, choice) else "service"
    return "write" if choice.offer.effect != "read" else "read" if choice.permission else "open read"


def grantees(catalog: Catalog) -> dict[str, list[str]]:
    """Those named in `grants` who are no agent of this file, each with the agents at which it is let in."""
    found: dict[str, dict[str, None]] = {}
    for name, agent in catalog.agents.items():
        for grantee in (each for named in agent.grants.values() for each in named):
            if catalog.agent_at(catalog.link(grantee)) is None:
                found.setdefault(grantee, {}).update(dict.fromkeys(catalog.entries if grantee == USER else [name]))
    return {grantee: list(agents) for grantee, agents in found.items()}


def survey(graph: Graph, others: Mapping[str, Sequence[str]]) -> list[Reach]:
    """What every entry reaches, and then `others`, given as by `grantees`."""
    catalog = graph.catalog
    entries = _Survey(graph)
    found = [each for entry in catalog.entries for each in entries.of(entry, [entry])]
    for caller, agents in others.items():
        if caller == USER:
            bare = Graph(catalog, ANYONE.replace(name="with no permissions", permissions=[]))
            found += _Survey(bare).of(USER, catalog.entries)
        else:
            found += _Survey(graph, caller).of(caller, [each for each in agents if each in catalog.agents])
    return found


class _Survey:
    def __init__(self, graph: Graph, *outside: str) -> None:
        self._graph, self._outside = graph, outside
        self._follow = cache(self._walk)
        self._calls = {
            agent: [each for each in choices.values() if _is_listed(graph.catalog, each)]
            for agent, choices in graph.catalog.choices.items()
        }

    def of(self, caller: str, starts: Sequence[str]) -> Iterator[Reach]:
        graph = self._graph
        groups: dict[str, dict[tuple[int, Bar, Bar], Reach]] = {}
        for arrival in graph.arrivals(starts, self._outside):
            found, cut = groups.setdefault(arrival.agent, {}), arrival.bars >= Bar.DENIED
            for index, choice in enumerate(self._calls[arrival.agent]):
                for lacking in [False] if cut else graph.ways(arrival, choice.offer.name):
                    own = Bar.NONE if cut else graph.bars(arrival.agent, choice, lacking, arrival.depth)
                    key = (index, arrival.bars, own)
                    if key not in found or not found[key].chain:
                        found[key] = self._reach(caller, arrival, choice, lacking, own)
        for agent in graph.catalog.agents:
            yield from (reach for _, reach in sorted(groups.get(agent, {}).items()))

    def _reach(self, caller: str, arrival: Arrival, choice: Choice, lacking: bool, own: Bar) -> Reach:
        """An example is shown only after the rule itself has been asked about that very chain."""
        cut = arrival.bars >= Bar.DENIED
        chain = arrival.example(0 if cut else self._graph.needs[arrival.agent][choice.offer.name], lacking)
        stops, before, depth = self._follow(chain)
        last = None if before >= Bar.DENIED else self._stop(chain, choice, depth)
        if (before, last.bars if last else Bar.NONE) != (arrival.bars, own):
            return Reach(caller, arrival.agent, choice, arrival.bars, own)
        stops += (last,) if last else ()
        return Reach(caller, arrival.agent, choice, before, own, (*self._outside, *chain), stops)

    def _walk(self, chain: tuple[str, ...]) -> tuple[tuple[Stop, ...], Bar, float]:
        """The stops at a chain's links, their bars together, and the depth left at its end."""
        graph = self._graph
        if len(chain) == 1:
            return (), Bar.NONE, graph.depth_at(chain[0], float("inf") if self._outside else None)
        stops, bars, depth = self._follow(chain[:-1])
        link = graph.catalog.choices[chain[-2]][chain[-1]]
        if bars < Bar.DENIED and (stop := self._stop(chain[:-1], link, depth)):
            stops, bars = ((stop,), stop.bars) if stop.bars >= Bar.DENIED else ((*stops, stop), bars | stop.bars)
        return stops, bars, graph.depth_at(chain[-1], depth - 1)

    def _stop(self, chain: tuple[str, ...], choice: Choice, depth: float) -> Stop | None:
        graph = self._graph
        ruling = standing(graph.catalog, [*self._outside, *map(graph.link, chain)], graph.user, choice)
        bars = graph.bars(chain[-1], choice, ruling.verdict != "free", depth)
        why = "the budget's depth is used up" if bars is Bar.DEPTH else ruling.why
        return Stop(chain[-1], choice, bars, why) if bars else None


def _is_listed(catalog: Catalog, choice: Choice) -> bool:
    """Builtins, prompt and step topics and plain links do nothing by themselves."""
    if isinstance(choice.source, Link) and choice.offer.name in catalog.agents:
        return bool(choice.permission or choice.confirm)
    return not isinstance(choice.source, Topic | None)
