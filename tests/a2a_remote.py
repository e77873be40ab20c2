"""Somebody else's agent, on the A2A SDK's own server. The first word of a task says what it does."""

import asyncio
import contextlib

from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from starlette.applications import Starlette
from starlette.requests import Request

from retinue.client.a2a_server import listening


class Remote(AgentExecutor):
    def __init__(self, binding):
        self.messages, self.tasks, self.cancelled, self.authorizations = [], [], [], []
        self.decided = asyncio.Event()
        self.intercept = lambda request: None
        self.card = AgentCard(
            name="partner",
            description="Books travel.",
            version="1",
            supported_interfaces=[AgentInterface(url="unset", protocol_binding=binding, protocol_version="1.0")],
            capabilities=AgentCapabilities(streaming=True),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="book", name="book", description="Book.", tags=["book"])],
        )
        self.handler = DefaultRequestHandler(self, InMemoryTaskStore(), self.card)
        routes = [*create_agent_card_routes(self.card), *create_jsonrpc_routes(self.handler, "/")]
        self._app = Starlette(routes=[*routes, *create_rest_routes(self.handler)])

    async def __call__(self, scope, receive, send):
        request = Request(scope)
        self.authorizations.append(request.headers.get("Authorization"))
        await (self.intercept(request) or self._app)(scope, receive, send)

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        text = context.get_user_input()
        if text == "chat":
            return await event_queue.enqueue_event(new_text_message("Just a message."))
        if not context.current_task:
            self.tasks.append(context.task_id)
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)

        def saying(words):
            return task.new_agent_message([Part(text=words)])

        match text.split()[0]:
            case "ask":
                return await task.requires_input(saying("Which day?"))
            case "fail":
                return await task.failed(saying(f"It broke, for {self.authorizations[-1]}."))
            case "reject":
                return await task.reject(saying("Not our trade."))
            case "stop":
                return await task.cancel()
            case "hang":
                await task.start_work()
                await self.decided.wait()
            case "approve":
                await task.requires_auth(saying("A manager must agree."))
                await self.decided.wait()
            case "flood":
                text = "x" * (9 << 20)
        await task.add_artifact([Part(text=f"Booked: {text}"), new_data_part({"seat": 12})])
        await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@contextlib.asynccontextmanager
async def remote_agent(binding="JSONRPC"):
    remote = Remote(binding)
    async with listening(remote) as remote.url:
        remote.card.supported_interfaces[0].url = remote.url
        yield remote
        await remote.handler.aclose()
