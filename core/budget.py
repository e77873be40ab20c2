"""What one turn may spend over its whole tree, and how a parent shares that among its calls."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from .wire import Wire

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)", value):
        return float(match[1]) * _UNITS[match[2]]
    raise ValueError(f"{value!r} is not a duration. Write it like 30s, 15m, 24h or 7d")


Duration = Annotated[float, Field(gt=0, le=3650 * 86400), BeforeValidator(_seconds, json_schema_input_type=str | float)]
"""Seconds, written as a number or like `24h`."""


class Usage(Wire):
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    seconds: float = 0
    """Time spent working. Waiting for people or for a worker is not counted."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: round(value + getattr(other, name), 9) for name, value in self.__dict__.items()})


def together(parallel: Sequence[Usage]) -> Usage:
    """The usage of calls that ran side by side: everything adds up but time."""
    return sum(parallel, Usage()).replace(seconds=max((each.seconds for each in parallel), default=0))


class Allowance(Wire):
    """A budget with every figure filled in."""

    steps: int
    tokens: int
    cost: float
    time: float
    depth: int
    fan_out: int

    def spent(self, usage: Usage) -> str | None:
        """Names what has run out, if no further step fits."""
        if usage.steps >= self.steps:
            return f"{self.steps} steps"
        if usage.tokens >= self.tokens:
            return f"{self.tokens} tokens"
        if usage.cost >= self.cost:
            return f"${self.cost:g}"
        if usage.seconds >= self.time:
            return f"{self.time:g} s of work"
        return None

    def share(self, usage: Usage, among: int) -> "Allowance":
        """An equal part of what is left, less one step in which the caller can use the results."""
        return self.replace(
            steps=max(self.steps - usage.steps - 1, 0) // among,
            tokens=max(self.tokens - usage.tokens, 0) // among,
            cost=max(self.cost - usage.cost, 0) / among,
            time=round(max(self.time - usage.seconds, 0), 3),
        )


DEFAULT = Allowance(steps=100, tokens=2_000_000, cost=10, time=900, depth=8, fan_out=16)


class Budget(Wire):
    """Limits on one turn, counted over the agent and everything below it."""

    steps: int | None = Field(default=None, ge=1)
    tokens: int | None = Field(default=None, ge=1)
    cost: float | None = Field(default=None, gt=0, description="US dollars")
    time: Duration | None = None
    depth: int | None = Field(default=None, ge=0, description="Levels of connected agents below this one")
    fan_out: int | None = Field(default=None, ge=1, le=200, description="Calls in one step")

    def within(self, given: Allowance | None) -> Allowance:
        """A root's budget replaces the defaults. A child's can only tighten what its caller gave it."""
        own = {name: value for name, value in self.__dict__.items() if value is not None}
        if given is None:
            return DEFAULT.replace(**own)
        return given.replace(**{name: min(value, getattr(given, name)) for name, value in own.items()})
