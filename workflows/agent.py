"""`retinue.agent`: one workflow type, for a session's root and for every connected agent below it."""

import asyncio
from collections.abc import Sequence

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..activities.payloads import pack, unpack
from ..core import limits, protocol
from ..core.display import code_span
from ..core.protocol import Caller, Message, Order, Progress, Recall, Recalled, Report, Resolution, Start, State
from ..core.schemas import explain
from ..core.transcript import Entry, Said, Transcript
from . import observe
from .encrypted import Signals
from .loop import Turn
from .session import Session
from .state import Agent
from .tree import Tree


# The sandbox would only pass these modules through, at a cost on every start. Replay tests guard them.
@workflow.defn(name=protocol.AGENT, sandboxed=False)
class AgentWorkflow:
    @workflow.init
    def __init__(self, raw: RawValue) -> None:
        start = self._start = _read(raw)
        self._signals = Signals()
        state = start.state or State()
        self._agent = Agent(
            name=state.agent or start.agent,
            tree=Tree(start.caller, start.caller.blocks if start.caller else state.blocks),
            transcript=Transcript().plus(state.entries),
            counters=state.counters,
            private=start.private,
        )
        if state.entries:
            self._agent.mark_seen()
        self._session = None if start.caller else Session(self._agent, start)
        if self._session and start.task is not None and start.user:
            self._session.receive(Message(id="task", user=start.user, text=start.task, variables=start.inputs))

    @workflow.run
    async def run(self, raw: RawValue) -> RawValue:
        caller = self._start.caller
        work = asyncio.create_task(self._as_child(caller) if caller else self._as_root())
        try:
            await workflow.wait_condition(work.done)
        except asyncio.CancelledError:
            # Every call still gets its result, so a cancelled agent can say what it did.
            if workflow.cancellation_reason() is None:
                raise
            self._agent.tree.stop("cancelled")
            await workflow.wait_condition(work.done)
        ending = work.result()
        if isinstance(ending, Start):
            workflow.continue_as_new(pack(ending))
        return pack(ending)

    async def _as_child(self, caller: Caller) -> Report:
        start, tree, info = self._start, self._agent.tree, workflow.info()
        assert info.parent
        posting = tree.spawn(tree.keep_caller_posted(greet=caller.greet))
        said = [*start.history, Said(role="user", text=start.task or "")]
        *earlier, task = [said[0].replace(variables=start.inputs), *said[1:]]
        self._agent.add(*earlier)
        turn = Turn(self._agent, caller.scope, task, caller.allowance)
        report = await observe.turn(turn.run(), self._agent, caller.scope, caller)
        if info.parent.workflow_id != caller.workflow_id:
            posting.cancel()
            await tree.post(([], False, report.blocks), report.usage)
        return report

    async def _as_root(self) -> Report | State | Start:
        session = self._session
        assert session
        if self._start.task is not None:
            if session.has_queue:
                await session.run()
            await session.drain()
            return session.standing("task").report or Report()
        if workflow.info().continued_run_id:
            # Temporal gives a continued run no summary. This adds no history.
            workflow.set_current_details(f"Session with {code_span(self._agent.name)}, continued")
        goes_on = await session.run()
        await session.drain()
        # A message may have come while the run was ending.
        if goes_on or session.has_queue:
            return self._start.replace(agent=self._agent.name, state=session.state())
        return session.state()

    @workflow.signal(dynamic=True)
    def receive(self, name: str, args: Sequence[RawValue]) -> None:
        """A signal that is malformed or misplaced never reaches the conversation, and never fails the run."""
        session, tree = self._session, self._agent.tree
        if not self._signals.readable(args):
            return session.refuse(f"The signal {name[:100]!r} cannot be decrypted.") if session else None
        try:
            match name, args:
                case protocol.PROGRESS, [raw]:
                    tree.on_progress(unpack(Progress, raw))
                case protocol.ORDER, [raw] if not session:
                    tree.on_order(unpack(Order, raw))
                case protocol.MESSAGE, [raw] if session:
                    session.receive(unpack(Message, raw))
                case protocol.RESOLVE, [raw] if session:
                    session.resolve(unpack(Resolution, raw))
                case _ if session:
                    session.refuse(f"A session takes no signal {name[:100]!r} in that form.")
                case _:
                    pass
        except ValidationError:
            if session:
                session.refuse(f"The signal {name} is malformed.")

    @workflow.update(name=protocol.MESSAGE)
    async def message(self, raw: RawValue) -> RawValue:
        """Takes a message, and returns when its turn ends or waits for a person."""
        session, message = self._root(), unpack(Message, raw)
        session.receive(message)
        await workflow.wait_condition(lambda: session.settled(message.id))
        return pack(session.standing(message.id))

    @message.validator
    def check_message(self, raw: RawValue) -> None:
        if why := self._root().refusal(unpack(Message, raw)):
            raise ApplicationError(why, type=protocol.REFUSED)

    @workflow.query(name=protocol.TURN)
    def turn(self, message_id: str) -> RawValue:
        return pack(self._root().standing(message_id))

    @workflow.query(name=protocol.STATE)
    def state(self) -> RawValue:
        return pack(self._root().state())

    @workflow.query(name=protocol.REMAINS)
    def remains(self) -> RawValue:
        return pack(self._agent.tree.remains())

    @workflow.query(name=protocol.RECALL)
    def recall(self, raw: RawValue) -> RawValue:
        """For a worker whose cache lacks the setting or the transcript. Long transcripts come in pages."""
        asked, page, room = unpack(Recall, raw), list[Entry](), limits.TRANSCRIPT
        for entry in self._agent.transcript.entries[asked.start : asked.end]:
            if (room := room - len(entry.encode())) < 0 and page:
                break
            page.append(entry)
        return pack(Recalled(entries=page, setting=self._agent.setting if asked.setting else None))

    def _root(self) -> Session:
        if self._session is None:
            why = "This is a connected agent, not a session. Only the root speaks to the user."
            raise ApplicationError(why, type=protocol.REFUSED)
        return self._session


def _read(raw: RawValue) -> Start:
    try:
        start = unpack(Start, raw)
    except ValidationError as error:
        raise ApplicationError(f"This is not the input of an agent: {explain(error)}") from None
    if start.caller and not (workflow.info().parent and start.caller.scope.callers):
        raise ApplicationError("A chain is accepted only from a parent workflow.")
    if start.task is not None and not (start.caller or start.user):
        raise ApplicationError("A task needs a user.")
    return start
