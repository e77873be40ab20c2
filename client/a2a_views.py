"""A turn as an A2A task: all that a caller of the server is shown."""

import re
from dataclasses import dataclass
from typing import Self

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from a2a.utils.errors import TaskNotFoundError

from ..activities.a2a_parts import data_part
from ..core.display import signature
from ..core.inbox import OpenRequest
from ..core.outcomes import unknown_notice
from ..core.wire import Values, digest
from .waiting import Turn

REPLY = "reply"
"""The ID of the artifact that holds the reply's text."""


@dataclass(frozen=True)
class TaskId:
    """A session, and the message that began one of its turns."""

    session: str
    message: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"([\w-]{1,128})\.([\w-]{1,128})", text, re.ASCII)):
            raise TaskNotFoundError
        return cls(found[1], found[2])

    def __str__(self) -> str:
        return f"{self.session}.{self.message}"


def task_of(task_id: TaskId, turn: Turn | None, note: str = "") -> Task:
    """With no turn, it is still working. `note` comes first in the status message."""
    artifacts: list[Artifact] = []
    data: Values = {}
    if turn is None:
        state, text = TaskState.TASK_STATE_WORKING, ""
    elif turn.status == "waiting":
        asked = answerable(turn)
        state = TaskState.TASK_STATE_INPUT_REQUIRED if asked else TaskState.TASK_STATE_AUTH_REQUIRED
        text = "\n".join(map(_prompt, asked[:1] or turn.requests))
        data["requests"] = [_request(each) for each in turn.requests]
    elif turn.status == "replied":
        state, text = TaskState.TASK_STATE_COMPLETED, ""
        extras = {"outputs": turn.outputs, "citations": [each.model_dump() for each in turn.citations]}
        artifacts = [reply(turn.reply or "")]
        artifacts += [Artifact(artifact_id=k, name=k, parts=[data_part({k: v})]) for k, v in extras.items() if v]
    else:
        state = TaskState.TASK_STATE_CANCELED if turn.status == "cancelled" else TaskState.TASK_STATE_FAILED
        # A fault's own words are for the operator: a provider's error can name hosts and keys.
        fault = f"The turn failed. The audit of {turn.session} says why.{unknown_notice(turn.unknown)}"
        text, data = fault if turn.outcome == "error" else turn.reply or "", {"outcome": turn.outcome}
    status = TaskStatus(state=state)
    if text := "\n".join(filter(None, [note, text])):
        status.message.CopyFrom(_message(task_id, text, data))
    unknown = [each.id for each in turn.unknown] if turn else []
    metadata = {"unknown": unknown} if unknown else None
    return Task(id=str(task_id), context_id=task_id.session, status=status, artifacts=artifacts, metadata=metadata)


def reply(text: str) -> Artifact:
    return Artifact(artifact_id=REPLY, name=REPLY, parts=[Part(text=text)])


def answerable(turn: Turn) -> list[OpenRequest]:
    """What the user can settle, oldest first."""
    return [each for each in turn.requests if each.kind != "approval"]


def _prompt(request: OpenRequest) -> str:
    if request.kind == "approval":
        return f"{request.tool} is waiting for a signed approval of the request {request.id}."
    return request.question or f"May {signature(request.tool or '', request.arguments or {})} run? Answer yes or no."


def _request(request: OpenRequest) -> Values:
    """An approval's arguments, and any call's variables, are for approvers."""
    shown = {"id", "kind", "agent", "tool", "question", "expires"}
    shown |= {"arguments", "why"} if request.kind == "consent" else set[str]()
    return request.model_dump(mode="json", include=shown, exclude_none=True)


def _message(task_id: TaskId, text: str, data: Values) -> Message:
    return Message(
        message_id=digest(str(task_id), text, str(data)),
        context_id=task_id.session,
        task_id=str(task_id),
        role=Role.ROLE_AGENT,
        parts=[Part(text=text), *([data_part(data)] if data else [])],
    )
