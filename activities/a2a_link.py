"""One call to an A2A agent, from its first message to a result or a question for the user."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from a2a.client import Client
from a2a.helpers import get_text_parts
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    Part,
    Role,
    SendMessageConfiguration,
    SendMessageRequest,
    Task,
    TaskState,
)
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from temporalio import activity

from ..core import handover, limits, outcomes
from ..core.definitions import Link, Service
from ..core.errors import ToolError
from ..core.expressions import names_in
from ..core.gate import Gate
from ..core.privacy import Mask
from ..core.requests import RemoteTask, Request
from ..core.transcript import Result, Said
from ..core.wire import cut, digest, size
from .a2a_connection import connect, http_client, may_pass, token_in, turned_away
from .a2a_parts import data_in, data_part, parts_text
from .defining import Pulse

CANCEL_WITHIN = 3
LONGEST_ID = 1024


class Exchange:
    """What one activity does for the call. After a question, the next goes on from `gate.resume`."""

    def __init__(self, gate: Gate, link: Link, service: Service) -> None:
        self._gate, self._link, self._service = gate, link, service
        self._name, self._call, self._url = gate.job.call.name, gate.job.call.id, service.a2a or ""
        self._task = gate.resume
        self._sent = self._task is not None
        self._token = ""

    async def run(self, history: Sequence[Said]) -> Result | Request:
        """Raises ToolError if nothing was done. Every other failure is a result that names the remote task."""
        try:
            self._token = token_in(self._service.token_env)
            async with http_client(self._token) as http:
                client = await connect(http, self._url)
                try:
                    return await self._converse(client, history)
                except asyncio.CancelledError:
                    await self._abandon(client)
                    raise
        except asyncio.CancelledError:
            # The deadline and Temporal's cancellation both arrive so. Passing it on would lose the task's ID.
            timeout = self._gate.choice.offer.timeout
            why = "the call was cancelled" if activity.is_cancelled() else f"no answer in {timeout:g} s"
        except Exception as error:
            self._sent &= self._task is not None or not turned_away(error)
            why = str(error).partition("\nFor more information")[0] or type(error).__name__
        if not self._sent:
            raise ToolError(f"The A2A agent {self._name} was not called: {self._quoted(why)}")
        return self._unknown(why)

    async def _converse(self, client: Client, history: Sequence[Said]) -> Result | Request:
        gate, begun = self._gate, self._task
        if begun is None:
            reply = await self._send(client, self._opening(history))
        elif begun.url != self._url or not gate.settled("question"):
            return self._unknown("the link changed while its question was open")
        elif begun.asks == "input":
            reply = await self._send(client, [Part(text=gate.mask.text(gate.settled("question")[-1].text))])
        else:
            # The user's word is no approval, so it is not passed on.
            reply = await self._look(client)
        if isinstance(reply, Message):
            return self._answer(reply.parts)
        pause = 0.02
        while reply.status.state not in TERMINAL_TASK_STATES | INTERRUPTED_TASK_STATES:
            await asyncio.sleep(pause := min(pause * 1.3, 1))
            reply = await self._look(client)
        return await self._outcome(client, reply)

    def _opening(self, history: Sequence[Said]) -> list[Part]:
        gate, mask = self._gate, self._gate.mask
        inputs = {
            name: mask.value(value) if names_in(self._link.inputs.get(name)).isdisjoint(gate.job.private) else value
            for name, value in gate.arguments.items()
            if name != handover.TASK
        }
        earlier = [{"role": each.role, "text": mask.text(each.text)} for each in history]
        data = [each for each in (inputs, earlier and {"history": earlier}) if each]
        return [Part(text=mask.text(gate.arguments[handover.TASK])), *map(data_part, data)]

    async def _send(self, client: Client, parts: list[Part]) -> Task | Message:
        job, begun = self._gate.job, self._task
        message = Message(
            message_id=digest(job.scope.origin, self._gate.workflow_id, self._call, str(len(job.settled))),
            role=Role.ROLE_USER,
            parts=parts,
            task_id=begun and begun.id,
            context_id=begun and begun.context,
        )
        # The first message returns at once, so that the task's ID is known early. An answer waits, since an
        # early return could still show the question that it answers.
        configuration = SendMessageConfiguration(return_immediately=begun is None, history_length=0)
        self._sent = True
        request = SendMessageRequest(message=message, configuration=configuration)
        [response] = [each async for each in client.send_message(request)]
        if response.HasField("task"):
            self._note(response.task.id, response.task.context_id)
            return response.task
        if response.message.task_id:
            self._note(response.message.task_id, response.message.context_id)
        return response.message

    def _note(self, task_id: str, context: str) -> None:
        if not 0 < len(task_id) <= LONGEST_ID or len(context) > LONGEST_ID:
            raise ValueError(f"its task's ID is empty or over {LONGEST_ID} characters")
        self._task = self._task or RemoteTask(url=self._url, id=task_id, context=context)
        # If this worker dies, Temporal keeps its last heartbeat in history.
        Pulse.current.get().show(f"A2A task {self._task.id}")

    async def _look(self, client: Client) -> Task:
        """Outlasts a restart of the remote, up to the call's deadline."""
        assert self._task
        while True:
            try:
                return await client.get_task(GetTaskRequest(id=self._task.id, history_length=0))
            except Exception as error:
                if not may_pass(error):
                    raise
                await asyncio.sleep(0.5)

    async def _outcome(self, client: Client, task: Task) -> Result | Request:
        assert self._task
        state, status = task.status.state, task.status.message.parts
        said = "\n\n".join(get_text_parts(status)) or parts_text(status)
        if state == TaskState.TASK_STATE_COMPLETED:
            return self._answer([*(part for each in task.artifacts for part in each.parts), *status])
        if state == TaskState.TASK_STATE_REJECTED and self._gate.resume is None:
            text = f"The A2A agent {self._name} rejected the task. {self._quoted(said)}".strip()
            return Result(call=self._call, status="error", text=text, remote_task=self._task.id)
        if state in TERMINAL_TASK_STATES:
            return self._unknown(f"it ended as {TaskState.Name(state)}. {said}".strip())
        if len(self._gate.job.settled) + 1 >= limits.REQUESTS_PER_CALL:
            await self._abandon(client)
            return self._unknown(f"it was still waiting after {len(self._gate.job.settled)} requests")
        question, asks = self._quoted(said) or f"{self._name} needs more input, and did not say what.", "input"
        if state == TaskState.TASK_STATE_AUTH_REQUIRED:
            asks = "approval"
            question = (
                f"{self._name} is waiting for an approval of its own, which your answer cannot give. "
                f"Answer once it is decided, to look again. It says: {self._quoted(said) or 'nothing more.'}"
            )
        why = f"asked by the A2A agent {self._name}, in its task {self._task.id}"
        return self._gate.ask("question", question=question, why=why, resume=self._task.replace(asks=asks))

    def _answer(self, parts: Sequence[Part]) -> Result:
        values = data_in(parts)
        data = values[0] if len(values) == 1 else values or None
        # A model is shown `data` beside the text. Long data goes in the text, which can be stored and paged.
        short = size(data) <= limits.PREVIEW
        text = (short and parts_text([each for each in parts if not each.HasField("data")])) or parts_text(parts)
        return Result(
            call=self._call,
            text=self._clean(text) or "Done.",
            data=self._clean(data) if short or self._gate.job.wants_data else None,
            remote_task=self._task.id if self._task else "",
        )

    async def _abandon(self, client: Client) -> None:
        """Asks the remote to stop. Whatever it answers, the outcome stays unknown."""
        if self._task:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.cancel_task(CancelTaskRequest(id=self._task.id)), CANCEL_WITHIN)

    def _unknown(self, why: str) -> Result:
        return outcomes.unknown(self._call, self._quoted(why), self._task)

    def _quoted(self, text: str) -> str:
        return cut(self._clean(text), limits.PREVIEW)

    def _clean(self, value: Any) -> Any:
        """The remote may echo the token, or a private input."""
        return self._gate.mask.value(Mask(["token"], [{"token": self._token}]).value(value))
