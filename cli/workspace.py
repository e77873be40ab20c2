"""Gets a command its server, its task queues and, on the embedded server, its workers."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from temporalio.envconfig import ClientConfigProfile

from ..client import Client, NotFound, Turn, embedded
from ..client.connection import Target, connect
from ..client.inbox import OPEN_REQUESTS
from ..client.lookup import describe_session, memo_of
from ..core.definitions import Definitions
from ..core.errors import RetinueError
from ..core.protocol import DEFAULT_QUEUE
from .common import Options
from .indexing import refresh

if TYPE_CHECKING:
    from ..activities.project import Project


@dataclass
class Workspace:
    options: Options
    client: Client
    server: embedded.Server | None
    """Set on the embedded server."""
    exits: contextlib.AsyncExitStack
    _served: set[str] = field(default_factory=set[str])
    _standing: set[str] = field(default_factory=set[str])
    """Task queues that were found to have a worker already."""

    @property
    def has_file(self) -> bool:
        return self.options.file is not None or self.options.agents_file.exists()

    @cached_property
    def definitions(self) -> Definitions:
        """The file as written. Its tools are not imported: a client's machine need not have them."""
        from ..activities.project import read_definitions

        return read_definitions(self.options.agents_file)[0]

    @property
    def task_queues(self) -> list[str]:
        """The project's. Empty outside a project, where listings show everything."""
        return list({self.queue_of(agent) for agent in self.definitions.agents}) if self.has_file else []

    def queue_of(self, agent: str) -> str:
        default = self.definitions.task_queue or self._default_queue(self.options.agents_file)
        return self.definitions.agents[agent].task_queue or default

    def project(self, file: Path | None = None) -> "Project":
        """Loads the project in full, and on the embedded server notes it as the one for its task queues."""
        from ..activities.project import Project

        file = file or self.options.agents_file
        project = Project(file, self._default_queue(file))
        if self.server:
            embedded.register(file, project.current().task_queues)
        return project

    async def address(self, agent: str | None, session: str | None, serve: bool) -> str | None:
        """Points the client at the agent that a message is for, and returns its name if that is fixed."""
        if not self.has_file and (session or not self.server):
            with contextlib.suppress(NotFound):
                if session:
                    self.client.task_queue = (await describe_session(self.client.temporal, session)).task_queue
                    if serve:
                        await self.serve(self.client.task_queue)
                    return agent
            if not self.server:
                return agent
        project = self.project() if self.server else None
        definitions = self.definitions = project.current().definitions if project else self.definitions
        if agent is not None and agent not in definitions.entries:
            raise RetinueError(f"Users may not address {agent!r}. Choose from: {', '.join(definitions.entries)}.")
        if agent is None and session and len(definitions.entries) > 1:
            with contextlib.suppress(NotFound):
                memo = await memo_of(self.client.temporal, await describe_session(self.client.temporal, session))
                agent = memo.agent if memo and memo.agent in definitions.entries else None
        agent = agent or definitions.entries[0]
        self.client.task_queue = self.queue_of(agent)
        if serve:
            await self.serve(self.client.task_queue, project)
        return agent

    async def serve_session(self, session: str, **options: Any) -> None:
        if self.server:
            await self.serve((await describe_session(self.client.temporal, session)).task_queue, **options)

    async def serve(self, task_queue: str, project: "Project | None" = None, **options: Any) -> None:
        """On the embedded server, runs the queue's project and those of its services until the command ends."""
        if not self.server or task_queue in self._served | self._standing:
            return
        file = embedded.project_of(task_queue)
        if embedded.has_standing_worker(task_queue):
            self._standing.add(task_queue)
            return await self._serve_services(_as_written(file), options)
        if project is None and file is None:
            return
        from ..worker import serving

        project = project or self.project(file)
        if self.options.interactive:
            refresh(project)
        catalog = project.current()
        queues = list({task_queue, *catalog.task_queues} - self._served)
        self._served |= set(queues)
        await self.exits.enter_async_context(serving(self.client.temporal, project, queues, **options))
        await self._serve_services(catalog.definitions, options)

    async def _serve_services(self, definitions: Definitions | None, options: dict[str, Any]) -> None:
        for service in definitions.services.values() if definitions else ():
            if service.task_queue:
                await self.serve(service.task_queue, **options)

    @property
    def serves(self) -> bool:
        """Whether work stops when this command ends."""
        return bool(self._served)

    async def until_listed(self, turn: Turn) -> None:
        """Visibility lags, and the embedded server may stop before it has caught up with a new request."""
        missing = {each.id for each in turn.requests} if self.server else set[str]()
        for _ in range(100):
            if not missing:
                return
            missing -= {each.id async for each in self.client.temporal.list_workflows(OPEN_REQUESTS, limit=200)}
            await asyncio.sleep(0.02 if missing else 0)

    def link(self, workflow_id: str) -> str | None:
        """To the Web UI, where its address is known."""
        base = self.server.ui if self.server else os.environ.get("RETINUE_UI_URL")
        namespace = quote(self.client.temporal.namespace, safe="")
        return base and f"{base.rstrip('/')}/namespaces/{namespace}/workflows/{quote(workflow_id, safe='')}"

    def _default_queue(self, file: Path) -> str:
        return embedded.queue_for(file) if self.server else DEFAULT_QUEUE


def _as_written(file: Path | None) -> Definitions | None:
    """None for a file that is gone or invalid, which its own worker reports."""
    from ..activities.project import read_definitions

    with contextlib.suppress(RetinueError):
        return read_definitions(file)[0] if file else None


@contextlib.asynccontextmanager
async def workspace(options: Options, **connect_options: Any) -> AsyncGenerator[Workspace]:
    """`connect_options` go to Temporal's `Client.connect`."""
    profile = Target(options.address, options.namespace, options.profile).load()
    async with contextlib.AsyncExitStack() as exits:
        server = None
        if not profile.address and profile.namespace in (None, "default"):
            server = await exits.enter_async_context(embedded.embedded_server())
            profile = ClientConfigProfile(address=server.address)
        yield Workspace(options, Client(await connect(profile, **connect_options)), server, exits)
