"""The session workflow that a peer's user writes: it stays open, and takes each message as an update."""

import asyncio

from temporalio import workflow

WORKFLOW = "session"
UPDATE = "message"


class Chat:
    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()

    async def stay_open(self) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.update(name=UPDATE)
    async def message(self, text: str) -> str:
        async with self._one_at_a_time:
            return await self.turn(text)

    async def turn(self, text: str) -> str:
        raise NotImplementedError
