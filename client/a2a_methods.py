"""A2A's methods, for the SDK's JSON-RPC and REST routes to call."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Generator
from typing import Any, NoReturn

from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    ListTasksResponse,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    Task,
    TaskArtifactUpdateEvent,
    TaskStatusUpdateEvent,
)
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import (
    A2AError,
    InternalError,
    InvalidParamsError,
    InvalidRequestError,
    PushNotificationNotSupportedError,
    UnsupportedOperationError,
)
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import validate_page_size

from ..core import events
from .a2a_tasks import NoAnswer, Tasks, text_of
from .a2a_views import REPLY, TaskId, reply, task_of
from .errors import NoWorker, Refused
from .streaming import Discard, Item, Text
from .waiting import Turn

TASKS, STILL_ALLOWED = "retinue.tasks", "retinue.still_allowed"
"""In a call's context: the caller's `Tasks`, and a function that checks their token again."""

log = logging.getLogger("retinue")


class Methods(RequestHandler):
    """Holds nothing between calls."""

    async def on_message_send(self, params: SendMessageRequest, context: ServerCallContext) -> Task:
        with _serving(params, context) as tasks:
            try:
                if params.configuration.return_immediately:
                    return task_of(await tasks.start(params.message), None)
                return await tasks.run(params.message)
            except NoAnswer as again:
                return again.task

    async def on_message_send_stream(
        self, params: SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _serving(params, context) as tasks:
            message = params.message
            if message.task_id:
                try:
                    task_id = await tasks.start(message)
                except NoAnswer as again:
                    yield again.task
                    return
                items = tasks.follow(task_id, message)
            else:
                task_id, options = await tasks.prepare(message)
                items = tasks.client.stream(text_of(message), **options)
            async with contextlib.aclosing(items):
                async for event in _events(task_id, items, context, announced=False):
                    yield event

    async def on_subscribe_to_task(
        self, params: SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _serving(params, context) as tasks:
            task_id, turn = await tasks.find(params.id)
            if turn and turn.status != "waiting":
                raise UnsupportedOperationError("The task has ended. Use GetTask.")
            yield task_of(task_id, turn)
            async with contextlib.aclosing(tasks.follow(task_id, until_reply=True)) as items:
                async for event in _events(task_id, items, context, announced=True):
                    yield event

    async def on_get_task(self, params: GetTaskRequest, context: ServerCallContext) -> Task:
        with _serving(params, context) as tasks:
            return await tasks.get(params.id)

    async def on_cancel_task(self, params: CancelTaskRequest, context: ServerCallContext) -> Task:
        with _serving(params, context) as tasks:
            return await tasks.cancel(params.id)

    async def on_list_tasks(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        with _serving(params, context) as tasks:
            size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            validate_page_size(size)
            if params.HasField("status_timestamp_after"):
                raise InvalidParamsError("Tasks have no timestamps here. Leave statusTimestampAfter out.")
            listed = await tasks.listed(params.context_id)
            # A page starts at a task, not at a position, so that a newer task shifts nothing.
            ids = [each.id for each in listed]
            if params.page_token and params.page_token not in ids:
                raise InvalidParamsError("The page token is not valid. List again from the start.")
            start = ids.index(params.page_token) if params.page_token else 0
            wanted = [(at, each) for at, each in enumerate(listed) if params.status in (0, each.status.state)]
            rest = [each for at, each in wanted if at >= start]
            following = rest[size].id if len(rest) > size else ""
            return ListTasksResponse(
                tasks=rest[:size], next_page_token=following, page_size=size, total_size=len(wanted)
            )

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise UnsupportedOperationError("There is no extended card.")

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push


@contextlib.contextmanager
def _serving(params: Any, context: ServerCallContext) -> Generator[Tasks]:
    """Checks a request, and keeps the words of any fault from the caller."""
    validate_proto_required_fields(params)
    if isinstance(params, SendMessageRequest):
        if params.message.role != Role.ROLE_USER:
            raise InvalidParamsError("The message's role must be ROLE_USER.")
        if params.configuration.HasField("task_push_notification_config"):
            raise PushNotificationNotSupportedError
    try:
        yield context.state[TASKS]
    except A2AError:
        raise
    except Refused as error:
        raise InvalidParamsError(str(error)) from None
    except NoWorker as error:
        log.error("%s", error)
        raise InternalError("No worker is up. Try again later, with the same messageId if you sent one.") from None
    except Exception:
        log.exception("An A2A request failed")
        raise InternalError("The request failed. The server's log says why.") from None


async def _events(
    task_id: TaskId, items: AsyncGenerator[Item], context: ServerCallContext, announced: bool
) -> AsyncGenerator[Event]:
    """The reply's text, and the names of what the root calls. The rest of the tree's steps stay behind."""
    about: dict[str, Any] = {"task_id": str(task_id), "context_id": task_id.session}
    begun = False
    async for item in items:
        if not context.state[STILL_ALLOWED]():
            raise InvalidRequestError("The token is no longer valid.")
        if not announced:
            announced = True
            yield task_of(task_id, None)
        match item:
            case Text():
                yield TaskArtifactUpdateEvent(**about, artifact=reply(item.text), append=begun)
                begun = True
            case Discard():
                yield TaskArtifactUpdateEvent(**about, artifact=reply(""))
            case events.Call() if item.workflow_id == task_id.session and item.choice not in ("builtin", "unknown"):
                yield TaskStatusUpdateEvent(**about, status=task_of(task_id, None, f"Calling {item.name}.").status)
            case Turn():
                task = task_of(task_id, item)
                for each in task.artifacts:
                    streamed = begun and each.artifact_id == REPLY
                    last = reply("") if streamed else each
                    yield TaskArtifactUpdateEvent(**about, artifact=last, append=streamed, last_chunk=True)
                yield TaskStatusUpdateEvent(**about, status=task.status, metadata=task.metadata or None)
            case _:
                pass
