"""The Temporal Schedule that runs a project's exports.

It also remembers where the chain ends and who signs it. Temporal is the one thing that all workers share, so
this is how a worker learns that its folder or key is not the one that the others use.
"""

import asyncio
import logging
from datetime import timedelta

from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
    ScheduleUpdateInput,
)
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from ..core import protocol
from ..core.catalog import Catalog
from ..core.errors import RetinueError
from ..core.seals import Exported, Head
from ..core.wire import Wire
from .archive import Records
from .archive_export import export
from .loopback import is_loopback
from .payloads import pack, unpack
from .resources import Resources

HEAD_MEMO = "retinue.head"
DISABLED = "Paused by archive.enabled in the agents file."

log = logging.getLogger("retinue")


def schedule_id(catalog: Catalog) -> str:
    return f"{protocol.ARCHIVE}.{catalog.task_queues[0]}"


async def keep_scheduled(client: Client, resources: Resources, task_queue: str) -> None:
    """For a worker's start. It never raises: a worker that may not manage schedules still serves agents."""
    catalog = await resources.catalog()
    settings = catalog.definitions.archive
    if task_queue != catalog.task_queues[0]:
        return
    if settings.enabled and not settings.location and not is_loopback(client.service_client.config.target_host):
        log.warning("The archive is on this machine's disk, and is lost with it. Set archive.location and archive.key.")
    try:
        await _save(client, catalog)
    except RPCError as error:
        log.warning("The archive's schedule could not be set, so runs may not be archived: %s", error.message)


async def export_now(
    client: Client, catalog: Catalog, records: Records, *, adopt: bool = False, everything: bool = False
) -> Exported:
    """With `adopt`, this archive and key become the project's, whatever earlier exports used."""
    try:
        known = _head((await client.get_schedule_handle(schedule_id(catalog)).describe()).schedule)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        known = None
    exported = await export(client, catalog, records, None if adopt else known, everything)
    if exported.head != known:
        await _save(client, catalog, exported)
    return exported


async def scheduled_export(resources: Resources, _: Wire) -> Exported:
    """`retinue.export`. It gives way to a worker that is stopping, since the next attempt loses nothing."""
    client, catalog = activity.client(), await resources.catalog()
    if not catalog.definitions.archive.enabled:
        return Exported()
    records = Records.of(client, catalog.definitions.archive, resources.project.folder)
    exporting = asyncio.create_task(export_now(client, catalog, records))
    stopping = asyncio.create_task(activity.wait_for_worker_shutdown())
    try:
        await asyncio.wait([exporting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not exporting.done():
            raise ApplicationError("The worker stopped.", category=ApplicationErrorCategory.BENIGN)
        return exporting.result()
    except RetinueError as error:
        log.error("The archive's export failed. %s", error)
        raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
    finally:
        exporting.cancel()
        stopping.cancel()


async def _save(client: Client, catalog: Catalog, exported: Exported | None = None) -> None:
    """Makes the schedule agree with the definitions. An operator's own pause is kept."""
    enabled = catalog.definitions.archive.enabled
    ours = ScheduleState(paused=not enabled, note=None if enabled else DISABLED)

    def change(now: ScheduleUpdateInput) -> ScheduleUpdate | None:
        old = now.description.schedule
        state = old.state if old.state.paused and old.state.note != DISABLED else ours
        new = _schedule(catalog, exported.head if exported else _head(old), state)
        same = [each.every for each in old.spec.intervals] == [each.every for each in new.spec.intervals]
        return None if same and old.state.paused == state.paused and not exported else ScheduleUpdate(new)

    try:
        if enabled or exported:
            await client.create_schedule(schedule_id(catalog), _schedule(catalog, exported and exported.head, ours))
            return
    except ScheduleAlreadyRunningError:
        pass
    try:
        await client.get_schedule_handle(schedule_id(catalog)).update(change)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


def _schedule(catalog: Catalog, head: Head | None, state: ScheduleState) -> Schedule:
    every = timedelta(seconds=max(round(catalog.definitions.archive.every), 1))
    action = ScheduleActionStartWorkflow(
        protocol.ARCHIVE,
        id=schedule_id(catalog),
        task_queue=catalog.task_queues[0],
        execution_timeout=timedelta(days=1),
        # Nothing here is secret. As payloads they bypass the codec, so a schedule outlives any encryption key.
        memo={HEAD_MEMO: pack(head).payload} if head else None,
    )
    # However long the server or the workers were down, one export at most is waiting.
    policy = SchedulePolicy(overlap=ScheduleOverlapPolicy.SKIP, catchup_window=max(every, timedelta(seconds=10)))
    return Schedule(action, ScheduleSpec(intervals=[ScheduleIntervalSpec(every)]), policy, state)


def _head(schedule: Schedule) -> Head | None:
    action = schedule.action
    memo = action.memo if isinstance(action, ScheduleActionStartWorkflow) else None
    return unpack(Head, memo[HEAD_MEMO]) if memo and HEAD_MEMO in memo else None
