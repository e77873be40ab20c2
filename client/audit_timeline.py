"""Lays an audit's events out as bars, in a lane for each agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Literal

from ..core import events
from ..core.events import Event

_AFTER_A_WAIT = ("message", "session", "decision", "answer", "refused", "settled", "resolution", "interrupted", "ended")
LONGEST_WAIT = 0.06
"""The most that one wait for a person takes of the width that the work takes."""


@dataclass(frozen=True)
class Bar:
    """Positions are fractions of the width."""

    kind: Literal["active", "plan", "call", "request", "fault"]
    start: float
    end: float
    seconds: float
    event: Event


@dataclass(frozen=True)
class Lane:
    agent: str
    bars: list[Bar]


class Timeline:
    """Waits for people are drawn short, since a day's wait would leave no room for a second's work."""

    def __init__(self, listed: Sequence[Event]) -> None:
        awaited = {each.time for each in listed if each.kind in _AFTER_A_WAIT}
        times = sorted({each.time for each in listed})
        gaps = [(before, after, (after - before).total_seconds()) for before, after in pairwise(times)]
        waits = {after for _, after, seconds in gaps if after in awaited and seconds >= 1}
        longest = LONGEST_WAIT * sum(seconds for _, after, seconds in gaps if after not in waits) or 1
        offsets = {times[0]: 0.0}
        for before, after, seconds in gaps:
            offsets[after] = offsets[before] + (min(seconds, longest) if after in waits else seconds)
        self._width = offsets[times[-1]] or 1
        self._at = {time: offset / self._width for time, offset in offsets.items()}
        self._end = times[-1]
        self.shortened = [
            (self._at[before], self._at[after], seconds)
            for before, after, seconds in gaps
            if after in waits and seconds > longest
        ]
        """The start, end and real length of each wait that is not to scale."""
        self.lanes = _packed(self._bars(listed))

    def _bars(self, listed: Sequence[Event]) -> dict[str, list[Bar]]:
        """By workflow. A request is drawn with the agent that asked."""
        bars: dict[str, list[Bar]] = {}
        begun: dict[str, Event] = {}
        calls: dict[tuple[str, str], Event] = {}

        def span(first: Event, end: datetime) -> None:
            asks = isinstance(first, events.Request)
            bar = self._bar("request" if asks else "active", first, end)
            bars.setdefault((asks and first.parent_id) or first.workflow_id, []).append(bar)

        for event in listed:
            own = event.workflow_id
            if isinstance(event, events.Turn | events.Handover | events.Workflow | events.Request):
                begun.setdefault(own, event)
            elif isinstance(event, events.Reply | events.Settled | events.Ended) and own in begun:
                span(begun.pop(own), event.time)
            elif isinstance(event, events.Call) and event.choice != "agent":
                calls[own, event.call] = event
            elif isinstance(event, events.Result) and (call := calls.get((own, event.call))):
                bars.setdefault(own, []).append(
                    self._bar("call" if event.status == "ok" else "fault", call, event.time)
                )
            elif isinstance(event, events.Plan):
                end, kind = self._at[event.time], "plan" if event.status == "ok" else "fault"
                start = end - event.seconds / self._width
                bars.setdefault(own, []).append(Bar(kind, max(start, 0), end, event.seconds, event))
        for first in begun.values():
            span(first, self._end)
        return bars

    def _bar(self, kind: Literal["active", "call", "request", "fault"], first: Event, end: datetime) -> Bar:
        return Bar(kind, self._at[first.time], self._at[end], (end - first.time).total_seconds(), first)


def _packed(by_workflow: dict[str, list[Bar]]) -> list[Lane]:
    """Workflows of one agent share a lane, unless they ran at the same time."""
    lanes: dict[str, list[tuple[float, list[Bar]]]] = {}
    for bars in sorted(by_workflow.values(), key=lambda bars: min(bar.start for bar in bars)):
        first, start, end = bars[0].event, min(bar.start for bar in bars), max(bar.end for bar in bars)
        own = lanes.setdefault(first.name if isinstance(first, events.Workflow) else first.agent, [])
        free = next((index for index, (until, _) in enumerate(own) if until <= start), None)
        if free is None:
            own.append((end, bars))
        else:
            own[free] = (end, own[free][1] + bars)
    return [Lane(agent, bars) for agent, own in lanes.items() for _, bars in own]
