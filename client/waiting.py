"""Waits until a turn has ended, or nothing in its tree can progress without a person."""

import asyncio
import shlex
import time
from datetime import timedelta
from typing import Literal

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowQueryFailedError,
    WorkflowQueryRejectedError,
)
from temporalio.common import QueryRejectCondition, RawValue
from temporalio.service import RPCError, RPCStatusCode

from ..activities.payloads import unpack
from ..core import protocol
from ..core.budget import Usage
from ..core.inbox import OpenRequest
from ..core.protocol import Block, Report, TurnState
from ..core.transcript import Citation, Status
from ..core.wire import Values, Wire
from .errors import NoWorker, Refused
from .inbox import read_request
from .lookup import describe_session, is_served, memo_of, outlast
from .sending import final_state

SILENCE = 25
"""Seconds without any worker's answer, after which one that polled lately is taken for dead."""

_PASSING = (
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.RESOURCE_EXHAUSTED,
)


class Turn(Wire):
    session: str
    status: Literal["replied", "waiting", "failed", "cancelled"]
    reply: str | None
    """For a turn that failed or was cancelled, the reason."""
    requests: list[OpenRequest]
    outcome: Status = "ok"
    """Why it failed, such as `over_budget`."""
    outputs: Values = {}
    citations: list[Citation] = []
    unknown: list[Block] = []
    """The session's writes whose outcome a person must resolve."""
    usage: Usage = Usage()


async def wait(
    client: Client, session: str, message: str = "", state: TurnState | None = None, served: bool = False
) -> Turn:
    """For the turn that took `message`, or the latest. `state` is what the root last said, if it has."""
    pause = 0.02
    started = heard = time.monotonic()
    while True:
        try:
            if state and (turn := await settled(client, session, state)):
                return turn
            if state:
                # Each look costs a worker a task, so a backlog must not make its waiters ask as often as ever.
                longest = min(max((time.monotonic() - started) / 5, 0.5), 3)
                await asyncio.sleep(pause := min(pause * 1.3, longest))
            state = await ask(client, session, message, served=served or state is not None)
            heard = time.monotonic()
        except RPCError as error:
            await outlast(error, heard)
            served = True


async def ask(
    client: Client, session: str, message: str = "", patience: float = SILENCE, served: bool = False
) -> TurnState:
    """Where the turn stands. Raises NoWorker if the session is open and nobody serves it.

    A server that has just restarted knows of no worker until each reconnects. So if one is taken to be there
    (`served`), only silence for all of `patience` counts.
    """
    started, events = time.monotonic(), None
    while True:
        asked = time.monotonic()
        timeout = 10 if served else 2 + min(asked - started, 8)
        try:
            raw = await client.get_workflow_handle(session).query(
                protocol.TURN,
                message,
                result_type=RawValue,
                reject_condition=QueryRejectCondition.NOT_OPEN,
                rpc_timeout=timedelta(seconds=timeout),
            )
            return unpack(TurnState, raw)
        except WorkflowQueryRejectedError:
            if state := await _closed(client, session, message):
                return state
        except WorkflowQueryFailedError as error:
            # Either may find a better cause: no such session, or a key that this client lacks.
            await memo_of(client, await describe_session(client, session))
            raise Refused(error.message) from None
        except RPCError as error:
            described = await describe_session(client, session)
            queue = described.task_queue
            # A stalled worker can swallow queries while another moves the session on.
            if events is not None and described.history_length > events:
                started = time.monotonic()
            events = described.history_length
            if error.status not in _PASSING:
                raise
            # Temporal's client hides a short outage, which shows only as a call that outlived its timeout.
            served = served or time.monotonic() - asked > timeout + 0.5
            waited = time.monotonic() - started
            if waited > patience or (waited > 1.5 and not served and not await is_served(client, queue)):
                raise NoWorker(
                    f"No worker is polling the task queue {queue}. Nothing is lost: start one with "
                    f"`retinue worker`, then run `retinue wait {shlex.quote(session)}`."
                ) from None
            await asyncio.sleep(0.1)


async def _closed(client: Client, session: str, message: str) -> TurnState | None:
    """None if a new run has begun meanwhile."""
    closed = await describe_session(client, session)
    if closed.status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
        return None
    if closed.status != WorkflowExecutionStatus.COMPLETED:
        how = closed.status.name.lower().replace("_", " ") if closed.status else "closed"
        why = f"The session's workflow was ended from outside ({how}). A new message resumes it."
        return TurnState(state="ended", report=Report(status="error", text=why))
    if closed.parent_id:
        handle = client.get_workflow_handle(session, run_id=closed.run_id, result_type=RawValue)
        return TurnState(state="ended", report=unpack(Report, await handle.result()))
    state = await final_state(client, closed)
    return protocol.ended(state.messages.get(message) if message else state.turns, state.reports, state.blocks)


async def settled(client: Client, session: str, state: TurnState) -> Turn | None:
    if state.report:
        report = state.report
        if state.state == "refused":
            raise Refused(report.text)
        stopped = report.status in ("cancelled", "withdrawn")
        return Turn(
            session=session,
            status="replied" if report.status == "ok" else "cancelled" if stopped else "failed",
            reply=report.text,
            requests=[],
            outcome=report.status,
            outputs=report.outputs,
            citations=report.citations,
            unknown=state.unknown,
            usage=report.usage,
        )
    if state.state == "working":
        return None
    # The root hears late of a decision, so each request's own history has the last word.
    logs = await asyncio.gather(*(read_request(client, each.id) for each in state.open))
    if not all(log.at_rest for log in logs):
        return None
    return Turn(
        session=session, status="waiting", reply=None, requests=[log.shown for log in logs], unknown=state.unknown
    )


async def unknown(client: Client, described: WorkflowExecutionDescription) -> list[Block]:
    """The session's writes whose outcome nobody has resolved."""
    if described.status == WorkflowExecutionStatus.RUNNING:
        return (await ask(client, described.id)).unknown
    return (await final_state(client, described)).blocks
