"""Temporal as A2A's task store. A context is a session, and a task is a turn."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from a2a.types import Message, Task
from a2a.utils.errors import (
    ContentTypeNotSupportedError,
    InvalidParamsError,
    TaskNotCancelableError,
    TaskNotFoundError,
    UnsupportedOperationError,
)
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import RawValue

from ..activities.a2a_parts import is_file, parts_text
from ..activities.payloads import unpack
from ..core import protocol
from ..core.protocol import State, ended
from ..core.requests import User, consents
from ..core.wire import canonical, digest
from . import waiting
from .a2a_views import TaskId, answerable, task_of
from .client import Client, MessageOptions
from .errors import NotFound
from .lookup import describe_session, memo_of
from .sending import Address, final_state
from .status import ROOTS
from .streaming import Item, stream
from .waiting import Turn

LISTED_SESSIONS = 50
AT_ONCE = 10


class NoAnswer(Exception):
    """The message does not answer what is asked, and `task` asks again."""

    def __init__(self, task: Task) -> None:
        self.task = task


@dataclass(frozen=True)
class Tasks:
    """One user's tasks with one agent. Anyone else's are missing, exactly as if they did not exist."""

    client: Client
    agent: str
    user: User

    async def get(self, task_id: str) -> Task:
        return task_of(*await self.find(task_id))

    async def find(self, task_id: str) -> tuple[TaskId, Turn | None]:
        """The turn is None while it is working."""
        found = TaskId.parse(task_id)
        if not await self._own(found.session):
            raise TaskNotFoundError
        state = await waiting.ask(self.client.temporal, found.session, found.message)
        # Any turn that replied took a step. One with none is too old for the session to remember how it ended.
        forgotten = state.report and state.report.status == "ok" and not state.report.usage.steps
        if state.state == "refused" or forgotten:
            raise TaskNotFoundError
        return found, await waiting.settled(self.client.temporal, found.session, state)

    async def run(self, message: Message) -> Task:
        """Sends a message, and waits until its task ends or waits for a person."""
        if message.task_id:
            return await self.wait(await self.start(message))
        task_id, options = await self.prepare(message)
        return task_of(task_id, await self.client.run(text_of(message), **options))

    async def start(self, message: Message) -> TaskId:
        """Returns once Temporal has stored the message."""
        if message.task_id:
            return await self._answer(message)
        task_id, options = await self.prepare(message)
        await self.client.start(text_of(message), **options)
        return task_id

    async def wait(self, task_id: TaskId) -> Task:
        return task_of(task_id, await self.client.wait(task_id.session, task_id.message))

    def follow(self, task_id: TaskId, answer: Message | None = None, until_reply: bool = False) -> AsyncGenerator[Item]:
        """The steps of a task that has begun: all of them, or those since an answer."""
        since = digest(answer.message_id) if answer else task_id.message
        wait = partial(self.client.wait, task_id.session, task_id.message)
        return stream(self.client.temporal, task_id.session, since, wait, until_reply)

    async def prepare(self, message: Message) -> tuple[TaskId, MessageOptions]:
        """For a message that begins a task. IDs follow from its own, so any replica handles a resend once."""
        if message.context_id and not await self._own(message.context_id):
            raise InvalidParamsError("There is no such context. Leave contextId out to begin one.")
        own_id = digest(message.message_id)
        task_id = TaskId(message.context_id or self._prefix + own_id[:20], own_id)
        return task_id, MessageOptions(
            session=task_id.session,
            agent=self.agent,
            user=self.user.name,
            permissions=self.user.permissions,
            message_id=task_id.message,
        )

    async def cancel(self, task_id: str) -> Task:
        """Stops the session's whole tree. A later message resumes the session."""
        found, turn = await self.find(task_id)
        if turn and turn.status not in ("waiting", "cancelled"):
            raise TaskNotCancelableError("The task has ended.")
        if not turn or turn.status == "waiting":
            await self.client.cancel(found.session)
        return await self.get(task_id)

    async def listed(self, context: str) -> list[Task]:
        """Newest first: of one session, or of the latest few."""
        sessions = {context: None} if context else {}
        if not context:
            query = f"{ROOTS} AND WorkflowId STARTS_WITH '{self._prefix}'"
            async for each in self.client.temporal.list_workflows(query):
                sessions[each.id] = None
                if len(sessions) == LISTED_SESSIONS:
                    break
        room = asyncio.Semaphore(AT_ONCE)

        async def one(session: str) -> list[Task]:
            async with room:
                described = await self._own(session)
                return await self._turns(described) if described else []

        return [task for tasks in await asyncio.gather(*map(one, sessions)) for task in tasks]

    async def _turns(self, described: WorkflowExecutionDescription) -> list[Task]:
        temporal, session = self.client.temporal, described.id
        if described.status == WorkflowExecutionStatus.RUNNING:
            handle, patience = temporal.get_workflow_handle(session), timedelta(seconds=waiting.SILENCE)
            raw = await handle.query(protocol.STATE, result_type=RawValue, rpc_timeout=patience)
            state = unpack(State, raw)
        else:
            state = await final_state(temporal, described)
        # Answers share their turn with the message that began it, which came first.
        first = {turn: message for message, turn in reversed(state.messages.items())}
        tasks: list[Task] = []
        for turn in sorted((each for each in first if each >= min(state.reports, default=0)), reverse=True):
            message = first[turn]
            standing = (
                ended(turn, state.reports, state.blocks)
                if turn in state.reports
                else await waiting.ask(temporal, session, message)
            )
            tasks.append(task_of(TaskId(session, message), await waiting.settled(temporal, session, standing)))
        return tasks

    async def _answer(self, message: Message) -> TaskId:
        temporal, own_id, text = self.client.temporal, digest(message.message_id), text_of(message)
        task_id, turn = await self.find(message.task_id)
        if message.context_id not in ("", task_id.session):
            raise InvalidParamsError("The task is not in that context.")
        if (await waiting.ask(temporal, task_id.session, own_id)).state != "refused":
            return task_id  # A resend, which must not answer the next question too.
        if not (turn and (asked := answerable(turn))):
            raise UnsupportedOperationError("The task is asking you nothing. Leave taskId out to begin another.")
        answer = protocol.Message(id=own_id, user=self.user, text=text, answers=asked[0].id)
        if asked[0].kind == "consent" and consents(text) is None:
            raise NoAnswer(task_of(task_id, turn, "That was neither yes nor no."))
        if why := answer.fault():
            raise InvalidParamsError(why)
        address = Address(temporal, task_id.session, self.client.task_queue, self.agent, self.user.name)
        await address.signal(protocol.MESSAGE, answer)
        state = await waiting.ask(temporal, task_id.session, own_id)
        if state.state == "refused" and state.report:
            raise InvalidParamsError(state.report.text)
        return task_id

    @property
    def _prefix(self) -> str:
        """Of the IDs of this user's sessions, so that a listing needs no search attribute."""
        return f"a2a-{digest(canonical([self.client.task_queue, self.agent, self.user.name]))[:16]}-"

    async def _own(self, session: str) -> WorkflowExecutionDescription | None:
        if re.fullmatch(f"{self._prefix}[0-9a-f]{{20}}", session):
            with contextlib.suppress(NotFound):
                described = await describe_session(self.client.temporal, session)
                memo = await memo_of(self.client.temporal, described)
                return described if memo and memo.user == self.user.name else None
        return None


def text_of(message: Message) -> str:
    """Data parts become text too. Nothing that a caller sends sets a variable."""
    if any(map(is_file, message.parts)):
        raise ContentTypeNotSupportedError("Send text and data parts only.")
    return parts_text(message.parts)
