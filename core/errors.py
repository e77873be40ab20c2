"""Faults. Expected outcomes, such as a denial, are results and never exceptions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

Location = tuple[str | int, ...]


class RetinueError(Exception):
    """A fault whose message says what failed, where, and what to do next."""


class ToolError(Exception):
    """Raise this from a tool to say that it failed and did nothing. The model sees the message."""


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a definition, at a path of keys such as `("agents", "sales", "tools", 0)`."""

    at: Location
    message: str
    place: str = ""
    """`file:line`, for a definition that came from a file."""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.place, ".".join(map(str, self.at)), self.message]))


class DefinitionError(RetinueError):
    """The definitions cannot be used."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to `word`, or else the first few."""
    words = list(valid)
    if nearest := get_close_matches(word, words, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(words[:30])}." if words else "There are none."
