"""The audit: every run of a tree, read from history and put in one order."""

import asyncio
from collections.abc import Hashable, Iterable
from datetime import UTC, datetime

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from ..core import events, limits, protocol
from ..core.errors import RetinueError
from ..core.events import Event
from .audit_agents import AgentRun
from .audit_privacy import Secrets
from .audit_requests import RequestRun
from .audit_runs import Fork, Join, Lead, Run
from .audit_sources import Source
from .errors import NotFound

GONE = "The history of this run is gone. Temporal deletes it when the namespace's retention ends."


def reader(client: Client, secrets: Secrets, workflow_id: str, run_id: str, first: HistoryEvent) -> Run:
    """The reader for a run whose history starts with `first`."""
    name = first.workflow_execution_started_event_attributes.workflow_type.name
    kind = {protocol.AGENT: AgentRun, protocol.REQUEST: RequestRun}.get(name, Run)
    return kind(client, secrets, workflow_id, run_id, first)


def missing(lead: Lead) -> events.Missing:
    return events.Missing(**vars(lead), event_id=0, why=GONE)


async def audit(client: Client, source: Source, workflow_id: str, only: bool = False) -> list[Event]:
    """The whole tree that holds the workflow. With `only`, one agent's own events and its requests'.

    `client` gives the namespace and the data converter. Raises NotFound.
    """
    tree = _Tree(client, source)
    # If a child's own history is gone, its ID still names its parent.
    start = workflow_id if len(workflow_id) <= limits.WORKFLOW_ID and workflow_id.isprintable() else ""
    while start and not tree.runs:
        await tree.read(start)
        start = start.rpartition("/")[0]
    ours = any(isinstance(run, AgentRun | RequestRun) for run in tree.runs.values())
    listed = _final(tree.ordered()) if ours else []
    if all(event.workflow_id != workflow_id for event in listed):
        raise NotFound(f"There is no session, agent or request {workflow_id!r}. `retinue sessions` lists sessions.")
    if not any(isinstance(event, events.Session | events.Handover | events.Request) for event in listed):
        raise RetinueError(next(event.why for event in listed if isinstance(event, events.Missing)))
    if only:
        requests = {run.workflow_id: run.parent_id for run in tree.runs.values() if isinstance(run, RequestRun)}
        own = requests.get(workflow_id) or workflow_id
        listed = [event for event in listed if requests.get(event.workflow_id, event.workflow_id) == own]
    # A session that was started with no agent's name learns it from its first plan.
    names = {event.workflow_id: event.agent for event in listed if event.agent}
    named = (each if each.agent else each.replace(agent=names.get(each.workflow_id, "")) for each in listed)
    return [tree.secrets.hide(event) for event in named]


class _Tree:
    """Every run that can be reached from one workflow: its other runs, its parent's and its children's."""

    def __init__(self, client: Client, source: Source) -> None:
        self._client, self._source = client, source
        self.secrets = Secrets()
        self.runs: dict[tuple[str, str], Run] = {}
        self._asked: set[str | tuple[str, str]] = set()

    async def read(self, workflow_id: str) -> None:
        if workflow_id not in self._asked:
            self._asked.add(workflow_id)
            await asyncio.gather(*(self._read_run(workflow_id, each) for each in await self._source.runs(workflow_id)))

    async def _read_run(self, workflow_id: str, run_id: str) -> None:
        if (workflow_id, run_id) in self._asked:
            return
        self._asked.add((workflow_id, run_id))
        history = await self._source.history(workflow_id, run_id)
        if not history:
            return
        run = self.runs[workflow_id, run_id] = reader(self._client, self.secrets, workflow_id, run_id, history[0])
        for event in history:
            await run.add(event)
        await run.finish()
        del history
        await asyncio.gather(
            *(self._read_run(lead.workflow_id, lead.run_id) for lead in run.leads),
            *map(self.read, {lead.workflow_id for lead in run.leads}),
        )

    def ordered(self) -> list[Event]:
        """By time. Where servers' clocks differ, a child still comes after its call and before its result."""
        timed: list[tuple[datetime, Event]] = []
        left, reached = dict(self.runs), dict[str, datetime]()

        def walk(run: Run, clock: datetime) -> None:
            del left[run.workflow_id, run.run_id]
            for item in run.items:
                if isinstance(item, Fork):
                    if child := left.get((item.child.workflow_id, item.child.run_id)):
                        walk(child, clock)
                elif isinstance(item, Join):
                    clock = max(clock, reached.get(item.workflow_id, clock))
                else:
                    clock = max(clock, item.time)
                    timed.append((clock, item))
            reached[run.workflow_id] = clock

        runs = sorted(self.runs.values(), key=lambda run: (run.began, run.workflow_id, run.run_id))
        leads = {(lead.workflow_id, lead.run_id): lead for run in reversed(runs) for lead in run.leads}
        timed += [(lead.time, missing(lead)) for key, lead in leads.items() if key not in self.runs]
        forked = {(i.child.workflow_id, i.child.run_id) for run in runs for i in run.items if isinstance(i, Fork)}
        for run in runs:
            if (run.workflow_id, run.run_id) not in forked:
                walk(run, reached.get(run.workflow_id, datetime.min.replace(tzinfo=UTC)))
        return [event for _, event in sorted(timed, key=lambda each: each[0])]


def identity(event: Event) -> Hashable | None:
    """Equal for events that tell of one thing, such as a message that was sent again."""
    if isinstance(event, events.Message):
        return event.workflow_id, event.message, event.user, event.text
    return None


def _final(ordered: Iterable[Event]) -> list[Event]:
    """Each thing once. A call's last result is its final one, and likewise a turn's reply."""
    kept: dict[Hashable, Event] = {}
    firsts: dict[tuple[str, int, datetime], str] = {}
    for index, event in enumerate(ordered):
        # A reset copies the start of a history, times and all, into the new run.
        first = firsts.setdefault((event.workflow_id, event.event_id, event.time), event.run_id)
        if first != event.run_id and event.event_id:
            continue
        if isinstance(event, events.Result) and event.used:
            kept.pop(key := (event.run_id, event.call), None)
        elif isinstance(event, events.Reply):
            kept.pop(key := (event.run_id, event.turn), None)
        else:
            key = identity(event) or index
        kept.setdefault(key, event)
    return list(kept.values())
