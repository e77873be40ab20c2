"""Offers entry agents over A2A: their cards and routes, behind bearer tokens."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from urllib.parse import quote

import uvicorn
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    HTTPAuthSecurityScheme,
    SecurityRequirement,
    SecurityScheme,
    StringList,
)
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, PROTOCOL_VERSION_1_0, VERSION_HEADER
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ..activities.a2a_connection import BINDINGS
from ..core import limits
from ..core.definitions import Agent
from ..core.errors import RetinueError
from .a2a_methods import STILL_ALLOWED, TASKS, Methods
from .a2a_tasks import Tasks
from .a2a_tokens import Tokens
from .client import Client

BODY = 4 * limits.MESSAGE
"""Leaves room for the longest message with its non-ASCII text escaped."""
DRAIN = 5
"""Seconds for open requests to finish at shutdown. Their turns go on without them."""


@dataclass(frozen=True)
class Entry:
    agent: Agent
    client: Client
    """For the agent's task queue."""


def application(
    entries: Mapping[str, Entry], tokens: Tokens, url: str | None = None, origins: Sequence[str] = ()
) -> Starlette:
    """Each agent is at `/agents/NAME`, and the first at `/` too.

    Args:
        url: The address for cards to name. By default, the one that the caller used.
        origins: The web origins whose pages may call it.
    """

    def named(request: Request) -> str:
        name = request.path_params.get("agent", next(iter(entries)))
        if name not in entries:
            raise HTTPException(404, "There is no such agent.")
        return name

    async def card(request: Request) -> Response:
        name, base = named(request), (url or str(request.base_url)).rstrip("/")
        address = f"{base}/agents/{quote(name, safe='')}"
        return JSONResponse(agent_card_to_dict(_card(name, entries[name].agent, address)))

    def guarded(route: Route) -> Route:
        async def endpoint(request: Request) -> Response:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            user = tokens.user(token.strip()) if scheme.lower() == "bearer" else None
            if user is None:
                raise HTTPException(401, "Send a valid bearer token.", {"WWW-Authenticate": "Bearer"})
            name = named(request)
            state = {
                TASKS: Tasks(entries[name].client, name, user),
                STILL_ALLOWED: lambda: tokens.user(token.strip()) == user,
                "headers": {VERSION_HEADER: request.headers.get(VERSION_HEADER)},
            }
            request.state.call = ServerCallContext(state=state)
            # Read here, a body that is too large gets a plain 413. The SDK would log it as a fault.
            await request.body()
            return await route.endpoint(request)

        return Route(route.path, endpoint, methods=route.methods)

    methods, contexts, routes = Methods(), _Contexts(), list[Route]()
    for prefix in ("", "/agents/{agent}"):
        rest = create_rest_routes(methods, contexts, path_prefix=prefix)
        # The SDK also mounts REST under any tenant's name, and there are no tenants here.
        served = [*create_jsonrpc_routes(methods, prefix or "/", contexts), *rest]
        routes += [guarded(each) for each in served if isinstance(each, Route)]
        routes.append(Route(prefix + AGENT_CARD_WELL_KNOWN_PATH, card))
    cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Starlette(routes=routes, middleware=[cors], max_body_size=BODY)


@contextlib.asynccontextmanager
async def listening(app: ASGIApp, host: str = "127.0.0.1", port: int = 0) -> AsyncGenerator[str]:
    """Serves until the block ends, and gives its URL."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RetinueError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None
    # Accepted sockets inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=DRAIN)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """Signals belong to the caller, which may have workers to drain too."""
        yield


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        return request.state.call


def _card(name: str, agent: Agent, url: str) -> AgentCard:
    """Anyone may read it, so it says nothing of the agent's tools, links or instructions."""
    description, modes = agent.description or f"The agent {name}.", ["text/plain", "application/json"]
    return AgentCard(
        name=name,
        description=description,
        version=version("retinue"),
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding=each, protocol_version=PROTOCOL_VERSION_1_0) for each in BINDINGS
        ],
        capabilities=AgentCapabilities(streaming=True),
        security_schemes={"bearer": SecurityScheme(http_auth_security_scheme=HTTPAuthSecurityScheme(scheme="Bearer"))},
        security_requirements=[SecurityRequirement(schemes={"bearer": StringList()})],
        default_input_modes=modes,
        default_output_modes=modes,
        skills=[AgentSkill(id=name, name=name, description=description, tags=[name], examples=agent.examples)],
    )
