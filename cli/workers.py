"""Commands that run a worker until it is told to stop."""

from typing import Annotated

import typer

from .codec import codec_for_ui
from .common import Options
from .indexing import refresh
from .leaving import on_stop_signal
from .monitoring import LogFormat, LogLevel, MetricsAddress, log, monitor

TaskQueues = Annotated[
    list[str] | None,
    typer.Option("--task-queue", help="Serve only this one of the file's queues. Repeatable.", show_default="all"),
]


async def dev(
    options: Options,
    metrics: MetricsAddress = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Run the embedded server, its Web UI and a worker. It reports each save of the agents file."""
    await worker(options, None, metrics, log_format, log_level)


async def worker(
    options: Options,
    task_queues: TaskQueues = None,
    metrics: MetricsAddress = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Run a worker. Ctrl-C or SIGTERM lets running activities finish first, and a second one does not."""
    import asyncio
    import contextlib
    import gc

    from ..client import embedded
    from ..core.errors import RetinueError
    from ..worker import GRACE, serving
    from .workspace import workspace

    # A turn makes many short-lived objects. Evicted sessions need full collections, so those stay as frequent.
    gc.set_threshold(20_000, 3, 3)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    # After the grace period, what was cancelled still has to be reported.
    on_stop_signal(lambda: loop.call_soon_threadsafe(stop.set), GRACE.total_seconds() + 15)
    async with contextlib.AsyncExitStack() as running:
        connect_options = monitor(running, metrics, log_format, log_level)
        space = await running.enter_async_context(workspace(options, **connect_options))
        project = space.project()
        known = project.current().task_queues
        queues = task_queues or known
        if unknown := set(queues) - set(known):
            raise RetinueError(f"No agent runs on {min(unknown)!r}. The file's task queues: {', '.join(known)}.")
        if options.interactive:
            refresh(project)
        await running.enter_async_context(serving(space.client.temporal, project, queues))
        lines = [f"Serving {', '.join(project.current().agents)} on the task queue {', '.join(queues)}."]
        if space.server:
            running.enter_context(embedded.standing_worker(queues))
            lines += [f"Temporal: {space.server.address}", f"Web UI:   {space.server.ui}"]
            lines += await codec_for_ui(space.server, running)
        where = {"address": space.server.address, "ui": space.server.ui} if space.server else {}
        options.show({"task_queues": queues, **where}, "\n".join(lines))
        while not stop.is_set():
            if project.stale:
                await asyncio.to_thread(project.current)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 0.25)
        log.info("Stopping once running activities have finished.")
