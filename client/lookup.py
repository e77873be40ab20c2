"""Small reads from Temporal that need no worker."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext, SerializationContext, WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from ..activities.payloads import W, unpack
from ..core import protocol
from ..core.protocol import Memo
from .errors import NotFound

T = TypeVar("T")

POLL_SECONDS = 70
"""A live worker starts a new poll at least this often."""
OUTAGE = 60
"""Seconds for which a wait outlasts a server that does not answer."""

_AWAY = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.UNKNOWN, RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)


def is_outage(error: RPCError) -> bool:
    return error.status in _AWAY


async def outlast(error: RPCError, since: float) -> None:
    """Pauses if the server may be restarting, and otherwise raises. `since` is when it last answered."""
    if not is_outage(error) or time.monotonic() - since > OUTAGE:
        raise error
    await asyncio.sleep(0.5)


async def found(call: Awaitable[T], what: str) -> T:
    """Turns Temporal's "not found" into ours."""
    try:
        return await call
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND and "amespace" not in error.message:
            raise NotFound(what) from None
        raise


async def describe_session(client: Client, session: str) -> WorkflowExecutionDescription:
    missing = f"There is no session {session!r}. `retinue sessions` lists them."
    described = await found(client.get_workflow_handle(session).describe(), missing)
    if described.workflow_type != protocol.AGENT:
        raise NotFound(missing)
    return described


async def read(client: Client, kind: type[W], payload: Payload, context: SerializationContext) -> W:
    """Decodes a payload from history through the client's codec."""
    converter = client.data_converter
    # An audit reads thousands, and most have nothing to undo.
    if not (converter.payload_codec or converter.external_storage or payload.external_payloads):
        return unpack(kind, payload)
    [raw] = await converter.with_context(context).decode([payload], [RawValue])
    return unpack(kind, raw)


def workflow_context(client: Client, workflow_id: str) -> SerializationContext:
    return WorkflowSerializationContext(namespace=client.namespace, workflow_id=workflow_id)


def activity_context(
    client: Client, workflow_id: str, workflow_type: str, name: str, activity_id: str, queue: str, local: bool = False
) -> SerializationContext:
    return ActivitySerializationContext(
        namespace=client.namespace,
        workflow_id=workflow_id,
        workflow_type=workflow_type,
        activity_type=name,
        activity_id=activity_id,
        activity_task_queue=queue,
        is_local=local,
    )


async def memo_of(client: Client, execution: WorkflowExecution) -> Memo | None:
    payload = execution.raw_info.memo.fields.get(protocol.MEMO)
    return await read(client, Memo, payload, workflow_context(client, execution.id)) if payload else None


async def is_served(client: Client, task_queue: str) -> bool:
    """Whether a worker has polled lately. One that has just died still counts."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    described = await client.workflow_service.describe_task_queue(request, retry=True)
    return any(time.time() - each.last_access_time.seconds < POLL_SECONDS for each in described.pollers)
