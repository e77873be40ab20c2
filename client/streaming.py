"""A turn as it happens: its steps from history, and its reply from heartbeats. Neither adds history."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine
from datetime import datetime
from typing import Any, Literal

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from ..core import events, protocol
from ..core.events import Event
from ..core.wire import Wire
from . import waiting
from .audit import missing, reader
from .audit_privacy import Secrets
from .audit_runs import Activity, Fork, Join, Lead, Run
from .audit_sources import PAGE
from .errors import NotFound
from .lookup import found
from .waiting import Turn

POLL = 0.05
"""Seconds between looks at a model call that is under way."""
CATCH_UP = 5
"""The most seconds for which a turn that has ended waits for its steps to be read."""


class Text(Wire):
    """More of the reply. The pieces since the last `Discard` add up to exactly the reply."""

    kind: Literal["text"] = "text"
    text: str


class Discard(Wire):
    """Forget the text so far. The model went on to make calls, failed, or said something else when retried."""

    kind: Literal["discard"] = "discard"


Item = Text | Discard | Event | Turn


async def stream(
    client: Client, session: str, message: str, send: Callable[[], Coroutine[Any, Any, Turn]], until_reply: bool
) -> AsyncGenerator[Item]:
    """`send` delivers the message whose ID is `message`, and returns when its turn ends or waits."""
    watch = _Watch(client, session, message)
    before = await watch.describe()
    try:
        watch.spawn(watch.follow_session(before))
        watch.spawn(watch.follow_text())
        watch.spawn(watch.follow_turn(send, until_reply))
        while (item := await watch.items.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        for task in watch.tasks:
            task.cancel()


class _Watch:
    def __init__(self, client: Client, session: str, message: str) -> None:
        self._client, self._session, self._message = client, session, message
        self.items = asyncio.Queue[Item | BaseException | None]()
        self.tasks: set[asyncio.Task[None]] = set()
        self._secrets = Secrets()
        self._root: Run | None = None
        self._positions: dict[tuple[str, str], int] = {}
        """The last event read of each run that is being followed."""
        self._moved = asyncio.Condition()
        self._since: datetime | None = None
        """Set while the session is at this message's turn."""
        self._steps = 0
        self._shown = ""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.items.put_nowait(error)

        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    async def describe(self) -> WorkflowExecutionDescription | None:
        with contextlib.suppress(NotFound):
            return await found(self._client.get_workflow_handle(self._session).describe(), "")

    async def follow_turn(self, send: Callable[[], Coroutine[Any, Any, Turn]], until_reply: bool) -> None:
        steps, turn, told = self._steps, await send(), None
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._catch_up(), CATCH_UP)
            if turn != told:
                self._show(turn.reply or "" if turn.status == "replied" else "", whole=True)
                self.items.put_nowait(told := turn)
            if turn.status != "waiting" or not until_reply:
                return self.items.put_nowait(None)
            await self._until(lambda seen=steps: self._steps != seen)
            steps, turn = self._steps, await waiting.wait(self._client, self._session, self._message)

    async def follow_text(self) -> None:
        while True:
            await self._until(lambda: self._planning() is not None)
            await asyncio.sleep(POLL)
            root, described = self._root, await self.describe()
            assert root
            for pending in described.raw_description.pending_activities if described else ():
                plan = self._planning()
                if plan and pending.activity_id == plan.scheduled.activity_id and pending.heartbeat_details.payloads:
                    converter = self._client.data_converter.with_context(root.context_of(plan))
                    [text] = await converter.decode(pending.heartbeat_details.payloads, [str])
                    if plan is self._planning():
                        self._show(text)

    async def follow_session(self, before: WorkflowExecutionDescription | None) -> None:
        """From the run that will take the message, through any that come after it."""
        done = before.run_id if before else None
        run_id = done if before and before.status == WorkflowExecutionStatus.RUNNING else None
        backlog = before.history_length if before and run_id else 0
        while True:
            while not run_id:
                latest = await self.describe()
                if not (run_id := latest and latest.run_id != done and latest.run_id):
                    await asyncio.sleep(POLL)
            done, run_id, backlog = run_id, await self._follow(self._session, run_id, backlog), 0
            # A reset copies old events into the next run.
            self._since = self._since and self._root and self._root.now

    async def _follow_child(self, lead: Lead) -> None:
        run_id = lead.run_id
        try:
            while run_id:
                run_id = await found(self._follow(lead.workflow_id, run_id), "")
        except NotFound:
            self._step(missing(lead))

    async def _follow(self, workflow_id: str, run_id: str, backlog: int = 0) -> str:
        """Reads each event once, as it comes. Returns the ID of the run that continues this one, if any.

        The first `backlog` events are from before the message, so children that ended among them are not read.
        """
        run: Run | None = None
        forks: dict[str, Lead] = {}
        children: dict[str, asyncio.Task[None]] = {}
        continued = ""
        handle = self._client.get_workflow_handle(workflow_id, run_id=run_id)
        self._positions[workflow_id, run_id] = 0
        try:
            async for event in handle.fetch_history_events(page_size=PAGE, wait_new_event=True):
                run = run or reader(self._client, self._secrets, workflow_id, run_id, event)
                self._root = run if workflow_id == self._session else self._root
                await run.add(event)
                for item in run.items:
                    if isinstance(item, Fork):
                        forks[item.child.workflow_id] = item.child
                    elif not isinstance(item, Join):
                        self._step(item)
                    elif not forks.pop(item.workflow_id, None) and item.workflow_id in children:
                        await asyncio.wait([children.pop(item.workflow_id)])
                run.items.clear()
                while forks and event.event_id >= backlog:
                    child, lead = forks.popitem()
                    self._positions[child, lead.run_id] = 0
                    children[child] = self.spawn(self._follow_child(lead))
                continued = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                self._positions[workflow_id, run_id] = event.event_id
                await self._notify()
        finally:
            del self._positions[workflow_id, run_id]
        await self._notify()
        return continued

    async def _catch_up(self) -> None:
        """Returns once all that Temporal has recorded so far has been read."""
        latest = await self.describe()
        await self._until(lambda: not latest or bool(self._root and self._root.run_id == latest.run_id))
        checked: set[tuple[str, str]] = set()
        while behind := self._positions.keys() - checked:
            checked |= behind
            await asyncio.gather(*map(self._reach, behind))

    async def _reach(self, key: tuple[str, str]) -> None:
        with contextlib.suppress(NotFound):
            described = await found(self._client.get_workflow_handle(key[0], run_id=key[1]).describe(), "")
            length = described.history_length
            await self._until(lambda: self._positions.get(key, length) >= length)

    def _step(self, event: Event) -> None:
        at_root = event.workflow_id == self._session
        if isinstance(event, events.Turn) and at_root:
            self._since = event.time if event.message == self._message else None
        elif isinstance(event, events.Answer) and event.message == self._message:
            self._since = event.time
        if self._since is None or event.time < self._since:
            return
        if isinstance(event, events.Plan) and at_root and (event.calls or event.status != "ok"):
            self._show("", whole=True)
        self._steps += 1
        self.items.put_nowait(self._secrets.hide(event))

    def _show(self, text: str, whole: bool = False) -> None:
        """A retry that has so far said only what was already shown changes nothing."""
        if not text.startswith(self._shown):
            if self._shown.startswith(text) and not whole:
                return
            self.items.put_nowait(Discard())
            self._shown = ""
        if more := text[len(self._shown) :]:
            self.items.put_nowait(Text(text=more))
        self._shown = text

    def _planning(self) -> Activity | None:
        """The root's model call, if one is under way for this message."""
        running = self._root.activities.values() if self._root and self._since else ()
        return next((each for each in running if each.name == protocol.PLAN and not each.cancelled), None)

    async def _until(self, holds: Callable[[], bool]) -> None:
        async with self._moved:
            await self._moved.wait_for(holds)

    async def _notify(self) -> None:
        async with self._moved:
            self._moved.notify_all()
