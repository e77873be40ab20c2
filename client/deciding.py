"""Sends a decision or an answer, and reports what the request made of it."""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal

from temporalio.client import Client

from ..activities.payloads import pack
from ..core import keys, protocol
from ..core.decisions import decide
from ..core.inbox import OpenRequest
from ..core.requests import Judgement
from ..core.wire import Wire
from .errors import NotFound
from .inbox import follow, read_request
from .lookup import found, is_served

JUDGED_WITHIN = 15


class Receipt(Wire):
    request: str
    status: Literal["counted", "refused", "delivered"]
    """`delivered` means that no worker has judged it yet. It is kept until one does."""
    note: str


async def send_decision(
    client: Client, request: OpenRequest, key: keys.PrivateKey, verdict: Literal["approve", "reject"], reason: str
) -> Receipt:
    """Signs the request exactly as it was fetched."""
    decision = decide(key, client.namespace, request.opened, verdict, datetime.now(UTC), reason)
    handle = client.get_workflow_handle(request.id, run_id=request.opened.run_id)
    with contextlib.suppress(NotFound):
        await found(handle.signal(protocol.DECISION, pack(decision)), "It has closed.")
    return await receipt(client, request, lambda judgement: judgement.decision == decision)


async def receipt(client: Client, request: OpenRequest, mine: Callable[[Judgement], bool]) -> Receipt:
    """Waits for the judgement that `mine` picks out."""

    async def judged() -> Receipt:
        ending = None
        async for log in follow(client, request.id, request.opened.run_id, wait=True):
            if judgement := next(filter(mine, log.judgements), None):
                note = f"The request is {judgement.ends}." if judgement.ends else judgement.note
                return Receipt(request=request.id, status="counted" if judgement.counted else "refused", note=note)
            if ending := log.ending:
                break
        return Receipt(request=request.id, status="refused", note=f"The request was already {ending}.")

    task = asyncio.create_task(judged())
    try:
        await asyncio.wait([task], timeout=1)
        if not task.done():
            queue = (await read_request(client, request.id, request.opened.run_id)).task_queue
            await asyncio.wait([task], timeout=JUDGED_WITHIN if await is_served(client, queue) else 0.1)
        if task.done():
            return task.result()
    finally:
        task.cancel()
    note = "No worker has judged it yet. It is kept, and is judged when a worker is up."
    return Receipt(request=request.id, status="delivered", note=note)
