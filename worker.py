"""`RetinuePlugin`, and running a worker. Wiring only."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from .activities.archive_schedule import keep_scheduled
from .activities.defining import KeepClaims
from .activities.encryption import encrypting, require_encryption
from .activities.observations import projects
from .activities.project import Project
from .activities.registry import activities
from .activities.resources import Resources
from .core.definitions import Definitions
from .core.wire import Wire, digest
from .workflows.agent import AgentWorkflow
from .workflows.archive import ArchiveWorkflow
from .workflows.request import RequestWorkflow

GRACE = timedelta(seconds=30)
"""How long running activities get to finish when a worker shuts down."""

# Each replaces Temporal's default, and never a value that the user chose.
_SETTINGS = {
    # A dead worker's sessions move on after this long.
    "sticky_queue_schedule_to_start_timeout": (timedelta(seconds=10), timedelta(seconds=2)),
    # Heartbeats carry streamed text and cancellations.
    "max_heartbeat_throttle_interval": (timedelta(seconds=60), timedelta(seconds=0.1)),
    "graceful_shutdown_timeout": (timedelta(), GRACE),
}


class RetinuePlugin(SimplePlugin):
    """Adds Retinue's workflows and activities to a worker. Give it to the client or to the worker.

    With `RETINUE_ENCRYPTION_KEYS` set, give it to the client: only a client's converter can encrypt.

    Args:
        agents: The path of an agents file, or definitions built in Python. A `Replayer` needs neither.
        archive: Whether this worker sets up the archive's schedule.
    """

    def __init__(self, agents: str | Path | Definitions | Project = "agents.yaml", *, archive: bool = True) -> None:
        workflows = [AgentWorkflow, ArchiveWorkflow, RequestWorkflow]
        super().__init__("retinue", data_converter=encrypting, workflows=workflows, workflow_runner=_pass_through)  # pyright: ignore[reportUnknownMemberType]
        self._agents, self._archive = agents, archive
        self._resources: dict[str, list[Resources]] = {}

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        settings = cast(dict[str, Any], config)
        require_encryption(settings["client"])
        if AgentWorkflow in settings["workflows"]:
            return config
        # Left to workflow code, this races the model's imports for the CPU, and trips the deadlock detector.
        Wire.build_all()
        if not isinstance(self._agents, Project):
            self._agents = Project(self._agents)
        projects[settings["task_queue"]] = self._agents
        resources = Resources(self._agents, settings["task_queue"])
        self._resources.setdefault(settings["task_queue"], []).append(resources)
        settings["activities"] = [*settings["activities"], *activities(resources)]
        settings["interceptors"] = [*settings["interceptors"], KeepClaims()]
        settings |= {name: ours for name, (default, ours) in _SETTINGS.items() if settings[name] == default}
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        if not self._resources.get(worker.task_queue):
            return await next(worker)
        resources = self._resources[worker.task_queue].pop(0)
        beside = [asyncio.create_task(resources.warm())]
        if self._archive:
            beside.append(asyncio.create_task(keep_scheduled(worker.client, resources, worker.task_queue)))
        try:
            await next(worker)
        finally:
            for task in beside:
                task.cancel()
            await resources.close()


@contextlib.asynccontextmanager
async def serving(
    client: Client, project: Project, task_queues: Sequence[str] = (), *, archive: bool = True, **options: Any
) -> AsyncGenerator[None]:
    """Runs a worker for each of the project's task queues, or for those named. They drain at the end."""
    plugin = RetinuePlugin(project, archive=archive)
    # History repeats this in every task. Temporal's default is a digest of all loaded code, which is slow to make.
    if "deployment_config" not in options:
        options.setdefault("build_id", digest(version("retinue"), *project.tool_sources())[:6])
    # A task that finds no poller waiting is written to the database first.
    options.setdefault("max_concurrent_workflow_task_polls", 20)
    # Each poll of the shared queue that a stalled worker leaves open can swallow a task, so it keeps only one.
    options.setdefault("nonsticky_to_sticky_poll_ratio", 0.05)
    async with contextlib.AsyncExitStack() as workers:
        running = [
            await workers.enter_async_context(Worker(client, task_queue=queue, plugins=[plugin], **options))
            for queue in task_queues or project.current().task_queues
        ]
        yield
        # Together, so that one grace period covers them all.
        await asyncio.gather(*(each.shutdown() for each in running))


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """So that users' sandboxed workflows can import Retinue at no cost."""
    runner = runner or SandboxedWorkflowRunner()
    if isinstance(runner, SandboxedWorkflowRunner):
        return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("retinue"))
    return runner
