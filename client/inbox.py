"""Open requests, read from visibility and history so that no worker is needed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from datetime import UTC

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from ..core import protocol
from ..core.errors import RetinueError
from ..core.inbox import OpenRequest, shown
from ..core.protocol import Judged
from ..core.requests import Judgement, Opened, Request, Settled
from .errors import NotFound
from .lookup import activity_context, describe_session, found, memo_of, read, workflow_context

OPEN_REQUESTS = f"WorkflowType = '{protocol.REQUEST}' AND ExecutionStatus = 'Running'"
AT_ONCE = 50


@dataclass
class RequestLog:
    """A request as its history tells it so far."""

    opened: Opened
    task_queue: str
    signals: int = 0
    judgements: list[Judgement] = field(default_factory=list[Judgement])
    ending: str | None = None
    _judging: dict[int, str] = field(default_factory=dict[int, str])

    @property
    def at_rest(self) -> bool:
        """Open, with nothing sent to it that is still to be judged."""
        return self.ending is None and self.signals == len(self.judgements)

    @property
    def shown(self) -> OpenRequest:
        return shown(self.opened, [each.by for each in self.judgements if each.counted and each.ends != "rejected"])

    async def add(self, client: Client, event: HistoryEvent) -> None:
        match event.WhichOneof("attributes"):
            case "workflow_execution_signaled_event_attributes":
                self.signals += 1
            case "activity_task_scheduled_event_attributes":
                scheduled = event.activity_task_scheduled_event_attributes
                if scheduled.activity_type.name == protocol.JUDGE:
                    self._judging[event.event_id] = scheduled.activity_id
            case "activity_task_completed_event_attributes":
                completed = event.activity_task_completed_event_attributes
                if activity_id := self._judging.get(completed.scheduled_event_id):
                    context = activity_context(
                        client, self.opened.id, protocol.REQUEST, protocol.JUDGE, activity_id, self.task_queue
                    )
                    judged = await read(client, Judged, completed.result.payloads[0], context)
                    self.judgements += judged.judgements
                    self.ending = self.ending or next((each.ends for each in judged.judgements if each.ends), None)
            case "workflow_execution_cancel_requested_event_attributes":
                self.ending = self.ending or "withdrawn"
            case "timer_fired_event_attributes" if self.at_rest:
                self.ending = "expired"
            case "workflow_execution_completed_event_attributes":
                payload = event.workflow_execution_completed_event_attributes.result.payloads[0]
                self.ending = (await read(client, Settled, payload, workflow_context(client, self.opened.id))).ending
            case "workflow_execution_terminated_event_attributes" | "workflow_execution_failed_event_attributes":
                self.ending = "ended by a fault"
            case _:
                pass


async def follow(
    client: Client, request_id: str, run_id: str | None = None, wait: bool = False
) -> AsyncIterator[RequestLog]:
    """The request's log after each event. With `wait`, this goes on until the request closes."""
    handle = client.get_workflow_handle(request_id, run_id=run_id)
    events = handle.fetch_history_events(wait_new_event=wait)
    missing = f"There is no request {request_id!r}. `retinue inbox` lists them."
    first = await found(anext(events), missing)
    started = first.workflow_execution_started_event_attributes
    if started.workflow_type.name != protocol.REQUEST:
        raise NotFound(missing)
    request = await read(client, Request, started.input.payloads[0], workflow_context(client, request_id))
    time = first.event_time.ToDatetime(UTC)
    opened = Opened(id=request_id, run_id=started.original_execution_run_id, time=time, request=request)
    yield (log := RequestLog(opened, started.task_queue.name))
    async for event in events:
        await log.add(client, event)
        yield log


async def read_request(client: Client, request_id: str, run_id: str | None = None) -> RequestLog:
    return [log async for log in follow(client, request_id, run_id)][-1]


async def open_requests(client: Client, limit: int | None, task_queues: Collection[str] = ()) -> list[OpenRequest]:
    """The newest `limit`, oldest first. With `task_queues`, only those of sessions or agents on them."""
    requests: list[OpenRequest] = []
    batch: list[str] = []
    async for execution in client.list_workflows(OPEN_REQUESTS, page_size=200):
        if task_queues and execution.task_queue not in task_queues:
            memo = await memo_of(client, execution)
            if memo is None or memo.task_queue not in task_queues:
                continue
        batch.append(execution.id)
        if len(batch) == AT_ONCE or len(requests) + len(batch) == limit:
            requests += await _still_open(client, batch)
            batch = []
        if len(requests) == limit:
            break
    return sorted(requests + await _still_open(client, batch), key=lambda each: each.opened.time)


async def session_requests(client: Client, session: str) -> list[OpenRequest]:
    """Found by walking the tree, since visibility lags."""
    tree = await running_tree(client, await describe_session(client, session))
    ids = [each.id for each in tree if each.workflow_type == protocol.REQUEST]
    return sorted(await _still_open(client, ids), key=lambda each: each.opened.time)


async def running_tree(client: Client, root: WorkflowExecutionDescription) -> list[WorkflowExecutionDescription]:
    """The workflow and everything below it that is still running, parents first."""
    if root.status != WorkflowExecutionStatus.RUNNING:
        return []
    handles = [
        client.get_workflow_handle(child.workflow_id, run_id=child.run_id)
        for child in root.raw_description.pending_children
        if child.run_id
    ]
    children = await asyncio.gather(*(handle.describe() for handle in handles))
    below = await asyncio.gather(*(running_tree(client, child) for child in children))
    return [root, *(each for subtree in below for each in subtree)]


async def full_id(client: Client, short: str) -> str:
    """The request with this ID, or the one open request whose ID starts or ends with it."""
    if "/" in short:
        with contextlib.suppress(NotFound):
            await found(client.get_workflow_handle(short).describe(), "")
            return short
    ids = [each.id async for each in client.list_workflows(OPEN_REQUESTS)]
    matches = [each for each in ids if short and (each.startswith(f"{short}/") or each.endswith(f"/{short}"))]
    matches = [each.id for each in await _still_open(client, matches[:AT_ONCE])]
    if len(matches) > 1:
        raise RetinueError(f"{short!r} could be any of: {', '.join(matches[:10])}. Give more of the ID.")
    if not matches:
        raise NotFound(f"There is no request {short!r}. `retinue inbox` lists them.")
    return matches[0]


async def _still_open(client: Client, ids: list[str]) -> list[OpenRequest]:
    async def one(request_id: str) -> OpenRequest | None:
        # Visibility can list a workflow that has since been deleted.
        with contextlib.suppress(NotFound):
            log = await read_request(client, request_id)
            return None if log.ending else log.shown

    return list(filter(None, await asyncio.gather(*map(one, ids))))
