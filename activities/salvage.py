"""Finds the writes that were in flight when an agent's workflow was terminated."""

from datetime import timedelta

from temporalio.client import Client
from temporalio.common import RawValue

from ..core import protocol
from ..core.protocol import Block, Remains
from .payloads import unpack


async def salvage(client: Client, workflow_id: str, run_id: str | None = None) -> list[Block]:
    """A worker answers by replaying the closed run, and those of its children."""
    handle = client.get_workflow_handle(workflow_id, run_id=run_id)
    raw = await handle.query(protocol.REMAINS, result_type=RawValue, rpc_timeout=timedelta(seconds=20))
    remains = unpack(Remains, raw)
    return remains.blocks + [block for child in remains.children for block in await salvage(client, child)]
