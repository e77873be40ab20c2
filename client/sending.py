"""Delivers a message to a session, starting it or resuming it as need be."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RawValue, WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from ..activities.payloads import pack, unpack
from ..activities.salvage import salvage
from ..core import protocol
from ..core.display import code_span
from ..core.protocol import Memo, Message, Start, State, TurnState
from ..core.wire import Wire
from .errors import Refused
from .lookup import describe_session, is_outage, memo_of

T = TypeVar("T")

# Temporal allows few updates in flight, and fails one whose workflow task fails, though it retries the task.
_NOT_NOW = (RPCStatusCode.RESOURCE_EXHAUSTED, RPCStatusCode.ABORTED, RPCStatusCode.FAILED_PRECONDITION)


@dataclass(frozen=True)
class Address:
    """A session, and how to start it if it is new."""

    client: Client
    session: str
    task_queue: str
    agent: str
    user: str

    async def signal(self, name: str, value: Wire) -> None:
        """Returns once Temporal has stored it. No worker is needed."""

        async def send(start: RawValue, options: dict[str, Any]) -> None:
            await self.client.start_workflow(
                protocol.AGENT, start, start_signal=name, start_signal_args=[pack(value)], **options
            )

        await self._deliver(send)

    async def update(self, message: Message) -> TurnState | None:
        """Returns when the message's turn ends or waits, in one round trip. It needs a worker.

        None means that the message may not have arrived.
        """

        async def send(start: RawValue, options: dict[str, Any]) -> TurnState:
            operation = WithStartWorkflowOperation[Any, Any](protocol.AGENT, start, **options)
            try:
                raw = await self.client.execute_update_with_start_workflow(  # pyright: ignore[reportUnknownMemberType]
                    protocol.MESSAGE,
                    pack(message),
                    start_workflow_operation=operation,
                    id=secrets.token_urlsafe(9),
                    result_type=RawValue,
                )
            except BaseException:
                # The operation holds the same error, which asyncio would log if nobody took it.
                with contextlib.suppress(BaseException):
                    async with asyncio.timeout(0):
                        await operation.workflow_handle()
                raise
            return unpack(TurnState, raw)

        try:
            return await self._deliver(send)
        except WorkflowUpdateFailedError as error:
            if isinstance(error.cause, ApplicationError) and error.cause.type == protocol.REFUSED:
                raise Refused(error.cause.message) from None
            return TurnState(state="working")  # The run took it, and was then ended from outside.
        except WorkflowUpdateRPCTimeoutOrCancelledError:
            return None
        except RPCError as error:
            if error.status in _NOT_NOW or is_outage(error):
                return None
            raise

    async def _deliver(self, send: Callable[[RawValue, dict[str, Any]], Awaitable[T]]) -> T:
        start, address = Start(agent=self.agent, task_queue=self.task_queue), self
        try:
            return await send(pack(start), self._options(WorkflowIDReusePolicy.REJECT_DUPLICATE))
        except WorkflowAlreadyStartedError:
            closed = await describe_session(self.client, self.session)
        if closed.status != WorkflowExecutionStatus.RUNNING:
            if closed.parent_id:
                raise Refused(f"{self.session} was called by a workflow, and has ended.")
            state = await final_state(self.client, closed)
            # A first turn that was cancelled or failed leaves no agent, but has fixed the user and their permissions.
            if state.agent or any(each.status != "denied" for each in state.reports.values()):
                memo, agent = await memo_of(self.client, closed), state.agent or self.agent
                start = Start(agent=agent, task_queue=closed.task_queue, state=state)
                address = Address(self.client, self.session, closed.task_queue, agent, memo.user if memo else "")
            else:
                start = start.replace(state=State(previous_run=closed.run_id))
        return await send(pack(start), address._options(WorkflowIDReusePolicy.ALLOW_DUPLICATE))

    def _options(self, reuse: WorkflowIDReusePolicy) -> dict[str, Any]:
        memo = Memo(user=self.user, agent=self.agent, task_queue=self.task_queue)
        return {
            "id": self.session,
            "task_queue": self.task_queue,
            "id_conflict_policy": WorkflowIDConflictPolicy.USE_EXISTING,
            "id_reuse_policy": reuse,
            "memo": {protocol.MEMO: pack(memo)},
            "static_summary": f"Session with {code_span(self.agent)}" if self.agent else "Session",
        }


async def final_state(client: Client, closed: WorkflowExecutionDescription) -> State:
    """What a closed session had. One that was terminated returned nothing, so a worker replays it."""
    handle = client.get_workflow_handle(closed.id, run_id=closed.run_id, result_type=RawValue)
    if closed.status == WorkflowExecutionStatus.COMPLETED:
        return unpack(State, await handle.result())
    state = unpack(State, await handle.query(protocol.STATE, result_type=RawValue, rpc_timeout=timedelta(seconds=20)))
    lost = [each for each in await salvage(client, closed.id, closed.run_id) if each.why == "unknown"]
    return state.replace(blocks=list({each.id: each for each in state.blocks + lost}.values()))
