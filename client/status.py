"""Lists sessions, and says what one is doing or why it is stuck."""

from collections.abc import Collection
from datetime import datetime
from typing import Literal

from temporalio.api.failure.v1 import Failure
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from ..core import protocol
from ..core.inbox import OpenRequest
from ..core.protocol import Block
from ..core.wire import Wire
from .errors import NoWorker
from .inbox import running_tree, session_requests
from .lookup import describe_session, is_served, memo_of
from .waiting import ask, settled

ROOTS = f"WorkflowType = '{protocol.AGENT}' AND ParentWorkflowId IS NULL AND ExecutionStatus != 'ContinuedAsNew'"


class SessionInfo(Wire):
    session: str
    agent: str
    user: str
    task_queue: str
    open: bool
    """A closed session is resumed by its next message."""
    started: datetime
    """When its latest run began."""


class SessionStatus(Wire):
    session: str
    status: Literal["working", "waiting", "replied", "failed", "cancelled", "no_worker"]
    details: list[str]
    requests: list[OpenRequest]
    unknown: list[Block]


async def sessions(client: Client, limit: int | None, task_queues: Collection[str] = ()) -> list[SessionInfo]:
    """Open sessions first, newest first."""
    listed: dict[str, SessionInfo] = {}
    async for each in client.list_workflows(ROOTS, page_size=200):
        if each.id not in listed and (not task_queues or each.task_queue in task_queues):
            memo = await memo_of(client, each)
            listed[each.id] = SessionInfo(
                session=each.id,
                agent=memo.agent if memo else "",
                user=memo.user if memo else "",
                task_queue=each.task_queue,
                open=each.status == WorkflowExecutionStatus.RUNNING,
                started=each.start_time,
            )
        if len(listed) == limit:
            break
    return list(listed.values())


async def status(client: Client, session: str) -> SessionStatus:
    tree = await running_tree(client, await describe_session(client, session))
    details = [line for each in tree for line in await _doing(client, each)]
    for queue in sorted({each.task_queue for each in tree}):
        if not await is_served(client, queue):
            details.append(f"No worker is polling the task queue {queue}.")
    requests = await session_requests(client, session)
    try:
        state = await ask(client, session, patience=3)
    except NoWorker:
        details.append("No worker answered. Start one with `retinue worker`.")
        return SessionStatus(session=session, status="no_worker", details=details, requests=requests, unknown=[])
    turn = await settled(client, session, state)
    if turn and turn.reply is not None:
        details.append(turn.reply)
    standing = turn.status if turn else "working"
    return SessionStatus(session=session, status=standing, details=details, requests=requests, unknown=state.unknown)


async def _doing(client: Client, workflow: WorkflowExecutionDescription) -> list[str]:
    lines: list[str] = []
    for pending in workflow.raw_description.pending_activities:
        line = f"{workflow.id} is running {pending.activity_type.name}, attempt {pending.attempt}"
        if pending.HasField("last_failure"):
            line += f". The last attempt failed: {await _message(client, pending.last_failure)}"
        lines.append(line)
    if (attempt := workflow.raw_description.pending_workflow_task.attempt) > 1:
        lines.append(f"A workflow task of {workflow.id} keeps failing (attempt {attempt}). See the worker's log.")
    return lines


async def _message(client: Client, failure: Failure) -> str:
    return str(await client.data_converter.decode_failure(failure))
