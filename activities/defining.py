"""Turns a typed function into a Temporal activity that keeps its heartbeat going."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from temporalio import activity
from temporalio.common import RawValue

from ..core.wire import Wire
from .encryption import unlogged
from .observations import begin
from .payloads import W, pack, unpack

BEAT = 2.0


class Pulse:
    """The heartbeat by which Temporal notices a dead worker, delivers a cancellation, and shows a reply so far."""

    current: ContextVar["Pulse"] = ContextVar("pulse")

    def __init__(self) -> None:
        self._details: list[str] = []
        self._last = 0.0
        self._timer = asyncio.get_running_loop().call_later(BEAT, self._beat)

    def show(self, text: str) -> None:
        self._details = [text]
        self._in(max(self._last + 0.05 - time.monotonic(), 0))

    def stop(self) -> None:
        self._timer.cancel()

    def _beat(self) -> None:
        activity.heartbeat(*self._details)
        self._last = time.monotonic()
        self._in(BEAT)

    def _in(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._beat)


def define(name: str, kind: type[W], function: Callable[[W], Awaitable[Wire]]) -> Callable[..., Any]:
    @activity.defn(name=name)
    async def run(raw: RawValue) -> RawValue:
        Pulse.current.set(pulse := Pulse())
        try:
            begin(job := unpack(kind, raw))
            with unlogged(name):
                return pack(await function(job))
        finally:
            pulse.stop()

    return run
