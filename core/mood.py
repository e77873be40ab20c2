"""Whether a message tells a choice to act, or only mentions it."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from .phrasing import (
    ASKS,
    FILLER,
    FORBIDS,
    HEDGE,
    NEGATION,
    READ,
    READING,
    SAME_ACTION,
    VERBS,
    WANTS,
    after_politeness,
    is_question,
    stem,
    stems,
    words,
)

_LOOKING = {"get", "look", "lookup", "find", "search", "show", "fetch", "read", "view", "query", "calculate"}
_ASKS_WHETHER = re.compile(r"\W*(?:was|were|did|has|have|had)\b", re.I)
_ASKS_HOW = re.compile(r"(?:how (?:do|can|to|would|should)|(?:can|could|may|should|shall) (?:i|we)|is it poss)")


@dataclass(frozen=True)
class Wording:
    """The words in which one choice is described and asked for."""

    verbs: frozenset[str]
    known: frozenset[str]
    """Stems."""
    examples: frozenset[tuple[str, ...]] = frozenset()
    answers: bool = False
    """Its name says that it only looks something up."""
    asked_for: bool = False
    """Some of its examples are questions."""

    @classmethod
    def of(cls, name: str, description: str, examples: Iterable[str] = (), inputs: str = "") -> "Wording":
        """`inputs` holds the names of its inputs, and their listed values."""
        examples = list(examples)
        own = [name.rpartition("/")[2], description]
        openings = (stems(after_politeness(" ".join(words(text))))[:1] for text in [*own, *examples])
        verbs = {word for first in openings for word in first} - FILLER - ASKS
        verbs |= VERBS.intersection(words(own[0])[-1:]) if verbs.isdisjoint(VERBS) else set()
        verbs = {verb for verb in verbs if not NEGATION.match(verb)}
        reads = not READING.isdisjoint(word for text in own for word in stems(text)[:1])
        verbs = verbs.union(*(group for group in SAME_ACTION if group & verbs and (reads or group != READING)))
        known = verbs.union(stems(" ".join([*own, *examples, inputs])))
        answers = not _LOOKING.isdisjoint(word for text in own for word in stems(text)[:1])
        shapes = frozenset(map(_shape, examples))
        return cls(frozenset(verbs), frozenset(known), shapes, answers, any(map(is_question, examples)))

    def stray(self, text: str) -> list[str]:
        """The words of the text that mean something, and are not this choice's."""
        return [word for word in words(text) if word not in FILLER and stem(word) not in self.known]


Mood = Literal["order", "forbids", "asks", "unsure"]


def mood(text: str, wording: Wording) -> Mood:
    """Whether the text tells a choice to act. Blank out its free-text arguments first."""
    text = re.sub(r"\s+", lambda gap: "\n" if "\n" in gap[0] else " ", text)
    if len(text) > READ:
        return "unsure"
    if _shape(text) in wording.examples:
        return "order"
    text = re.sub(r"\bget rid of\b", "remove", text, flags=re.I)
    parts = [part for part in re.split(r"(?<=[,.;!?])\s+|\n|\s+(?:and|so|-)\s+", text) if words(part)]
    acting = [part for part in parts if any(_is_form(word, wording.verbs) for word in words(part))]
    if FORBIDS.search(text) or any(_negates(part, wording.verbs) for part in acting):
        return "forbids"
    ordered = [part for part in acting if _orders(part, wording.verbs)]
    questions = [part for part in parts if is_question(part)]
    if questions and wording.answers:
        return "unsure" if any(map(_ASKS_WHETHER.match, questions)) else "order"
    if questions and not ordered:
        wish = wording.asked_for or any(_ASKS_HOW.match(" ".join(words(part))) for part in questions)
        return "unsure" if wish else "asks"
    doubtful = (
        questions
        or any(stem(hedge.casefold()) not in wording.known for hedge in HEDGE.findall(text))
        or any(NEGATION.search(part) for part in parts[parts.index(ordered[0]) if ordered else 0 :])
        or any(re.match(r"(?:don't|do not|never) ", after_politeness(" ".join(words(part)))) for part in parts)
        or any(_other_thing(part, wording) for part in parts if part not in ordered)
        or any(_other_object(part, wording) for part in ordered)
    )
    return "order" if ordered and not doubtful else "unsure"


def _shape(text: str) -> tuple[str, ...]:
    return tuple("0" if word.isdigit() else word for word in words(text))


def _is_form(word: str, verbs: Collection[str]) -> bool:
    """Whether the word is one of the verbs in any regular form."""
    root = re.sub(r"(?:ed|ing|ion|s)$", "", word)
    return any(each in verbs for each in (word, root, root + "e", root[:-1]))


def _orders(part: str, verbs: Collection[str]) -> bool:
    rest = after_politeness(" ".join(words(part)))
    if is_question(part) or not rest:
        return False
    last = rest.rpartition(" ")[2]
    wanted_done = bool(WANTS.match(rest)) and last.endswith("ed") and _is_form(last, verbs)
    first = rest.partition(" ")[0]
    # The first word of a name or an example need not be a verb: "Record 42 was deleted" is no order.
    states = first not in VERBS and re.search(r"\b(?:is|are|was|were|has|have|had|got)\b", rest)
    return (first in verbs and not states) or wanted_done


def _negates(part: str, verbs: Collection[str]) -> bool:
    """Whether it says not to. "I can't reset it" is a complaint, and no ban."""
    said = words(part)
    before = said[: next(index for index, word in enumerate(said) if _is_form(word, verbs))]
    complaints = {"can't", "cannot", "couldn't", "doesn't", "didn't", "wasn't", "isn't", "hasn't"}
    return any(NEGATION.fullmatch(word) and word not in complaints for word in before)


def _other_thing(part: str, wording: Wording) -> bool:
    """Whether a part that is no order speaks of a thing to act on: "record 4 stays", or "and its copy"."""
    numbered = any(word in wording.known - FILLER and number[0].isdigit() for word, number in pairwise(stems(part)))
    added = not wording.verbs.isdisjoint(SAME_ACTION[0]) and re.match(r"(?:its|their|the|any) \w+(?: \w+)?\W*$", part)
    return bool((numbered or added) and wording.stray(re.sub(r"\d", "", part)))


def _other_object(part: str, wording: Wording) -> bool:
    """Whether it may act on something else, as "delete the note on record 4" does for `delete_record`."""
    verb, _, rest = after_politeness(" ".join(words(part))).partition(" ")
    thing, *place = re.split(r" (on|of|from|in|for|to) ", rest, maxsplit=1)
    nouns = [
        word
        for word in stems(thing)
        if word not in FILLER and not re.search(r"\d|ly$", word) and not _is_form(word, wording.verbs)
    ]
    if verb in SAME_ACTION[0]:
        # To remove a record from a list is not to delete it.
        taken_out = place[:1] == ["from"] and wording.stray(place[1])
        return bool(taken_out) or not wording.known.issuperset(nouns[-1:])
    return bool(place and nouns) and wording.known.isdisjoint(nouns)
