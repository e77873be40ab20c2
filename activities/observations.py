"""What a worker tells its logs, metrics and traces. It holds names, IDs and numbers, and never content."""

import contextlib
import logging
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self
from weakref import WeakValueDictionary

from temporalio import activity

from ..core.budget import Usage
from ..core.protocol import Scope
from ..core.wire import digest

if TYPE_CHECKING:
    from .project import Project

UNKNOWN = "(unknown)"
"""Stands for a name that no definition has, since a model or a caller can make up any number of those."""

log = logging.getLogger("retinue.events")


@dataclass(frozen=True)
class Place:
    """An agent's turn, or one part of it. Any worker derives the same trace and span IDs from it."""

    scope: Scope = field(repr=False)  # It names the user, and log records carry this object.
    workflow_id: str
    part: str = ""

    @property
    def trace_id(self) -> str:
        return digest(self.scope.origin, str(self.scope.turn))

    @property
    def span_id(self) -> str:
        return digest(self.trace_id, self.workflow_id, self.part)[:16]


@dataclass(frozen=True)
class Observation:
    """Something that has ended, or a request that has opened."""

    event: Literal["turn", "model", "call", "delegation", "request_opened", "request"]
    place: Place
    within: Place | None
    """None for the root's turn."""
    agent: str
    status: str
    start: float
    end: float
    name: str = ""
    """Of the choice or the model."""
    kind: str = ""
    """Of the choice or the request."""
    usage: Usage = field(default_factory=Usage)
    waited: bool = False
    """Some of its time was spent waiting for a person."""
    passed_on: bool = False
    """It is a step topic, whose status is that of a call which was reported already."""
    escalates: str = ""
    """The permission that the chain lacks, if that is why a request was opened."""

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0)


class Observer:
    """Hears of everything in this process until it is closed, as a logging handler does."""

    def __init__(self) -> None:
        observers.append(self)

    def observe(self, seen: Observation) -> None:
        """Called from workflow threads, so it must not block."""
        raise NotImplementedError

    def enter(self, place: Place) -> None:
        """Called in an activity's own context, before it does the work of `place`."""

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            observers.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


observers: list[Observer] = []

projects: "WeakValueDictionary[str, Project]" = WeakValueDictionary()
"""What this process serves, by task queue."""

current_place: ContextVar[Place | None] = ContextVar("place", default=None)
"""Of the plan or the call that the running activity does."""


def begin(scope: Scope, call: str = "") -> None:
    """Ties whatever the running activity logs or traces to its place."""
    current_place.set(place := Place(scope, activity.info().workflow_id or "", call))
    for observer in observers:
        observer.enter(place)


def wanted() -> bool:
    return bool(observers) or log.isEnabledFor(logging.INFO)


def publish(seen: Observation) -> None:
    """Never raises: monitoring must not change how a turn ends."""
    for observer in (_write_line, *(each.observe for each in observers)):
        try:
            observer(seen)
        except Exception:
            log.exception("A %s could not be recorded", seen.event)


def _write_line(seen: Observation) -> None:
    level = logging.DEBUG if seen.event == "model" else logging.INFO
    if log.isEnabledFor(level):
        template = _LINES[seen.event] + ("" if seen.event == "request_opened" else ": %(status)s in %(seconds).3f s")
        values = {"agent": seen.agent, "name": seen.name, "kind": seen.kind, "status": seen.status}
        log.log(level, template, values | {"seconds": seen.seconds}, extra={"observation": seen})


_LINES = {
    "turn": "%(agent)s took a turn",
    "model": "%(agent)s asked %(name)s",
    "call": "%(agent)s called %(name)s",
    "delegation": "%(agent)s delegated to %(name)s",
    "request_opened": "%(agent)s opened a request (%(kind)s) for %(name)s",
    "request": "%(agent)s closed a request (%(kind)s) for %(name)s",
}
