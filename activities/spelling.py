"""How alike texts are by their letters: cosines of TF-IDF vectors over words and pieces of words.

This catches what the embedding model does not know: jargon, product names, typos and other languages.
"""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.int32]

_PIECE_SIZES = (2, 3, 4)
_PIECE_SHARE = 0.7
"""How much of a cosine comes from pieces of words. The rest comes from words and word pairs."""


@dataclass(frozen=True)
class Spelling:
    """An inverted index: one entry for each term of each text, sorted by term."""

    terms: Integers
    texts: Integers
    weights: Floats

    @classmethod
    def index(cls, texts: Sequence[str]) -> Self:
        """Index one text or more, which are known by their positions from then on."""
        found = [_terms(text) for text in texts]
        terms = np.concatenate(found)
        owners = np.repeat(np.arange(len(texts), dtype=np.int32), [len(each) for each in found])
        order = np.argsort(terms, kind="stable")
        known = terms[order]
        weights = np.concatenate([_weigh(each, known, len(texts))[0] for each in found])
        return cls(known, owners[order], weights[order])

    def compare(self, message: str, count: int) -> Floats:
        """Return the message's cosine with each of the `count` indexed texts."""
        weights, starts, ends = _weigh(_terms(message), self.terms, count)
        sizes = ends - starts
        offsets = np.repeat(ends - sizes.cumsum(), sizes)
        entries = offsets + np.arange(len(offsets))  # Each range from start to end, joined.
        products = self.weights[entries] * np.repeat(weights, sizes)
        return np.bincount(self.texts[entries], products, count).astype(np.float32)

    def among(self, texts: NDArray[np.intp]) -> Floats:
        """Return the cosine of each pair of these texts, whose positions must ascend."""
        entries = np.flatnonzero(np.isin(self.texts, texts))
        # A term that only one of them has adds nothing to a pair, and most terms are like that.
        _, counts = np.unique(self.terms[entries], return_counts=True)
        entries = entries[np.repeat(counts > 1, counts)]
        shared, columns = np.unique(self.terms[entries], return_inverse=True)
        vectors = np.zeros((len(texts), len(shared)), np.float32)
        vectors[np.searchsorted(texts, self.texts[entries]), columns] = self.weights[entries]
        cosines = vectors @ vectors.T
        np.fill_diagonal(cosines, 1)
        return cosines


def _terms(text: str) -> Integers:
    """Hash the text's distinct terms: words and word pairs to odd numbers, pieces of words to even ones."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    padded = [f" {word} " for word in words]
    pieces = {word[at : at + size] for word in padded for size in _PIECE_SIZES for at in range(len(word) - size + 1)}
    hashes = {zlib.crc32(piece.encode()) & ~1 for piece in pieces}
    hashes |= {zlib.crc32(term.encode()) | 1 for term in [*words, *map(" ".join, pairwise(words))]}
    return np.array(sorted(hashes), np.uint32).view(np.int32)


def _weigh(terms: Integers, known: Integers, count: int) -> tuple[Floats, NDArray[np.intp], NDArray[np.intp]]:
    """Return a unit vector of the terms' rarities, and where each term's entries start and end in `known`."""
    starts, ends = np.searchsorted(known, terms, "left"), np.searchsorted(known, terms, "right")
    weights = 1 + np.log((1 + count) / (1 + ends - starts), dtype=np.float32)
    for kind, share in ((terms % 2 == 0, _PIECE_SHARE), (terms % 2 == 1, 1 - _PIECE_SHARE)):
        weights[kind] *= share**0.5 / (np.linalg.norm(weights[kind]) or 1)
    return weights, starts, ends
