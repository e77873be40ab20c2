"""Where the audit reads histories."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Protocol

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from .errors import NotFound
from .lookup import found

PAGE = 1000
AT_ONCE = 16


class Source(Protocol):
    async def runs(self, workflow_id: str) -> Sequence[str]:
        """The IDs of the workflow's runs, in any order. Empty if none is known."""
        ...

    async def history(self, workflow_id: str, run_id: str) -> Sequence[HistoryEvent] | None:
        """The run's events so far, with payloads as Temporal stored them. None if it has none."""
        ...


class TemporalSource:
    """A Temporal server. It remembers what it has listed, so make one for each audit."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._listings: dict[str, asyncio.Task[dict[str, list[str]]]] = {}
        self._slots = asyncio.Semaphore(AT_ONCE)

    async def runs(self, workflow_id: str) -> Sequence[str]:
        # A child's ID extends its parent's, so one listing serves a whole tree.
        top = workflow_id
        while top and top not in self._listings:
            top = top.rpartition("/")[0]
        if not top:
            top = workflow_id
            self._listings[top] = asyncio.create_task(self._list(top))
        return (await self._listings[top]).get(workflow_id, [])

    async def history(self, workflow_id: str, run_id: str) -> Sequence[HistoryEvent] | None:
        async def fetch() -> list[HistoryEvent]:
            handle = self._client.get_workflow_handle(workflow_id, run_id=run_id)
            return [event async for event in handle.fetch_history_events(page_size=PAGE)]

        with contextlib.suppress(NotFound):
            async with self._slots:
                return await found(fetch(), "")

    async def _list(self, top: str) -> dict[str, list[str]]:
        runs: dict[str, list[str]] = {}
        quoted = top.replace("\\", "\\\\").replace("'", "\\'")
        async with self._slots:
            # Visibility lags, so the latest run is asked for by name.
            with contextlib.suppress(NotFound):
                runs[top] = [(await found(self._client.get_workflow_handle(top).describe(), "")).run_id]
            query = f"WorkflowId = '{quoted}' OR WorkflowId STARTS_WITH '{quoted}/'"
            async for each in self._client.list_workflows(query, page_size=PAGE):
                runs.setdefault(each.id, []).append(each.run_id)
        return runs
