"""Whether a planner can tell an agent's choices apart, and whether agents are divided well."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from . import limits
from .catalog import Catalog, Choice, McpSource, all_steps
from .definitions import Link, Topic
from .errors import Location

Note = tuple[str, Location, str]
"""A finding's code, place and message."""

OVERLAP = 0.75
"""Two descriptions overlap if this share of their words is common to both."""
SUBJECTS = 10
"""An agent whose own work falls into this many groups, with no word in common, could be split."""

_FILLER = r"\b(?:a|an|and|are|as|at|be|by|for|from|in|is|it|of|on|or|that|the|to|with)\b"


def own(catalog: Catalog, agent: str) -> list[Choice]:
    """The agent's choices, less the builtins."""
    return [each for each in catalog.choices[agent].values() if each.source is not None]


def notes(catalog: Catalog, callers: Mapping[str, Sequence[str]]) -> Iterator[Note]:
    apart: dict[frozenset[str], set[frozenset[str]]] = {}
    for agent, defined in catalog.agents.items():
        choices = own(catalog, agent)
        offered = [each for each in choices if not each.offer.hidden and each.offer.name != defined.fallback]
        yield from _no_model(catalog, agent, choices)
        yield from _descriptions(catalog, offered, apart)
        if len(offered) > limits.CHOICES:
            message = f"{agent} has {len(offered)} choices. A model is offered a shortlist of {limits.CHOICES}."
            yield "many-choices", ("agents", agent), message
        if len(callers[agent]) == 1 and _is_thin(catalog, agent, callers[agent][0]):
            thin = f"{agent} has no tools, knowledge or rights of its own, and only {callers[agent][0]} calls it"
            yield (
                "could-be-topic",
                ("agents", agent),
                f"{thin}. As a topic it would cost less time and upkeep.",
            )
        yield from _split(catalog, agent, [each for each in offered if not isinstance(each.source, Link)])


def _no_model(catalog: Catalog, agent: str, choices: Sequence[Choice]) -> Iterator[Note]:
    for choice in choices:
        if isinstance(topic := choice.source, Topic) and catalog.model_of(agent, topic) is None:
            steps = all_steps(topic.steps or [])
            if topic.prompt is not None or any(step.prompt for step, _ in steps):
                needs = f"{choice.offer.name} prompts a model and {agent} has none, so it is not offered"
                yield "no-model", choice.at, f"{needs}. Set `model` or RETINUE_MODEL."


def _descriptions(
    catalog: Catalog, offered: Sequence[Choice], apart: dict[frozenset[str], set[frozenset[str]]]
) -> Iterator[Note]:
    """`apart` remembers the pairs that do not overlap, since many agents can offer the same pair."""
    earlier: dict[frozenset[str], str] = {}
    for choice in offered:
        name, words = choice.offer.name, _words(choice.offer.description)
        if not words:
            if not isinstance(choice.source, McpSource):  # Its server describes it.
                at = ("agents", name) if isinstance(choice.source, Link) and name in catalog.agents else choice.at
                yield "missing-description", at, f"{name} has no description to be chosen by."
            continue
        new = earlier.keys() - apart.setdefault(words, set())
        alike = {other for other in new if len(words & other) >= OVERLAP * len(words | other)}
        apart[words] |= new - alike
        if alike:
            both = f"{min(earlier[other] for other in alike)} and {name}"
            message = f"{both} are described in nearly the same words. Say what sets each apart."
            yield "overlapping-descriptions", choice.at, message
        earlier.setdefault(words, name)


@lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in re.findall(r"\w+", re.sub(_FILLER, "", text.casefold())))


def _is_thin(catalog: Catalog, agent: str, caller: str) -> bool:
    defined, link = catalog.agents[agent], catalog.choices[caller][agent]
    return (
        all(isinstance(each.source, Topic) for each in own(catalog, agent))
        and set(defined.permissions) <= set(catalog.agents[caller].permissions)
        and not (agent in catalog.entries or defined.grants or link.permission or link.confirm)
        and catalog.queue_of(agent) == catalog.queue_of(caller)
    )


def _split(catalog: Catalog, agent: str, work: Sequence[Choice]) -> Iterator[Note]:
    at = ("agents", agent)
    groups: list[frozenset[str]] = []
    for words in filter(None, (_words(each.offer.description) for each in work)):
        related = [group for group in groups if group & words]
        groups = [*(group for group in groups if not group & words), words.union(*related)]
    if len(groups) >= SUBJECTS:
        message = f"The choices of {agent} cover {len(groups)} unrelated subjects. Some could have their own agent."
        yield "could-be-split", at, message
    needed = {each.permission for each in work if each.permission and not each.implicit}
    guarded = needed & catalog.definitions.approvals.keys()
    areas = {each.partition(".")[0] for each in guarded}
    if guarded and (plain := {each for each in needed if each.partition(".")[0] not in areas}):
        mixed = f"{agent} uses {min(guarded)}, which has an approval rule, beside the unrelated {min(plain)}"
        yield "could-be-split", at, f"{mixed}. Each could have its own agent."
