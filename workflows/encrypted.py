"""What a workflow does about payloads that this worker cannot decrypt.

Anything but a signal raises `MissingKey`, which must fail the workflow task so that another worker can try it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError

from ..activities.payloads import MissingKey, is_encrypted

PAUSE = 2
"""Seconds before an activity that went to a worker without the key is sent again."""

log = logging.getLogger("retinue")


class Signals:
    """Sets aside the signals that cannot be decrypted, so that a stray one never stops a workflow."""

    def __init__(self) -> None:
        self._count = 0
        self._guard: asyncio.Task[None] | None = None

    def readable(self, args: Sequence[RawValue]) -> bool:
        """Workers may hold different keys, so the first to see a signal decides, and a marker binds the rest."""
        self._count += 1
        marker = f"unreadable-signal-{self._count}"
        locked = next((each.payload for each in args if is_encrypted(each.payload)), None)
        if (locked or workflow.unsafe.is_replaying()) and workflow.patched(marker):
            workflow.logger.warning("A signal is refused, because it cannot be decrypted")
            return False
        if locked and not self._guard:
            # Another worker read it, or the run was terminated before any did and is replayed only for a query.
            log.warning("%s cannot go on in this worker. %s", workflow.info().workflow_id, MissingKey(locked))
            self._guard = asyncio.create_task(workflow.wait_condition(lambda: _only_replaying(locked)))
        return not locked


def _only_replaying(locked: Payload) -> bool:
    """A condition that is never met, and that fails the workflow task as soon as it could change anything."""
    if not workflow.unsafe.is_replaying():
        raise MissingKey(locked)
    return False


async def with_key(run: Callable[[], Awaitable[RawValue]]) -> RawValue:
    """Runs an activity until a worker that can read it has taken it."""
    while True:
        try:
            return await run()
        except ActivityError as error:
            if not await lacked_key(error):
                raise


async def lacked_key(error: BaseException | None) -> bool:
    """Whether an activity failed before it began, for want of a key. If so, waits until it may be sent again."""
    while error:
        if isinstance(error, ApplicationError) and error.type == MissingKey.__name__:
            await workflow.sleep(PAUSE, summary="Wait for a worker that has the encryption key")
            return True
        error = error.__cause__
    return False
