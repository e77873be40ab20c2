"""How a workflow starts Retinue's activities: their timeouts and retries, within Temporal's limits."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ChildWorkflowError, FailureError, TimeoutError, TimeoutType

from ..activities.payloads import pack, plain
from ..core import limits, protocol
from ..core.protocol import Note
from ..core.wire import Wire, cut
from .encrypted import with_key

HEARTBEAT = timedelta(seconds=8)
"""How soon a dead worker's activity is noticed."""

Job = workflow.ActivityHandle[RawValue]


class Jobs:
    def __init__(self) -> None:
        self._local = asyncio.Lock()
        self._task = (0, 0)

    async def room_for(self, size: int) -> None:
        """Waits until a command of this size fits, since one workflow task is one gRPC message."""
        while True:
            task = workflow.info().get_current_history_length()
            used = self._task[1] if self._task[0] == task else 0
            if not used or used + size <= limits.BYTES_PER_TASK:
                self._task = (task, used + size)
                return
            await workflow.sleep(0.001, summary="Spread large inputs over workflow tasks")

    def start(
        self, name: str, job: RawValue, summary: str, timeout: float, attempts: int, patient: bool = False
    ) -> Job:
        """Starts a regular activity. Cancelling a `patient` one waits to learn how it ended."""
        kinds = workflow.ActivityCancellationType
        return workflow.start_activity(
            name,
            job,
            result_type=RawValue,
            summary=summary,
            start_to_close_timeout=timedelta(seconds=timeout),
            heartbeat_timeout=HEARTBEAT,
            retry_policy=RetryPolicy(maximum_attempts=attempts, maximum_interval=timedelta(seconds=30)),
            cancellation_type=kinds.WAIT_CANCELLATION_COMPLETED if patient else kinds.TRY_CANCEL,
        )

    async def run(self, name: str, job: Wire, summary: str, attempts: int = 10) -> RawValue:
        """Runs a short regular activity that is harmless to repeat."""
        packed = pack(job)
        await self.room_for(len(packed.payload.data))
        return await with_key(lambda: self.start(name, packed, summary, 60, attempts))

    async def inline(self, name: str, job: Wire, summary: str, timeout: float = 60) -> RawValue:
        """Runs a quick local activity that is harmless to repeat."""
        # One at a time: concurrent local activities can replay in another order.
        async with self._local:
            result: RawValue = await workflow.execute_local_activity(
                name,
                pack(job),
                result_type=RawValue,
                summary=summary,
                start_to_close_timeout=timedelta(seconds=timeout),
                retry_policy=RetryPolicy(maximum_attempts=3, initial_interval=timedelta(seconds=0.2)),
            )
            # The result travels in this workflow task, as a marker.
            await self.room_for(len(result.payload.data))
            return result

    async def note(self, note: Note, summary: str) -> None:
        """Puts in history something that the workflow decided by itself."""
        await self.inline(protocol.NOTE, note, summary)


def history_spent() -> str | None:
    """Names Temporal's history as what has run out, if this run is near its limits."""
    info = workflow.info()
    events, size = info.get_current_history_length(), info.get_current_history_size()
    return "history that Temporal allows" if events > limits.HISTORY_EVENTS or size > limits.HISTORY_BYTES else None


def cause(error: BaseException) -> str:
    """What went wrong, without Temporal's wrapping. Raises MissingKey if the message is still encrypted."""
    wrapped = error.__cause__ if isinstance(error, ActivityError | ChildWorkflowError) and error.__cause__ else error
    if isinstance(wrapped, FailureError) and wrapped.failure:
        plain(wrapped.failure.encoded_attributes)
    return cut(getattr(wrapped, "message", None) or repr(wrapped), 4 * limits.KB)


def last_heard(error: BaseException) -> str:
    """What an activity last showed before its worker fell silent, such as the ID of an A2A task."""
    details = error.__cause__.last_heartbeat_details if isinstance(error.__cause__, TimeoutError) else ()
    return "".join(f". Last heard: {cut(str(each), 2 * limits.KB)}" for each in details if each)


def never_began(error: ActivityError) -> bool:
    """Whether a write was lost before it claimed its attempt, as when Temporal gives it to a worker that is leaving."""
    lost = error.__cause__
    return isinstance(lost, TimeoutError) and lost.type == TimeoutType.HEARTBEAT and not lost.last_heartbeat_details
