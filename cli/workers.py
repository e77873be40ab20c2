"""Commands that run a worker until it is told to stop."""

from typing import Annotated

import typer

from .codec import codec_for_ui
from .common import Options, say

TaskQueues = Annotated[
    list[str] | None,
    typer.Option("--task-queue", help="Serve only this one of the file's queues. Repeatable.", show_default="all"),
]


async def dev(options: Options) -> None:
    """Run the embedded server, its Web UI and a worker, and report each save of the agents file."""
    await worker(options)


async def worker(options: Options, task_queues: TaskQueues = None) -> None:
    """Run a worker. Ctrl-C or SIGTERM lets running activities finish first."""
    import asyncio
    import contextlib
    import logging
    import signal

    from ..client import embedded
    from ..core.errors import RetinueError
    from ..worker import serving
    from .workspace import workspace

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%T")
    logging.getLogger("retinue").setLevel(logging.INFO)
    stop = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    async with workspace(options) as space, contextlib.AsyncExitStack() as running:
        project = space.project()
        known = project.current().task_queues
        queues = task_queues or known
        if unknown := set(queues) - set(known):
            raise RetinueError(f"No agent runs on {min(unknown)!r}. The file's task queues: {', '.join(known)}.")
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
        say("Stopping once running activities have finished.", err=True)
