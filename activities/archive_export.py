"""Copies a project's closed runs from Temporal to the end of the archive's chain."""

import asyncio
import gzip
import logging
from collections.abc import AsyncIterator, Collection
from datetime import UTC, datetime, timedelta

from temporalio.api.history.v1 import History
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from ..core import keys, protocol
from ..core.catalog import Catalog
from ..core.errors import RetinueError
from ..core.seals import Damaged, Exported, Head, Run, Seal, Sealed, sha256
from ..core.wire import digest
from .archive import Records

LAG = timedelta(days=1)
"""Each export looks this far behind the last one, for runs that visibility had not listed by then."""
RUNS_PER_RECORD = 100
BYTES_PER_RECORD = 16 * 1024 * 1024
AT_ONCE = 5

log = logging.getLogger("retinue")

Copy = tuple[Run, bytes]


class Chain:
    """One exporter's view of the chain. It reads back only as far as the runs that it is asked about."""

    def __init__(self, records: Records, key: keys.PrivateKey, namespace: str) -> None:
        self._records, self._key, self._namespace = records, key, namespace
        self.end: Sealed | None = None
        self._earliest: Sealed | None = None
        self._run_ids: set[str] = set()

    async def open(self) -> None:
        if last := await self._records.last():
            self._extend(await self._records.existing(last))
        await self._catch_up()

    async def _catch_up(self) -> None:
        """Reads every record that has been added since, so that none of their runs is stored again."""
        while sealed := await self._records.seal(self.end.seal.number + 1 if self.end else 1):
            if sealed.seal.previous != (self.end.digest if self.end else ""):
                raise Damaged(sealed.seal.number, "does not follow the one before")
            self._extend(sealed)

    async def holds(self, run_id: str, closed: datetime) -> bool:
        while run_id not in self._run_ids:
            if not self._earliest or self._earliest.seal.number == 1 or self._earliest.seal.latest < closed:
                return False
            self._earliest = await self._records.existing(self._earliest.seal.number - 1)
            self._run_ids |= {run.run_id for run in self._earliest.seal.runs}
        return True

    async def append(self, copies: list[Copy], completes: str | None = None) -> int:
        """Adds those that no other exporter has added meanwhile, and returns how many.

        Args:
            completes: The project whose export ends with this record.
        """
        while (copies := self._new(copies)) or self._behind(completes):
            before = self.end.seal if self.end else None
            latest = max([run.closed for run, _ in copies] + ([before.latest] if before else []))
            seal = Seal(
                format=1,
                number=before.number + 1 if before else 1,
                previous=self.end.digest if self.end else "",
                time=datetime.now(UTC),
                namespace=self._namespace,
                latest=latest,
                exported=(before.exported if before else {}) | ({completes: latest} if completes else {}),
                runs=[run for run, _ in copies],
            )
            added = await self._records.add(seal, [body for _, body in copies], self._key)
            await self._catch_up()
            if added:
                return len(copies)
        return 0

    def since(self, project: str) -> datetime | None:
        exported = self.end.seal.exported.get(project) if self.end else None
        return exported and exported - LAG

    def _new(self, copies: list[Copy]) -> list[Copy]:
        return [each for each in copies if each[0].run_id not in self._run_ids]

    def _behind(self, project: str | None) -> bool:
        """Whether a record with no runs is worth writing, to spare later exports from reading far back."""
        if not (project and self.end):
            return False
        since = self.since(project)
        return since is None or since + 2 * LAG < self.end.seal.latest

    def _extend(self, sealed: Sealed) -> None:
        self.end, self._earliest = sealed, self._earliest or sealed
        self._run_ids |= {run.run_id for run in sealed.seal.runs}


async def export(
    client: Client, catalog: Catalog, records: Records, known: Head | None = None, everything: bool = False
) -> Exported:
    """Safe to cut short, and to run twice at once.

    Args:
        known: Where the project's chain was last seen to end. An archive that lacks it is refused.
        everything: Look at every run that Temporal has, not only the recent.
    """
    with records.explained():
        chain = Chain(records, records.private(), client.namespace)
        if known:
            await _same_chain(records, known)
        await chain.open()
        project = digest(await _server(client, catalog), *sorted(_queues(catalog)))
        added, listed = 0, False
        waiting: dict[str, WorkflowExecution] = {}
        copies: list[Copy] = []
        async for run in _closed(client, catalog, None if everything else chain.since(project)):
            listed = True
            if run.close_time and not await chain.holds(run.run_id, run.close_time):
                waiting[run.run_id] = run
            if len(waiting) == AT_ONCE:
                copies += await _copy(client, waiting.values())
                waiting.clear()
            if len(copies) >= RUNS_PER_RECORD or sum(run.size for run, _ in copies) >= BYTES_PER_RECORD:
                added += await chain.append(copies)
                copies = []
        added += await chain.append(copies + await _copy(client, waiting.values()), project if listed else None)
    end = chain.end
    return Exported(runs=added, head=end and Head(number=end.seal.number, digest=end.digest, key=records.public))


async def _same_chain(records: Records, known: Head) -> None:
    if known.key != records.public:
        why = f"were sealed with another key ({known.key})"
    elif (sealed := await records.seal(known.number)) is None or sealed.digest != known.digest:
        why = f"ended in record {known.number}, which is not in {records.location}"
    else:
        return
    raise RetinueError(
        f"Nothing was archived, because this project's earlier exports {why}. Give every worker the same "
        "archive.location and archive.key. To go on with this archive instead, run `retinue archive export --adopt`."
    )


async def _server(client: Client, catalog: Catalog) -> str:
    """Tells apart namespaces of the same name."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    described = await client.workflow_service.describe_namespace(request, retry=True)
    retention = described.config.workflow_execution_retention_ttl.seconds
    if 0 < retention < 2 * catalog.definitions.archive.every:
        log.warning("Temporal deletes runs %d s after they close. Lower archive.every, or some may be lost.", retention)
    return described.namespace_info.id


def _queues(catalog: Catalog) -> set[str]:
    tools = [use for agent in catalog.agents.values() for use in agent.tools]
    return {*catalog.task_queues, *(use.task_queue for use in tools if use.workflow and use.task_queue)}


async def _closed(client: Client, catalog: Catalog, since: datetime | None) -> AsyncIterator[WorkflowExecution]:
    """Of a queue that only serves tools, just the runs that an agent called."""
    queues = ", ".join("'" + each.replace("\\", "\\\\").replace("'", "\\'") + "'" for each in sorted(_queues(catalog)))
    query = f"TaskQueue IN ({queues}) AND ExecutionStatus != 'Running' AND WorkflowType != '{protocol.ARCHIVE}'"
    async for run in client.list_workflows(query + (f" AND CloseTime >= '{since.isoformat()}'" if since else "")):
        if run.task_queue in catalog.task_queues or protocol.CALLER_MEMO in run.raw_info.memo.fields:
            yield run


async def _copy(client: Client, runs: Collection[WorkflowExecution]) -> list[Copy]:
    async def one(run: WorkflowExecution) -> Copy | None:
        try:
            history = await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            log.warning("Temporal deleted %s (run %s) before it was archived.", run.id, run.run_id)
            return None
        body = await asyncio.to_thread(gzip.compress, History(events=history.events).SerializeToString(), 6)
        assert run.close_time
        return Run(
            workflow_id=run.id,
            run_id=run.run_id,
            started=run.start_time,
            closed=run.close_time,
            size=len(body),
            sha256=sha256(body),
        ), body

    return list(filter(None, await asyncio.gather(*map(one, runs))))
