"""What one worker's activities share."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..core.catalog import Catalog, Choice, McpSource
from ..core.errors import RetinueError, ToolError
from ..core.spec import Offer, Spec
from .home import home
from .local_planner import LocalPlanner
from .mcp_servers import McpServers
from .memory import Memory
from .models import ModelPlanner
from .project import Project
from .results import Results

if TYPE_CHECKING:
    from .knowledge import Index

T = TypeVar("T")
THREADS = 200

log = logging.getLogger("retinue")


class Resources:
    def __init__(self, project: Project, task_queue: str) -> None:
        self.project = project
        self.memory = Memory()
        self.models = ModelPlanner()
        self.local_planner = LocalPlanner()
        self.mcp = McpServers(project.folder)
        self.results = Results(project.current().definitions.results, project.folder)
        self.quick: dict[tuple[str, str], int] = {}
        """For each agent and open read, how many calls in a row have returned at once."""
        self._task_queue = task_queue
        self._threads = ThreadPoolExecutor(THREADS, "retinue-tool")
        self._indexes: dict[str, Index] = {}
        self._loaded: tuple[Catalog, Catalog] | None = None
        self._specs: dict[tuple[Catalog, str], Spec] = {}

    async def catalog(self) -> Catalog:
        """The definitions as they are now."""
        loaded = await asyncio.to_thread(self.project.current) if self.project.stale else self.project.last
        if self._loaded is None or self._loaded[0] is not loaded:
            # Agents that name no queue are on this worker's, whatever the file would have chosen.
            named = self._task_queue in loaded.task_queues
            self._loaded = loaded, loaded if named else replace(loaded, task_queue=self._task_queue)
            self._specs.clear()
            self.quick.clear()
        return self._loaded[1]

    async def spec(self, catalog: Catalog, agent: str) -> Spec:
        """With the MCP tools that can be reached now."""
        if (catalog, agent) not in self._specs:
            self._specs[catalog, agent] = catalog.spec(agent)
        spec = self._specs[catalog, agent]
        if not catalog.agents[agent].mcp:
            return spec
        offers: list[Offer] = []
        for offer in spec.offers:
            try:
                offers.append(await self.offer(catalog, catalog.choices[agent][offer.name]))
            except ToolError as error:
                log.warning("%s is not offered in this turn: %s", offer.name, error)
        return catalog.spec(agent).replace(offers=offers)

    async def offer(self, catalog: Catalog, choice: Choice) -> Offer:
        """Only its server knows an MCP tool's parameters. Raises ToolError."""
        offer, source = choice.offer, choice.source
        if not isinstance(source, McpSource):
            return offer
        tools = await self.mcp.describe(source.server, catalog.definitions.mcp_servers[source.server])
        if source.tool not in tools:
            raise ToolError(f"The MCP server {source.server} has no tool {source.tool!r}.")
        described = tools[source.tool]
        return offer.replace(description=offer.description or described.description, parameters=described.parameters)

    def index(self, folder: str) -> "Index":
        from .knowledge import Index

        if folder not in self._indexes:
            self._indexes[folder] = Index(self.project.folder / folder, home("knowledge"))
        return self._indexes[folder]

    async def in_thread(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """asyncio's own pool is too small for tools that block."""
        context = contextvars.copy_context()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, lambda: context.run(function, *args, **kwargs))

    async def warm(self) -> None:
        """Loads what the first turn will need."""
        catalog = await self.catalog()
        specs = [catalog.spec(agent) for agent in catalog.agents if catalog.queue_of(agent) == self._task_queue]
        for folder in catalog.knowledge_folders:
            # A daemon, since a first index can take minutes and loses nothing if it is cut short.
            threading.Thread(target=self._refresh, args=[folder], daemon=True).start()
        await self.models.warm([spec.model for spec in specs if spec.model])
        await self.local_planner.warm(catalog, [spec for spec in specs if spec.model is None])

    def _refresh(self, folder: str) -> None:
        try:
            for source, cause in self.index(folder).refresh().skipped.items():
                log.info("Skipped %r in %s: %s", source, folder, cause)
        except RetinueError as error:
            log.error("Cannot index %s: %s", folder, error)

    async def close(self) -> None:
        await self.mcp.close()
        await self.models.close()
        self._threads.shutdown(wait=False)
