"""Lets the audit read from the archive what Temporal no longer has."""

import asyncio
import logging
from collections.abc import Sequence

from temporalio.api.history.v1 import HistoryEvent

from ..activities.archive import Place, Records
from ..core.errors import RetinueError
from ..core.seals import Damaged
from .audit_sources import AT_ONCE, Source

log = logging.getLogger("retinue")


class WithArchive:
    """Asks `live` first. A run from the archive is checked against its seal, and raises Damaged if it differs.

    It remembers what it has listed, so make one for each audit.
    """

    def __init__(self, live: Source, records: Records) -> None:
        self._live, self._records = live, records
        self._places: dict[str, dict[str, Place]] = {}
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._unusable = False

    async def runs(self, workflow_id: str) -> Sequence[str]:
        live = await self._live.runs(workflow_id)
        if live and self._unusable:
            return live
        try:
            return [*live, *await self._archived(workflow_id)]
        except RetinueError as error:
            # Someone with no access to the archive may still audit what Temporal has.
            if isinstance(error, Damaged) or not live:
                raise
            log.warning("%s The audit shows only what Temporal still has.", error)
            self._unusable = True
            return live

    async def history(self, workflow_id: str, run_id: str) -> Sequence[HistoryEvent] | None:
        if (events := await self._live.history(workflow_id, run_id)) or self._unusable:
            return events
        if place := (await self._archived(workflow_id)).get(run_id):
            async with self._slots:
                with self._records.explained():
                    return (await self._records.history(place)).events

    async def _archived(self, workflow_id: str) -> dict[str, Place]:
        if workflow_id not in self._places:
            async with self._slots:
                with self._records.explained():
                    self._places[workflow_id] = await self._records.runs(workflow_id)
        return self._places[workflow_id]
