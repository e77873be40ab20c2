"""A root agent's conversation with its user: messages in, one turn at a time, state out."""

from collections.abc import Coroutine
from typing import Any, TypeGuard

from temporalio import workflow

from ..core import limits
from ..core.outcomes import STOPPED
from ..core.protocol import (
    ANSWER,
    Message,
    Note,
    Open,
    Queued,
    Report,
    Resolution,
    Scope,
    Start,
    State,
    TurnState,
    ended,
)
from ..core.requests import Answer, consents
from ..core.transcript import Plan, Result, Said, merged
from ..core.wire import SHORT, digest, size
from . import observe
from .loop import Turn
from .state import Agent
from .tree import signal


class Session:
    """Started with a task, it handles that and ends, taking only answers meanwhile."""

    def __init__(self, agent: Agent, start: Start) -> None:
        state = start.state or State()
        self._agent, self._carried, self._once = agent, state, start.task is not None
        self._task_queue = start.task_queue
        self._user, self._turns = state.user, state.turns
        self._queue, self._messages, self._reports = (list(state.queue), dict(state.messages), dict(state.reports))
        self._refused: dict[str, str] = {}
        self._refusals = 0
        self._current: int | None = None
        self._answered: set[str] = set()
        self._notes: list[Said] = []
        self._busy = 0
        self._last_active = workflow.time()
        self.leaving = False
        """The run is about to end, so nobody may wait on it."""

    async def run(self) -> bool:
        """Takes turns until the session should close (False) or go on in a new run (True)."""
        tree, info = self._agent.tree, workflow.info()
        idle = None
        while True:
            if self._queue:
                report = await self._take_turn(self._queue.pop(0))
                if self._once or (report.status == "denied" and not self.admitted and not self._queue):
                    return False
            elif tree.stopped == "cancelled" or (idle and idle.done() and self._idle_in() <= 0):
                return False
            else:
                if idle is None or idle.done():
                    idle = tree.spawn(self._until_idle())
                await workflow.wait_condition(
                    lambda timer=idle: (
                        bool(self._queue)
                        or timer.done()
                        or tree.stopped == "cancelled"
                        or info.is_continue_as_new_suggested()
                    )
                )
            if info.is_continue_as_new_suggested() and tree.stopped != "cancelled":
                return True

    async def drain(self) -> None:
        self.leaving = True
        await workflow.wait_condition(lambda: not self._busy and workflow.all_handlers_finished())

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    @property
    def admitted(self) -> bool:
        """Whether a worker has ever accepted this agent as an entry."""
        return bool(self._agent.spec or self._carried.agent)

    def state(self) -> State:
        agent, info = self._agent, workflow.info()
        # After a reset, Temporal delivers again the messages that came later, and those may be queued.
        reset = info.run_id if info.run_id != info.original_execution_run_id else self._carried.reset
        # A run that was terminated is asked for its state in the middle of a turn.
        lost = Report(status="error", text="The session's workflow was ended from outside during this turn.")
        ending = [Result(call=each.id, status="unknown", text=lost.text) for each in agent.transcript.unanswered]
        return State(
            agent=agent.name if self.admitted else "",
            origin=self._origin,
            previous_run=info.run_id,
            reset=reset if self._queue else "",
            idle=self._idle,
            user=self._user,
            entries=list(agent.transcript.plus([*ending, *self._notes]).trimmed(limits.TRANSCRIPT).entries),
            counters=agent.counters,
            blocks=agent.tree.unknown,
            turns=self._turns,
            queue=self._queue,
            messages=self._messages,
            reports=self._reports | ({self._current: lost} if self._current else {}),
        )

    def standing(self, message_id: str) -> TurnState:
        """Of the turn that took the message, or of the latest turn."""
        tree = self._agent.tree
        turn = self._messages.get(message_id) if message_id else self._turns
        if message_id in self._refused and not turn:
            return TurnState(state="refused", report=Report(status="error", text=self._refused[message_id]))
        if not self._unfinished(turn):
            return ended(turn, self._reports, tree.unknown)
        waiting = tree.waiting and len(self._open) == len(tree.open)
        return TurnState(state="waiting" if waiting else "working", turn=turn, open=self._open, unknown=tree.unknown)

    def settled(self, message_id: str) -> bool:
        """Whether `standing` is worth reporting. Cheap, since it is asked at every event."""
        if self.leaving or not self._unfinished(self._messages.get(message_id)):
            return True
        return self._agent.tree.waiting and self.standing(message_id).state == "waiting"

    def refusal(self, message: Message) -> str | None:
        """Why the message cannot be taken. One that was taken before can be sent again, to no effect."""
        agent, request = self._agent, self._answers(message)
        if why := message.misdirected(self._user.name if self._user else "", self._task_queue, agent.name):
            return why
        if message.id in self._messages:
            return None
        if fault := message.fault():
            return fault
        variables = merged(agent.transcript.variables, message.variables)
        if size(variables) > limits.VARIABLES:
            return f"The session's variables would pass {limits.VARIABLES // limits.KB} KB."
        if request or message.answers:
            if self._current is None or message.answers in self._answered:
                return f"{message.answers} is not open."
            if request and request.kind == "approval":
                return "An approval needs a signed decision."
            if request and request.kind == "consent" and consents(message.text) is None:
                return "Answer yes or no."
            if variables != agent.transcript.variables:
                return "This message answers a question, so it cannot change variables."
        elif self._once and self._turns:
            return "This agent was called by a workflow, and takes only answers."
        elif len(self._queue) >= limits.QUEUED_MESSAGES or (
            self._queue and size([*self._queue, message]) > limits.QUEUED_BYTES
        ):
            return "Too many messages are waiting in this session. Send it again once some are handled."
        elif size(agent.tree.unknown) > limits.UNKNOWN_CALLS:
            return "Too many writes have an unknown outcome. Resolve them first."
        return None

    def receive(self, message: Message) -> None:
        """A message answers the oldest open question. Otherwise it withdraws open requests, and queues."""
        if why := self.refusal(message):
            self.refuse(why, message.id, message.user.name)
        elif message.id not in self._messages:
            # Leaving out the user's permissions must not lift them. An answer can change them too.
            if self._user is None or message.user.permissions is not None:
                self._user = message.user
            request = self._answers(message)
            if request or message.answers:
                self._relay(message, request.id if request else message.answers, known=request is not None)
            else:
                self._enqueue(message)

    def refuse(self, why: str, message_id: str = "", by: str = "") -> None:
        self._refused[message_id] = why
        _keep_last(self._refused, limits.NOTED_REFUSALS)
        self._refusals += 1
        if self._refusals <= limits.NOTED_REFUSALS:
            self._note(Note(refused=why, message=message_id, by=by), "Refused a signal")

    def resolve(self, resolution: Resolution) -> None:
        tree = self._agent.tree
        block = next((each for each in tree.unknown if each.id == resolution.id), None)
        if block is None:
            self.refuse(f"{resolution.id[:300]} is not an unknown outcome of this session.", by=resolution.by)
            return
        tree.resolve(block.id)
        self._note(Note(resolution=resolution), "An unknown outcome was resolved")
        found = "took effect" if resolution.done else "did not take effect"
        self._notes.append(Said(role="note", text=f"A person checked: the call to {block.tool} ({block.id}) {found}."))

    async def _take_turn(self, queued: Queued) -> Report:
        agent, message, info = self._agent, queued.message, workflow.info()
        self._current = queued.turn
        self._answered.clear()
        agent.tree.next_turn()
        agent.add(*self._notes)
        self._notes.clear()
        scope = Scope(
            session=info.workflow_id,
            origin=self._origin,
            turn=queued.turn,
            user=message.user,
            reset=self._carried.reset if queued.turn <= self._carried.turns else "",
            stream=message.stream,
        )
        if agent.tree.stopped:
            report = Report(status="cancelled", text=STOPPED["cancelled"])
        else:
            said = Said(role="user", text=message.text, variables=message.variables)
            report = await observe.turn(Turn(agent, scope, said, message_id=message.id).run(), agent, scope)
        last = agent.transcript.entries[-1:]
        # A plain reply is already in history, as the last plan.
        if not (last and isinstance(last[0], Plan) and report.status == "ok" and last[0].text == report.text):
            await agent.jobs.note(
                Note(report=report, turn=queued.turn, message=message.id), f"Turn {queued.turn}: {report.status}"
            )
        self._reports[queued.turn] = report
        _keep_last(self._reports, limits.QUEUED_MESSAGES)
        while (
            len(self._reports) > 1
            and sum(len(each.text) for each in self._reports.values()) > limits.REMEMBERED_REPLIES
        ):
            del self._reports[next(iter(self._reports))]
        self._current, self._last_active = None, workflow.time()
        return report

    def _unfinished(self, turn: int | None) -> TypeGuard[int]:
        return turn is not None and (turn == self._current or any(each.turn == turn for each in self._queue))

    @property
    def _origin(self) -> str:
        return self._carried.origin or digest(workflow.info().first_execution_run_id)[:SHORT]

    @property
    def _idle(self) -> float:
        return self._agent.spec.idle if self._agent.spec else self._carried.idle

    def _idle_in(self) -> float:
        return self._idle if self._current else self._last_active + self._idle - workflow.time()

    async def _until_idle(self) -> None:
        # One timer serves many turns, where a timeout on each wait would add two events to every one.
        while (seconds := self._idle_in()) > 0:
            await workflow.sleep(max(seconds, 0.01), summary="Close the session if it stays idle")

    @property
    def _open(self) -> list[Open]:
        tree = self._agent.tree
        return [] if tree.stopped else [each for each in tree.open if each.id not in self._answered]

    def _answers(self, message: Message) -> Open | None:
        if message.answers:
            return next((each for each in self._open if each.id == message.answers), None)
        return next((each for each in self._open if each.kind == "question"), None)

    def _enqueue(self, message: Message) -> None:
        if self._open:
            self._agent.tree.stop("withdrawn")
        self._turns += 1
        self._queue.append(Queued(turn=self._turns, message=message.replace(user=self._user)))
        self._remember(message, self._turns)

    def _relay(self, message: Message, request_id: str, known: bool) -> None:
        assert self._current
        self._remember(message, self._current)
        if known:
            self._answered.add(request_id)
        answer = Answer(
            session=workflow.info().workflow_id, user=message.user.name, text=message.text, message=message.id
        )

        async def deliver() -> None:
            # If the question closed meanwhile, the message still deserves a turn.
            if not await signal(request_id, ANSWER, answer) and not (message.answers or self._once):
                self._enqueue(message)

        self._beside(deliver())

    def _remember(self, message: Message, turn: int) -> None:
        self._messages[message.id] = turn
        _keep_last(self._messages, limits.REMEMBERED_MESSAGES)

    def _note(self, note: Note, summary: str) -> None:
        self._beside(self._agent.jobs.note(note, summary))

    def _beside(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs work that the run must not end without."""

        async def counted() -> None:
            try:
                await work
            finally:
                self._busy -= 1

        self._busy += 1
        self._agent.tree.spawn(counted())


def _keep_last(items: dict[Any, Any], count: int) -> None:
    while len(items) > count:
        del items[next(iter(items))]
