"""Runs a peer's worker, or the floor's, in its own environment: `serve.py MODULE FOLDER ADDRESS [OPTION]`."""

import asyncio
import importlib
import sys
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from .workload import QUEUE, load


async def main(module: str, folder: str, address: str, *options: str) -> None:
    peer = importlib.import_module(f".{module}", __package__)
    plugins, settings = peer.set_up(load(Path(folder, "stage")), Path(folder), *options)
    client = await Client.connect(address, plugins=plugins)
    # As Temporal advises, and as Retinue does for itself. Else each workflow would build its agents anew.
    sandbox = SandboxedWorkflowRunner(restrictions=SandboxRestrictions.default.with_passthrough_modules("benchmarks"))
    await Worker(client, task_queue=QUEUE, workflow_runner=sandbox, **settings).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
