"""Ends the process even when a tool's thread never returns. Python would wait for it for ever."""

import os
import signal
import sys
import threading
from collections.abc import Callable

LINGER = 2
"""Seconds that a finished command waits for threads. Their calls have already timed out or been cancelled."""


def leave_threads_behind(code: int) -> None:
    """For a command that has finished with this exit code."""

    def check() -> None:
        if any(each.is_alive() and not each.daemon for each in threading.enumerate()):
            _leave(code, "Leaving without waiting for a tool that has not returned.")

    _after(LINGER, check)


def on_stop_signal(drain: Callable[[], object], patience: float) -> None:
    """The first Ctrl-C or SIGTERM calls `drain`, which has `patience` seconds. The second ends the process."""

    def first(*_: object) -> None:
        # Not the default action, which a container's first process does not have.
        handle(lambda number, _: os._exit(128 + number))
        _after(patience, lambda: _leave(1, f"The worker had not drained after {patience:g} s, and is ended."))
        drain()

    def handle(handler: Callable[[int, object], None]) -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, handler)

    handle(first)


def _after(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _leave(code: int, why: str) -> None:
    try:
        sys.stdout.flush()
        print(why, file=sys.stderr, flush=True)
    finally:
        os._exit(code)
