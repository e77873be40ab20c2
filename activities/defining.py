"""Turns a typed function into a Temporal activity that keeps its heartbeat going."""

import asyncio
import logging
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ActivityOutboundInterceptor, Interceptor

from ..core import protocol
from ..core.display import one_line
from ..core.errors import ToolError
from ..core.wire import Wire
from .encryption import IN_CLEAR
from .payloads import KEYS, W, pack, unpack

BEAT = 2.0

log = logging.getLogger("retinue")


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

    async def claim(self) -> None:
        """Has Temporal store that a write is about to act. Raises ToolError if it may not.

        A write that times out with no heartbeat details therefore never began, and is safe to send again.
        """
        info = activity.info()
        context = ActivitySerializationContext(
            namespace=info.namespace,
            workflow_id=info.workflow_id,
            workflow_type=info.workflow_type,
            activity_type=info.activity_type,
            activity_id=info.activity_id,
            activity_task_queue=info.task_queue,
            is_local=False,
        )
        handle = activity.client().get_async_activity_handle(task_token=info.task_token)
        try:
            await handle.with_context(context).heartbeat("")
        except (RPCError, AsyncActivityCancelledError) as error:
            raise ToolError(f"The call did not run, because Temporal did not confirm it: {error}") from None

    def stop(self) -> None:
        self._timer.cancel()

    def _beat(self) -> None:
        if activity.info().is_local:
            return  # Temporal takes no heartbeat from it, and would log a warning.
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
            return pack(await function(unpack(kind, raw)))
        except Exception as error:
            raise _logged(name, error) from None
        finally:
            pulse.stop()

    return run


def _logged(name: str, error: Exception) -> ApplicationError:
    """Logs a fault in place of the SDK, which would print a provider's refusal as a crash, and in clear."""
    expected = isinstance(error, ApplicationError)
    fault = error if expected else ApplicationError(str(error), type=type(error).__name__)
    if fault.category != ApplicationErrorCategory.BENIGN:
        # The message may quote a user.
        hidden = KEYS in os.environ and fault.type not in IN_CLEAR
        message = "`retinue audit` has the message." if hidden else one_line(fault.message)
        frames = "" if expected else "\n" + "".join(traceback.format_tb(error.__traceback__))
        log.warning("%s failed with %s: %s%s", name, fault.type or "an error", message, frames)
    return ApplicationError(
        fault.message,
        *fault.details,
        type=fault.type,
        non_retryable=fault.non_retryable,
        next_retry_delay=fault.next_retry_delay,
        category=ApplicationErrorCategory.BENIGN,
    )


class KeepClaims(Interceptor):
    """A heartbeat with no details, ours or a tool's own, would wipe out its write's claim."""

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next)


class _Inbound(ActivityInboundInterceptor):
    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        super().init(_Outbound(outbound) if outbound.info().activity_type == protocol.CALL else outbound)


class _Outbound(ActivityOutboundInterceptor):
    def heartbeat(self, *details: Any) -> None:
        super().heartbeat(*(details or [""]))
