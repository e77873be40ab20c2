"""Every way in which chains can arrive at each agent, found without listing the chains.

There can be exponentially many chains. But `authority.standing` judges each caller on its own, so all that a
chain passes on is which permissions it lacks, what stood in its way, and how much depth is left. Chains
that agree on those form one arrival.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cache, reduce
from graphlib import TopologicalSorter

from .authority import standing
from .catalog import Catalog, Choice
from .definitions import Link, Service
from .requests import User

ANYONE = User(name="user")
"""A user to whom the application gives no set of permissions."""

WORK = 30_000
"""How many arrivals, times links, are kept apart. Beyond that they merge, which can only add verdicts."""


class Bar(IntFlag):
    """What stands in the way of a call."""

    NONE = 0
    CONSENT = 1
    CONDITIONAL = 2
    APPROVAL = 4
    DENIED = 8
    DEPTH = 16
    CUT = DENIED | DEPTH


@dataclass(eq=False)
class Arrival:
    """Some chains that end at one agent. `held` and `lacked` have a bit for each need."""

    agent: str
    bars: Bar
    depth: float
    held: int = 0
    """Needs that are within authority on at least one of the chains."""
    lacked: int = 0
    """Needs that are beyond authority on at least one."""
    sources: list[tuple["Arrival", int, int]] = field(default_factory=list[tuple["Arrival", int, int]])
    """The arrivals one link earlier, each with the `held` and `lacked` that it passed on."""

    def example(self, need: int = 0, lacking: bool = False) -> tuple[str, ...]:
        """One of the chains, on which the need is held or lacked as asked."""
        at, names = self, [self.agent]
        while at.sources:
            at = next(each for each, *passed in at.sources if not need or passed[lacking] & need)
            if lacking and not at.lacked & need:
                need = 0  # This agent is the one that lacks it.
            names.append(at.agent)
        return tuple(reversed(names))


class Graph:
    """The agents of a valid catalog, as one user meets them."""

    def __init__(self, catalog: Catalog, user: User = ANYONE) -> None:
        self.catalog, self.user = catalog, user
        self.link = cache(catalog.link)
        self.children = {
            name: [child for child in agent.connected if child in catalog.agents]
            for name, agent in catalog.agents.items()
        }
        self.order = list(TopologicalSorter(self.children).static_order())[::-1]
        """Callers before the agents that they call."""
        self._bits: dict[object, int] = {}
        self._samples: list[tuple[str, Choice]] = []
        self.needs = {
            agent: {name: self._need(agent, choice) for name, choice in choices.items()}
            for agent, choices in catalog.choices.items()
        }
        """The bit of each choice, or 0 if it needs no permission."""
        self.below: dict[str, int] = {}
        """What each agent and everything under it needs."""
        self._gates_below: dict[str, int] = {}
        self._height: dict[str, int] = {}
        for agent in reversed(self.order):
            children, needs = self.children[agent], self.needs[agent]
            self.below[agent] = _union([*needs.values(), *(self.below[each] for each in children)])
            self._gates_below[agent] = _union(needs[each] | self._gates_below[each] for each in children)
            self._height[agent] = 1 + max((self._height[each] for each in children), default=0)
        self._beyond: dict[int, Bar] = {}
        self.lacks = cache(self._lacks)

    def permissions(self, needs: int) -> Iterator[tuple[str, Bar]]:
        """The permission behind each need that some caller lacks, and what becomes of it then."""
        return ((self._samples[index][1].permission or "", self._beyond[1 << index]) for index in _ones(needs))

    def bars(self, agent: str, choice: Choice, lacking: bool, depth: float) -> Bar:
        """What stands in the way of the call itself."""
        bars = self._beyond[self.needs[agent][choice.offer.name]] if lacking else Bar.NONE
        if bars is Bar.DENIED:
            return bars
        if depth <= 0 and isinstance(choice.source, Link) and not is_a2a(self.catalog, choice):
            return Bar.DEPTH
        rule = self.catalog.definitions.approvals.get(choice.permission or "")
        if not lacking and rule and rule.also_when is not None:
            bars = Bar.CONDITIONAL
        return bars | Bar.CONSENT if choice.confirm else bars

    def depth_at(self, agent: str, given: float | None) -> float:
        """The levels left below an agent. `given` is None for a root."""
        budget = self.catalog.agents[agent].budget
        # More depth than the graph has makes no difference, and would keep arrivals apart.
        limits = [self._height[agent], budget.within(None).depth if given is None else given, budget.depth]
        return min(each for each in limits if each is not None)

    def arrivals(self, starts: Sequence[str], outside: Sequence[str] = ()) -> Iterator[Arrival]:
        """Every arrival from `starts`, which are roots unless they are called from `outside`."""
        found: dict[str, dict[object, Arrival]] = {agent: {} for agent in self.order}
        for agent in starts:
            lacked = _union(map(self.lacks, outside))
            for name, need in self.needs[agent].items():
                if need and self._is_beyond([*outside, agent], self.catalog.choices[agent][name], need):
                    lacked |= need
            depth = self.depth_at(agent, float("inf") if outside else None)
            found[agent][None] = Arrival(agent, Bar.NONE, depth, ~lacked, lacked)
        most = WORK // (1 + sum(map(len, self.children.values())))
        for agent in self.order:
            for arrival in found[agent].values():
                yield arrival
                source = (arrival, arrival.held & ~self.lacks(agent), arrival.lacked | self.lacks(agent))
                for child in self.children[agent]:
                    self._cross(source, child, found[child], most)

    def ways(self, arrival: Arrival, name: str) -> list[bool]:
        """Whether the call is beyond authority: no, yes, or each on some of the arrival's chains."""
        need = self.needs[arrival.agent][name]
        if not need or not arrival.lacked & need:
            return [False]
        return [False, True] if arrival.held & need else [True]

    def _cross(self, source: tuple[Arrival, int, int], child: str, found: dict[object, Arrival], most: int) -> None:
        before, held, lacked = source
        link = self.catalog.choices[before.agent][child]
        for lacking in [False] if before.bars >= Bar.DENIED else self.ways(before, child):
            bars = before.bars
            if bars < Bar.DENIED:
                own = self.bars(before.agent, link, lacking, before.depth)
                bars = own if own >= Bar.DENIED else bars | own
            if bars >= Bar.DENIED:
                key, depth = bars, 0
            else:
                # Only what links further down need has to be kept apart: other calls open no way on.
                gates, depth = self._gates_below[child], self.depth_at(child, before.depth - 1)
                key = (bars, depth, held & gates, lacked & gates)
                if key not in found and len(found) >= most:
                    key = (bars, depth)
            after = found.get(key) or found.setdefault(key, Arrival(child, bars, depth))
            after.held |= held
            after.lacked |= lacked
            after.sources.append(source)

    def _need(self, agent: str, choice: Choice) -> int:
        """Calls that need the same permission under the same grants are judged alike, and share a bit."""
        if choice.permission is None:
            return 0
        grants = self.catalog.agents[agent].grants.get(choice.permission, [])
        key = (choice.permission, choice.implicit, *grants)
        if key not in self._bits:
            self._bits[key] = 1 << len(self._samples)
            self._samples.append((agent, choice))
        return self._bits[key]

    def _lacks(self, caller: str) -> int:
        """The needs that are beyond authority on any chain that has this caller in it."""
        below = (self.below[each] for each in self.children.get(caller, self.order))
        lacked = 0
        for index in _ones(_union(below)):
            agent, choice = self._samples[index]
            lacked |= self._is_beyond([caller, agent], choice, 1 << index) << index
        return lacked

    def _is_beyond(self, chain: list[str], choice: Choice, need: int) -> bool:
        verdict = standing(self.catalog, [*map(self.link, chain)], self.user, choice).verdict
        if verdict != "free":
            self._beyond[need] = Bar.APPROVAL if verdict == "approval" else Bar.DENIED
        return verdict != "free"


def is_a2a(catalog: Catalog, choice: Choice) -> bool:
    callee = catalog.callee(choice.offer.name) if isinstance(choice.source, Link) else None
    return isinstance(callee, Service) and callee.a2a is not None


def _union(sets: Iterable[int]) -> int:
    return reduce(int.__or__, sets, 0)


def _ones(bits: int) -> Iterator[int]:
    while bits:
        yield (index := bits.bit_length() - 1)
        bits ^= 1 << index
