"""Reads the history of one run of `retinue.agent`."""

import contextlib
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from ..core import events, limits, outcomes, protocol
from ..core.budget import Usage, together
from ..core.protocol import Called, Caller, CallJob, Message, Move, Note, PlanJob, Planned, Report, Start
from ..core.spec import Spec
from ..core.transcript import Call, Citation, Result
from ..core.wire import Wire
from .audit_runs import Activity, Run, Unreadable
from .lookup import activity_context, workflow_context

LOCAL_ACTIVITY = "core_local_activity"
"""The name of the marker in which Temporal's SDK records one."""


class _Sent(Wire, extra="ignore"):
    """A child's `Start`, without the conversation, which is read from the child's own history."""

    caller: Caller | None = None


@dataclass
class _Call:
    """What is known of a call before its result."""

    name: str
    since: datetime
    within: str = ""
    attempts: int = 0
    last_failure: str = ""
    usage: Usage = Usage()  # noqa: RUF009
    decided: bool = False
    """The workflow has given it a result of its own."""


@dataclass
class _Turn:
    number: int = 0
    plans: list[Usage] = field(default_factory=list[Usage])
    steps: list[dict[str, Result]] = field(default_factory=list[dict[str, Result]])

    def report(self, text: str) -> Report:
        """What the workflow reported for a plain reply, which it does not record a second time."""
        results = [[*step.values()] for step in self.steps if step]
        parts = [*self.plans, *(together([each.usage for each in step]) for step in results)]
        usage = sum(parts, Usage())
        cited: list[Citation] = [each for step in results for result in step for each in result.citations]
        return Report(text=text, usage=usage, citations=list(dict.fromkeys(cited))[: limits.CITATIONS])


class AgentRun(Run):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._root = True
        self._spec: Spec | None = None
        self._turn = _Turn()
        self._planning = False
        """A turn is under way, so the next plan is not the first of one."""
        self._calls: dict[str, _Call] = {}
        self._children: dict[str, str] = {}
        """The call that started each connected agent."""

    async def begin(self) -> None:
        start = await self.decode(Start, self.started.input)
        state, caller = start.state, start.caller
        self.agent = (state and state.agent) or start.agent
        self.secrets.hold(self.workflow_id, start.inputs, *(each.variables for each in state.entries) if state else ())
        if caller:
            self._root, self._turn = False, _Turn(caller.scope.turn)
            self.secrets.name(self.workflow_id, start.private)
            handover = events.Handover(
                **self.here,
                caller=f"{caller.workflow_id}#{caller.call}",
                chain=[*caller.scope.callers, f"{self.started.task_queue.name}/{start.agent}"],
                user=caller.scope.user.name,
                task=start.task or "",
                history=start.history,
                inputs=start.inputs,
                allowance=caller.allowance,
            )
            self.items.append(handover)
            return
        previous = state.previous_run if state else ""
        how = "continued" if self.started.continued_execution_run_id else "resumed" if previous else "started"
        self.items.append(events.Session(**self.here, how=how, previous_run=previous))
        self.lead_to(previous)
        if start.task is not None and start.user:
            self._message(Message(id="task", user=start.user, text=start.task, variables=start.inputs))
        for queued in state.queue if state else ():
            self._message(queued.message)

    async def on_signal(self, signal: Any) -> None:
        if signal.signal_name == protocol.MESSAGE and self._root:
            # The session notes its own refusal of a malformed one.
            with contextlib.suppress(Unreadable):
                self._message(await self.decode(Message, signal.input))

    async def on_update(self, accepted: Any) -> None:
        # After a reset, Temporal admits an update again, and its acceptance then has no copy of it.
        sent = (accepted.accepted_request if hasattr(accepted, "accepted_request") else accepted.request).input
        if sent.name == protocol.MESSAGE:
            self._message(await self.decode(Message, sent.args))

    async def on_activity_scheduled(self, scheduled: Any) -> None:
        await super().on_activity_scheduled(scheduled)
        if scheduled.activity_type.name == protocol.PLAN and self._root and not self._planning:
            job = await self.decode(PlanJob, scheduled.input, self.context_of(Activity(scheduled, self.now)))
            if job.opening:
                self._take_turn(job.opening.scope.turn, job.opening.message)

    async def activity_ended(self, activity: Activity, result: Any | None) -> None:
        context = self.context_of(activity)
        if activity.name == protocol.PLAN:
            if result is not None:
                self._planned(await self.decode(Planned, result, context), activity)
            else:
                status = "cancelled" if activity.cancelled else "error"
                self._planned(Planned(status=status, why=activity.last_failure), activity)
        elif activity.name == protocol.CALL:
            called = Called() if result is None else await self.decode(Called, result, context)
            if called.result:
                self._tried(called.result.call, activity.attempts, activity.last_failure)
                self._result(called.result, own=True)
            elif activity.last_failure or result is None:
                job = await self.decode(CallJob, activity.scheduled.input, context)
                self._tried(job.call.id, activity.attempts, activity.last_failure)
        elif activity.scheduled.activity_id in self._calls:
            self._tried(activity.scheduled.activity_id, activity.attempts, activity.last_failure)

    async def on_marker(self, marker: Any) -> None:
        if marker.marker_name != LOCAL_ACTIVITY or "result" not in marker.details:
            return
        about, result = from_json(marker.details["data"].payloads[0].data), marker.details["result"]
        name, queue = about["activity_type"], self.started.task_queue.name
        context = activity_context(
            self.client, self.workflow_id, protocol.AGENT, name, about["activity_id"], queue, local=True
        )
        if name == protocol.CALL:
            if called := (await self.decode(Called, result, context)).result:
                self._tried(called.call, about["attempt"], "")
                self._result(called, own=True)
        elif name == protocol.KEEP:
            self._result(await self.decode(Result, result, context))
        elif name == protocol.NOTE:
            self._noted(await self.decode(Note, result, context))
        elif name == protocol.STEP:
            move = await self.decode(Move, result, context)
            self.secrets.hold(self.workflow_id, move.variables)
            if move.call:
                self._call(move.call, within=move.topic_call)

    async def on_child_initiated(self, initiated: Any) -> None:
        if initiated.workflow_type.name == protocol.AGENT:
            start = await self.decode(_Sent, initiated.input, workflow_context(self.client, initiated.workflow_id))
            if start.caller:
                self._children[initiated.workflow_id] = start.caller.call
                self._tried(start.caller.call, 1, "")

    async def on_child_started(self, started: Any, agent: str = "", caller: str = "") -> None:
        if call := self._children.get(started.workflow_execution.workflow_id):
            agent, caller = self._known(call).name, f"{self.workflow_id}#{call}"
        elif started.workflow_type.name == protocol.REQUEST:
            agent = self.agent
        await super().on_child_started(started, agent, caller)

    async def on_child_completed(self, completed: Any) -> None:
        await super().on_child_completed(completed)
        child = completed.workflow_execution.workflow_id
        if call := self._children.pop(child, None):
            report = await self.decode(Report, completed.result, workflow_context(self.client, child))
            self._result(outcomes.reported(call, report), awaited=True)

    async def on_completed(self, completed: Any) -> None:
        if self._root:
            await super().on_completed(completed)
        else:
            self._reply(await self.decode(Report, completed.result))

    def _message(self, message: Message) -> None:
        self.secrets.hold(self.workflow_id, message.variables)
        event = events.Message(
            **self.here,
            message=message.id,
            user=message.user.name,
            permissions=message.user.permissions,
            text=message.text,
            variables=message.variables,
            answers=message.answers,
        )
        self.items.append(event)

    def _take_turn(self, number: int, message: str) -> None:
        self._planning = True
        if number != self._turn.number:
            self._turn = _Turn(number)
            self.items.append(events.Turn(**self.here, turn=number, message=message))

    def _planned(self, planned: Planned, activity: Activity) -> None:
        plan, usage = planned.plan, planned.usage.replace(steps=1)
        if planned.spec and not activity.cancelled:
            self._spec, self.agent = planned.spec, planned.spec.agent
            self.secrets.name(self.workflow_id, planned.spec.private)
        self.secrets.hold(self.workflow_id, plan.variables)
        event = events.Plan(
            **self.here,
            attempts=activity.attempts,
            last_failure=activity.last_failure,
            seconds=self.since(activity.since),
            usage=usage,
            used=not activity.cancelled,
            status=planned.status,
            text=planned.why or plan.text,
            calls=[call.id for call in plan.calls],
            model=planned.model or (self._spec.planner if self._spec else ""),
            summary=planned.compaction.summary if planned.compaction else "",
        )
        self.items.append(event)
        if activity.cancelled or planned.status != "ok":
            return
        self._turn.plans.append(usage)
        self._turn.steps.append({})
        for call in plan.calls:
            self._call(call, reason=plan.text)
        if self._root and not plan.calls and not (self._spec and self._spec.outputs):
            self._reply(self._turn.report(plan.text))

    def _call(self, call: Call, reason: str = "", within: str = "") -> None:
        offer = self._spec and self._spec.by_name.get(call.name)
        self._calls[call.id] = _Call(call.name, self.now, within)
        event = events.Call(
            **self.here,
            call=call.id,
            name=call.name,
            choice=offer.kind if offer else "unknown",
            arguments=call.arguments,
            description=offer.description if offer else "",
            reason=reason,
            within=within,
        )
        self.items.append(event)

    def _known(self, call: str) -> _Call:
        # A call is unknown only if its plan could not be decoded.
        return self._calls.get(call) or self._calls.setdefault(call, _Call("", self.now))

    def _tried(self, call: str, attempts: int, last_failure: str) -> None:
        known = self._known(call)
        known.attempts, known.last_failure = max(known.attempts, attempts), last_failure or known.last_failure

    def _result(self, result: Result, own: bool = False, awaited: bool = False) -> None:
        """An activity's `own` result or an `awaited` child's is of no use once the workflow has decided another."""
        known = self._known(result.call)
        used = not (known.decided and (own or awaited))
        known.decided = known.decided or not (own or awaited)
        known.usage = result.usage if own else known.usage
        if used and not known.within and self._turn.steps:
            self._turn.steps[-1][result.call] = result
        self.secrets.hold(self.workflow_id, result.variables)
        event = events.Result(
            **self.here,
            attempts=known.attempts,
            last_failure=known.last_failure,
            seconds=self.since(known.since),
            usage=known.usage,
            used=used,
            call=result.call,
            name=known.name,
            status=result.status,
            text=result.text,
            data=result.data,
            citations=result.citations,
            variables=result.variables,
            stored=result.stored,
            remote_task=result.remote_task,
        )
        self.items.append(event)

    def _noted(self, note: Note) -> None:
        if note.result:
            self._result(note.result)
        if note.report:
            self._take_turn(note.turn, note.message)
            self._reply(note.report)
        if note.refused:
            self.items.append(events.Refused(**self.here, why=note.refused, by=note.by, message=note.message))
        if said := note.resolution:
            self.items.append(
                events.Resolution(**self.here, caller=said.id, by=said.by, done=said.done, note=said.note)
            )

    def _reply(self, report: Report) -> None:
        self._planning, self._turn = False, _Turn(self._turn.number)
        event = events.Reply(
            **self.here,
            turn=self._turn.number,
            status=report.status,
            text=report.text,
            outputs=report.outputs,
            citations=report.citations,
            total=report.usage,
        )
        self.items.append(event)
