"""Picks the choice that fits a message, from the choices' names, descriptions and examples.

Texts are compared by meaning (embeddings) and by spelling. A choice's score blends three things:

- closeness: how near the message is to the choice's nearest texts;
- contrast: a kernel ridge regression that tells the choice's texts from their nearest neighbours;
- coverage: how well the message's words are matched, one by one, in the name and description.

The more examples the choices have, the more contrast counts and the less the other two do. The best choice
is then held to a bar, which comes from how well its own texts fit when each in turn is left out.
"""

import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..core.wire import canonical, digest
from .embeddings import DIMENSIONS, MODEL, embed, embed_tokens
from .spelling import Floats, Spelling

_METHOD = "1"
"""Part of the cache key: change it whenever learning changes, here or in `spelling`."""

_MEANING = 0.7  # Meaning's share of a similarity when the model knows every word. The rest is spelling.
_SOFTNESS = 0.1  # At 0 only a choice's nearest text would make its closeness; the larger, the more texts do.
_NEIGHBOURS = 900  # The most texts of other choices that one choice is contrasted with.
_RIDGE = 0.15
_COVERAGE = 0.5  # The weight of coverage beside closeness.
_LEADERS = 50  # Coverage is slow, so only this many of the best choices get it.
_BREADTH = 0.2  # The head start of broad choices in a shortlist.
_BAR_SHARE = 0.42  # A choice's bar is this share of the fit that its own texts usually reach...
_LOWEST_BAR = 0.24  # ...and no less than this, which is what holds when it has few examples.
_DOUBT = 0.08  # Without examples, a runner-up within this share of the best score is a rival...
_LEAST_DOUBT = 0.015  # ...and examples narrow that down to this.


class Profile(NamedTuple):
    """What is known about a choice besides its name."""

    description: str
    examples: Sequence[str] = ()


@dataclass(frozen=True)
class Route:
    """Where a message goes."""

    name: str | None
    """The best choice, or None if nothing fits."""
    confidence: float
    """From 0 to 1, and 0.5 or more exactly when something fits. It orders messages; it is no probability."""
    rival: str | None = None
    """The runner-up, if it fits too and the two are too close to call."""


@dataclass(frozen=True, eq=False)
class Router:
    """Immutable, so threads can share one. Its methods compute, so keep them off the event loop."""

    names: tuple[str, ...]
    _learned: "_Learned | None"

    @classmethod
    def learn(cls, choices: Mapping[str, Profile], cache: Path) -> Self:
        """Learn the choices, or read what was learned from the same ones before in the folder `cache`.

        A damaged file there is replaced, and a folder that cannot be written costs only time.
        """
        names = tuple(sorted(choices))
        if not names:
            return cls(names, None)
        path = cache / f"{digest(_METHOD, MODEL, canonical(dict(choices)))}.npz"
        try:
            learned = _Learned.load(path)
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            learned = _learn([(_as_words(name), choices[name]) for name in names])
            with suppress(OSError):
                learned.save(path)
        return cls(names, learned)

    def rank(self, message: str) -> list[tuple[str, float]]:
        """Return every choice with a score, best first, for a shortlist.

        Broad choices get a head start, as they serve many messages that their words do not foresee. So the
        first is not always the one that `route` picks.
        """
        if self._learned is None:
            return []
        scores = self._learned.score(message)[0] + _BREADTH * self._learned.breadth
        return [(self.names[at], float(scores[at])) for at in np.argsort(-scores, kind="stable")]

    def route(self, message: str) -> Route:
        """Pick the best choice, unless its fit is below that choice's bar."""
        if self._learned is None or not any(map(str.isalnum, message)):
            return Route(None, 0.0)
        scores, fits = self._learned.score(message)
        confidences = fits.clip(0) / (fits.clip(0) + self._learned.bars)
        best, *others = map(int, np.argsort(-scores, kind="stable")[:2])
        confidence = float(confidences[best])
        if confidence < 0.5:
            return Route(None, confidence)
        close = scores[best] * (1 - max(_LEAST_DOUBT, _DOUBT * (1 - float(self._learned.trust))))
        rivals = (self.names[at] for at in others if confidences[at] >= 0.5 and scores[at] >= close)
        return Route(self.names[best], confidence, next(rivals, None))


@dataclass(frozen=True, eq=False)
class _Learned:
    """Arrays that hold the choices' parts one choice after another. Each `_starts` says where they begin."""

    spelling: Spelling
    meaning_share: Floats
    vectors: Floats
    vector_starts: NDArray[np.intp]
    tokens: Floats
    token_starts: NDArray[np.intp]
    neighbours: NDArray[np.intp]
    coefficients: Floats
    neighbour_starts: NDArray[np.intp]
    trust: Floats
    """How far contrast is trusted over closeness and coverage, from 0 to 1."""
    bars: Floats
    breadth: Floats

    def score(self, message: str) -> tuple[Floats, Floats]:
        """Return each choice's score, which orders the choices, and its fit, which is held to its bar."""
        tokens = embed_tokens(message)
        # Not `@`, which hands the work to threads that take many times longer to meet on a busy machine.
        meaning = np.vecdot(self.vectors, _unit(tokens.mean(axis=0)))
        similarity = _blend(meaning, self.spelling.compare(message, len(meaning)), self.meaning_share)

        sizes = np.diff(self.vector_starts, append=len(self.vectors))
        closeness = _closeness(np.add.reduceat(np.exp(similarity / _SOFTNESS), self.vector_starts), sizes)
        votes = _kernel(similarity)[self.neighbours] * self.coefficients
        contrast = np.add.reduceat(votes, self.neighbour_starts)
        scores = self.trust * contrast + (1 - self.trust) * closeness
        leaders = np.argsort(-scores - _BREADTH * self.breadth, kind="stable")[:_LEADERS]
        scores[leaders] += (1 - self.trust) * _COVERAGE * self._coverage(_words(tokens), leaders)
        # Contrast tells choices apart best, but closeness is better at noticing that none is near.
        return scores, scores + self.trust * closeness

    def _coverage(self, words: Floats, choices: NDArray[np.intp]) -> Floats:
        ends = np.append(self.token_starts[1:], len(self.tokens))
        groups = [self.tokens[self.token_starts[at] : ends[at]] for at in choices]
        matches = np.array([np.vecdot(group[:, None], words).max(axis=0) for group in groups]).clip(0)
        # The fourth power lets the few telling words outweigh the many others.
        return (matches**4).mean(axis=1) ** 0.25

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = vars(self) | vars(self.spelling)
        del arrays["spelling"]
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            np.savez(draft, allow_pickle=False, **arrays)
            draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            spelling = Spelling(*(arrays[field.name] for field in fields(Spelling)))
            return cls(spelling, *(arrays[field.name] for field in fields(cls)[1:]))


def _learn(choices: Sequence[tuple[str, Profile]]) -> _Learned:
    groups = [_texts(name, profile) for name, profile in choices]
    texts = [text for group in groups for text in group]
    owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    spelling = Spelling.index(texts)
    vectors, share = _embed(texts)
    examples = np.mean([len(profile.examples) for _, profile in choices])
    trust = np.array(examples / (examples + 3), np.float32)

    fits = [_fit(owners == choice, vectors, spelling, share, trust) for choice in range(len(groups))]
    neighbours, coefficients, usual = zip(*fits, strict=True)
    tokens = [_words(embed_tokens(f"{name}: {profile.description}")) for name, profile in choices]
    centres = _unit(np.add.reduceat(vectors, _starts(groups)))
    return _Learned(
        spelling=spelling,
        meaning_share=share,
        vectors=vectors,
        vector_starts=_starts(groups),
        tokens=np.concatenate(tokens),
        token_starts=_starts(tokens),
        neighbours=np.concatenate(neighbours),
        coefficients=np.concatenate(coefficients),
        neighbour_starts=_starts(neighbours),
        trust=trust,
        bars=np.maximum(_LOWEST_BAR, _BAR_SHARE * np.array(usual, np.float32)),
        breadth=(1 - trust) * (centres @ _unit(centres.mean(axis=0))),
    )


def _embed(texts: Sequence[str]) -> tuple[Floats, Floats]:
    """Return the texts' vectors, and the share of a similarity that they deserve."""
    vectors = np.empty((len(texts), DIMENSIONS), np.float32)
    words = pieces = 1
    for row, text in enumerate(texts):
        tokens = embed_tokens(text)
        vectors[row] = _unit(tokens.mean(axis=0))
        words += min(len(re.findall(r"\w+|\S", text)), len(tokens) - 2)
        pieces += len(tokens) - 2
    # Short texts such as "ok" and "thanks" all lie near the empty text. Taking that direction out keeps
    # them from resembling short names and examples.
    blank = embed([""])[0]
    vectors -= np.outer(vectors @ blank, blank)
    # The model cuts words that it does not know into pieces. The more it does, the more spelling counts.
    return vectors, np.array(_MEANING * words / pieces, np.float32)


def _fit(
    own: NDArray[np.bool_], vectors: Floats, spelling: Spelling, share: Floats, trust: Floats
) -> tuple[NDArray[np.intp], Floats, float]:
    """Regress "is one of this choice's texts" on those and their neighbours.

    Return the texts used, their coefficients, and the usual fit of an own text when it is left out.
    Far texts would change little, and leaving them out keeps time and memory linear in the choices.
    """
    nearest = np.argsort(-np.where(own, np.inf, vectors @ vectors[own].mean(axis=0)), kind="stable")
    count = int(own.sum())
    neighbours = np.sort(nearest[: count + min(100 + 10 * count, _NEIGHBOURS)])
    own, vectors = own[neighbours], vectors[neighbours]
    similarity = _blend(vectors @ vectors.T, spelling.among(neighbours), share)
    identity = np.eye(len(neighbours), dtype=np.float32)
    inverse = np.linalg.solve(_kernel(similarity) + _RIDGE * identity, identity[:, own])
    coefficients = inverse.sum(axis=1)
    if count == 1:
        return neighbours, coefficients, 0.0
    contrast = 1 - coefficients[own] / np.diag(inverse[own])  # Leave-one-out, in closed form.
    others = (np.exp(similarity / _SOFTNESS) * (1 - identity))[own][:, own]
    return (
        neighbours,
        coefficients,
        float(np.median(_closeness(others.sum(axis=1), count - 1) + trust * contrast)),
    )


def _blend(meaning: Floats, spelling: Floats, share: Floats) -> Floats:
    return share * meaning + (1 - share) * spelling


def _closeness(nearness: Floats, count: NDArray[np.intp] | int) -> Floats:
    """Turn a sum of `count` exponentials back into a similarity, between their mean and their best."""
    return (_SOFTNESS * np.log(nearness / count)).astype(np.float32)


def _kernel(similarity: Floats) -> Floats:
    """A radial kernel, moved so that unrelated texts give 0 and equal ones 1."""
    return np.expm1(2 * similarity) / np.float32(np.expm1(2))


def _texts(name: str, profile: Profile) -> list[str]:
    """A description often lists several jobs, so each of its clauses is a text too."""
    clauses = re.split(r"(?<=[.!?,;])\s+", profile.description)
    texts = [profile.description, *clauses, *profile.examples]
    return list(dict.fromkeys([name, *filter(str.strip, texts)]))


def _as_words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()


def _words(tokens: Floats) -> Floats:
    """Drop the start and end markers, which every text has, unless there is nothing else."""
    return _unit(tokens[1:-1] if len(tokens) > 2 else tokens)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)


def _starts(groups: Sequence[Any]) -> NDArray[np.intp]:
    return np.cumsum([0, *map(len, groups[:-1])])
