"""Runs a peer's worker, or the floor's, in its own environment: `serve.py MODULE FOLDER ADDRESS [OPTION]`."""

import asyncio
import gc
import importlib
import sys
from pathlib import Path

from temporalio.client import Client
from temporalio.service import GrpcCompression
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from .workload import QUEUE, load


async def main(module: str, folder: str, address: str, *options: str) -> None:
    peer = importlib.import_module(f".{module}", __package__)
    plugins, settings = peer.set_up(load(Path(folder, "stage")), Path(folder), *options)
    connection = {}
    if "tuned" in options:
        # The settings of `retinue worker` that any Temporal worker can have.
        gc.set_threshold(20_000, 3, 3)
        connection = {"grpc_compression": GrpcCompression.NONE}
        settings |= {"max_concurrent_workflow_task_polls": 20, "nonsticky_to_sticky_poll_ratio": 0.05}
        settings |= {"build_id": "abcdef"}
    client = await Client.connect(address, plugins=plugins, **connection)
    # As Temporal advises. Else each workflow would build its agents anew. Retinue's own are not sandboxed at all.
    sandbox = SandboxedWorkflowRunner(restrictions=SandboxRestrictions.default.with_passthrough_modules("benchmarks"))
    await Worker(client, task_queue=QUEUE, workflow_runner=sandbox, **settings).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
