"""What one agent knows of the work below it, and the signals that keep parent and child agreed."""

import asyncio
import contextlib
from collections.abc import Coroutine, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from temporalio import workflow
from temporalio.exceptions import FailureError

from ..activities.payloads import pack
from ..core import protocol
from ..core.budget import Usage
from ..core.protocol import Block, Caller, Open, Order, Progress, Remains
from ..core.requests import RemoteTask
from ..core.wire import Wire

T = TypeVar("T")
Stop = Literal["withdrawn", "cancelled"]


@dataclass(eq=False)
class Branch:
    """One of the calls of a step. A step topic's calls take their turns on the topic's branch."""

    call: str = ""
    request: Open | None = None
    below: dict[str, Progress] = field(default_factory=dict[str, Progress])
    heard: bool = False
    since: float | None = None
    """When the activity in flight was scheduled."""
    asked: int = 0
    """Rises whenever a request is seen open, here or below. Only `observe` reads it, as it does the tree's."""
    begun: RemoteTask | None = None
    """The A2A task that the call has begun, after which no ending can say that nothing was done."""
    write: Block | None = None
    """The write in flight, as the block that it becomes if its outcome is lost."""

    def worked(self, most: float) -> Usage:
        """For an activity that reports no time of its own. Beyond `most`, it was waiting for a worker."""
        return Usage(seconds=0 if self.since is None else round(min(workflow.time() - self.since, most), 3))

    @property
    def waiting(self) -> bool:
        working = [each for each in self.below.values() if each.usage is None]
        return self.request is not None or (bool(working) and all(each.waiting for each in working))


class Tree:
    def __init__(self, caller: Caller | None, blocks: Iterable[Block]) -> None:
        self.blocks = {block.id: block for block in blocks}
        self.asked = 0
        self._caller = caller
        self._not_ours = set(self.blocks)
        self._resolved: set[str] = set()
        self._stop: Stop | None = None
        self._branches: list[Branch] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def stopped(self) -> Stop | None:
        """A withdrawn turn lets its running writes finish. A cancelled one does not."""
        return "cancelled" if workflow.cancellation_reason() is not None else self._stop

    @property
    def open(self) -> list[Open]:
        """The requests in the whole subtree, oldest first."""
        own = [branch.request for branch in self._branches if branch.request]
        below = [each for branch in self._branches for child in branch.below.values() for each in child.open]
        return sorted(own + below, key=lambda each: each.since)

    @property
    def waiting(self) -> bool:
        """Whether nothing in the subtree can progress without a person."""
        return bool(self._branches) and all(each.waiting for each in self._branches) and not self.stopped

    @property
    def new_blocks(self) -> list[Block]:
        """The blocks that arose in this subtree in this turn."""
        return [block for block in self.blocks.values() if block.id not in self._not_ours]

    @property
    def unknown(self) -> list[Block]:
        return [block for block in self.blocks.values() if block.why == "unknown"]

    def remains(self) -> Remains:
        writes = [branch.write for branch in self._branches if branch.write]
        return Remains(blocks=self.new_blocks + writes, children=self._children)

    def next_turn(self) -> None:
        """Rejections last for a turn. Unknown outcomes last until they are resolved."""
        self.blocks = {block.id: block for block in self.unknown}
        self._not_ours = set(self.blocks)
        self._stop = None

    @contextlib.contextmanager
    def branch(self) -> Generator[Branch]:
        self._branches.append(branch := Branch())
        try:
            yield branch
        finally:
            self._branches.remove(branch)

    async def until_stopped(self, task: asyncio.Task[T], write: bool = False) -> T:
        """Awaits an activity or a child, and cancels it if the turn stops first."""
        ends = ("cancelled",) if write else ("cancelled", "withdrawn")
        await workflow.wait_condition(lambda: task.done() or self.stopped in ends)
        task.cancel()
        return await task

    def stop(self, why: Stop) -> None:
        self._stop = "cancelled" if self._stop == "cancelled" else why
        self._order(self._children)

    def block(self, blocks: Iterable[Block]) -> None:
        """Children that are already running hear of a block too."""
        if new := {each.id: each for each in blocks if each.id not in (*self.blocks, *self._resolved)}:
            self.blocks |= new
            self._order(self._children)

    def resolve(self, block_id: str) -> None:
        del self.blocks[block_id]
        self._resolved.add(block_id)

    def adopt(self, branch: Branch, workflow_id: str) -> None:
        """Notes a child that has started, and tells it what it may have missed meanwhile."""
        if workflow_id not in branch.below:
            branch.below[workflow_id] = Progress(workflow_id=workflow_id, call=branch.call)
            if self.stopped or self.new_blocks:
                self._order([workflow_id])

    def on_progress(self, progress: Progress) -> None:
        self.block(progress.blocks)
        for branch in self._branches:
            if branch.call == progress.call:
                self.adopt(branch, progress.workflow_id)
                branch.below[progress.workflow_id] = progress
                branch.heard = True
                branch.asked += len(progress.open)

    def on_order(self, order: Order) -> None:
        self._not_ours |= {block.id for block in order.blocks} - self.blocks.keys()
        self.block(order.blocks)
        if order.stop:
            self.stop(order.stop)

    async def keep_caller_posted(self, greet: bool) -> None:
        """Signals the caller at each change, one signal at a time so that they arrive in order."""
        sent = None if greet else self._progress()
        while True:
            await workflow.wait_condition(lambda last=sent: self._progress() != last)
            sent = self._progress()
            await self.post(sent)

    async def post(self, progress: tuple[list[Open], bool, list[Block]], usage: Usage | None = None) -> None:
        assert self._caller
        open_requests, waiting, blocks = progress
        news = Progress(
            workflow_id=workflow.info().workflow_id,
            call=self._caller.call,
            open=open_requests,
            waiting=waiting,
            blocks=blocks,
            usage=usage,
        )
        await signal(self._caller.workflow_id, protocol.PROGRESS, news)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs `work` beside the turn. The event loop holds tasks only weakly."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    @property
    def _children(self) -> list[str]:
        return [name for branch in self._branches for name, each in branch.below.items() if each.usage is None]

    def _progress(self) -> tuple[list[Open], bool, list[Block]]:
        return self.open, self.waiting, self.new_blocks

    def _order(self, children: list[str]) -> None:
        for child in children:
            self.spawn(signal(child, protocol.ORDER, Order(stop=self.stopped, blocks=list(self.blocks.values()))))


async def signal(workflow_id: str, name: str, value: Wire) -> bool:
    """False if the workflow has closed."""
    try:
        await workflow.get_external_workflow_handle(workflow_id).signal(name, pack(value))
    except FailureError:
        return False
    return True
