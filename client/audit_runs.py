"""Reads one run's history, an event at a time. This much holds for every kind of workflow."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import EventType, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import ActivityTaskScheduledEventAttributes, HistoryEvent
from temporalio.client import Client
from temporalio.converter import SerializationContext

from ..activities.payloads import W
from ..core import events, protocol
from ..core.errors import RetinueError
from ..core.events import Event
from ..core.protocol import Caller
from .audit_privacy import Secrets
from .lookup import activity_context, read, workflow_context

UNREADABLE = "Part of this run cannot be decoded. If its worker has a payload codec, give the client the same one."
_EPOCH = datetime.fromtimestamp(0, UTC)


class Place(TypedDict):
    time: datetime
    agent: str
    workflow_id: str
    parent_id: str | None
    run_id: str
    event_id: int


@dataclass(frozen=True)
class Lead:
    """Another run that a history names, and what is known of it should its own history be gone."""

    workflow_id: str
    run_id: str
    time: datetime
    parent_id: str | None = None
    agent: str = ""
    caller: str = ""


@dataclass(frozen=True)
class Fork:
    """Here a child began."""

    child: Lead


@dataclass(frozen=True)
class Join:
    """Here the run learned that a child had closed."""

    workflow_id: str


@dataclass
class Activity:
    scheduled: ActivityTaskScheduledEventAttributes
    since: datetime
    attempts: int = 0
    last_failure: str = ""
    cancelled: bool = False

    @property
    def name(self) -> str:
        return self.scheduled.activity_type.name


class Unreadable(Exception):
    """A payload is not what Retinue would have written there."""


def attributes(event: HistoryEvent) -> Any:
    return getattr(event, event.WhichOneof("attributes") or "")


class Run:
    """A run of one of the user's own workflows, and the base of the readers for Retinue's."""

    def __init__(self, client: Client, secrets: Secrets, workflow_id: str, run_id: str, first: HistoryEvent) -> None:
        self.client, self.secrets, self.workflow_id, self.run_id = client, secrets, workflow_id, run_id
        self.started = first.workflow_execution_started_event_attributes
        self.parent_id = self.started.parent_workflow_execution.workflow_id or None
        self.agent = ""
        self.items: list[Event | Fork | Join] = []
        self.leads: list[Lead] = []
        self.now = self.began = first.event_time.ToDatetime(UTC)
        """A run that a reset made began at the reset."""
        self.context = workflow_context(client, workflow_id)
        self.activities: dict[int, Activity] = {}
        self._event = first

    async def add(self, event: HistoryEvent) -> None:
        """Adds to `items` and `leads` what the run's next event tells."""
        if handler := _HANDLERS.get(event.event_type):
            self._event, self.now = (
                event,
                _EPOCH + timedelta(0, event.event_time.seconds, event.event_time.nanos // 1000),
            )
            try:
                await getattr(self, handler)(attributes(event))
            except Unreadable as error:
                if not (self.items and isinstance(self.items[-1], events.Missing)):
                    self.items.append(events.Missing(**self.here, why=str(error) or UNREADABLE))

    async def finish(self) -> None:
        """There are no more events, for now or for good."""

    @property
    def here(self) -> Place:
        return {
            "time": self.now,
            "agent": self.agent,
            "workflow_id": self.workflow_id,
            "parent_id": self.parent_id,
            "run_id": self.run_id,
            "event_id": self._event.event_id,
        }

    def since(self, time: datetime) -> float:
        return round((self.now - time).total_seconds(), 3)

    async def decode(self, kind: type[W], payloads: Any, context: SerializationContext | None = None) -> W:
        """Raises Unreadable, whatever the user's codec raises."""
        try:
            [payload] = [payloads] if isinstance(payloads, Payload) else payloads.payloads
            return await read(self.client, kind, payload, context or self.context)
        except Exception as error:
            raise Unreadable(error if isinstance(error, RetinueError) else "") from error

    async def explain(self, failure: Failure, context: SerializationContext | None = None) -> str:
        # Decoding changes a failure in place, and a source may hand out the same event again.
        copy = Failure.FromString(failure.SerializeToString())
        try:
            error = await self.client.data_converter.with_context(context or self.context).decode_failure(copy)
        except Exception:
            return failure.message
        messages: list[str] = []
        while error:
            messages.append(getattr(error, "message", ""))
            error = error.__cause__
        return ": ".join(filter(None, messages))

    def context_of(self, activity: Activity) -> SerializationContext:
        scheduled, workflow_type = activity.scheduled, self.started.workflow_type.name
        return activity_context(
            self.client,
            self.workflow_id,
            workflow_type,
            activity.name,
            scheduled.activity_id,
            scheduled.task_queue.name,
        )

    def lead_to(self, run_id: str) -> None:
        """Notes another run of this same workflow."""
        if run_id:
            self.leads.append(Lead(self.workflow_id, run_id, self.now, self.parent_id, self.agent))

    async def on_started(self, started: Any) -> None:
        if self.parent_id:
            self.leads.append(Lead(self.parent_id, started.parent_workflow_execution.run_id, self.now))
        try:
            await self.begin()
        finally:
            self.lead_to(started.continued_execution_run_id)

    async def begin(self) -> None:
        memo = self.started.memo.fields.get(protocol.CALLER_MEMO)
        caller = memo and await self.decode(Caller, memo)
        called = f"{caller.workflow_id}#{caller.call}" if caller else ""
        self.items.append(events.Workflow(**self.here, name=self.started.workflow_type.name, caller=called))

    async def on_completed(self, completed: Any) -> None:
        self.lead_to(completed.new_execution_run_id)
        self.items.append(events.Ended(**self.here, how="completed"))

    async def on_continued(self, continued: Any) -> None:
        self.lead_to(continued.new_execution_run_id)

    async def on_failed(self, failed: Any) -> None:
        self.lead_to(failed.new_execution_run_id)
        self.items.append(events.Ended(**self.here, how="failed", why=await self.explain(failed.failure)))

    async def on_timed_out(self, timed_out: Any) -> None:
        self.lead_to(timed_out.new_execution_run_id)
        self.items.append(events.Ended(**self.here, how="timed_out"))

    async def on_terminated(self, terminated: Any) -> None:
        self.items.append(events.Ended(**self.here, how="terminated", why=terminated.reason))

    async def on_cancelled(self, _: Any) -> None:
        self.items.append(events.Ended(**self.here, how="cancelled"))

    async def on_cancel_requested(self, requested: Any) -> None:
        if not requested.external_workflow_execution.workflow_id:
            self.items.append(events.Interrupted(**self.here, how="cancel", why=requested.cause))

    async def on_task_failed(self, failed: Any) -> None:
        if failed.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW:
            self.began = self.now
            self.lead_to(failed.base_run_id)
            reset = events.Interrupted(
                **self.here, how="reset", why=failed.failure.message, previous_run=failed.base_run_id
            )
            self.items.append(reset)

    async def on_child_started(self, started: Any, agent: str = "", caller: str = "") -> None:
        child = started.workflow_execution
        self.leads.append(lead := Lead(child.workflow_id, child.run_id, self.now, self.workflow_id, agent, caller))
        self.items.append(Fork(lead))

    async def on_child_closed(self, closed: Any) -> None:
        self.items.append(Join(closed.workflow_execution.workflow_id))

    async def on_child_completed(self, completed: Any) -> None:
        await self.on_child_closed(completed)

    async def on_activity_scheduled(self, scheduled: Any) -> None:
        self.activities[self._event.event_id] = Activity(scheduled, self.now)

    async def on_activity_cancel_requested(self, requested: Any) -> None:
        if activity := self.activities.get(requested.scheduled_event_id):
            activity.cancelled = True

    async def on_activity_started(self, started: Any) -> None:
        activity = self.activities[started.scheduled_event_id]
        activity.attempts = started.attempt
        if started.HasField("last_failure"):
            activity.last_failure = await self.explain(started.last_failure, self.context_of(activity))

    async def on_activity_completed(self, completed: Any) -> None:
        await self.activity_ended(self.activities.pop(completed.scheduled_event_id), completed.result)

    async def on_activity_failed(self, failed: Any) -> None:
        activity = self.activities.pop(failed.scheduled_event_id)
        activity.last_failure = await self.explain(failed.failure, self.context_of(activity))
        await self.activity_ended(activity, None)

    async def on_activity_cancelled(self, cancelled: Any) -> None:
        await self.activity_ended(self.activities.pop(cancelled.scheduled_event_id), None)

    async def activity_ended(self, activity: Activity, result: Any | None) -> None:
        """`result` is None if it did not complete."""

    async def on_child_initiated(self, initiated: Any) -> None: ...

    async def on_signal(self, signal: Any) -> None: ...

    async def on_update(self, accepted: Any) -> None: ...

    async def on_marker(self, marker: Any) -> None: ...


_HANDLERS = {
    EventType.Value(f"EVENT_TYPE_{name}"): handler
    for name, handler in {
        "WORKFLOW_EXECUTION_STARTED": "on_started",
        "WORKFLOW_EXECUTION_COMPLETED": "on_completed",
        "WORKFLOW_EXECUTION_CONTINUED_AS_NEW": "on_continued",
        "WORKFLOW_EXECUTION_FAILED": "on_failed",
        "WORKFLOW_EXECUTION_TIMED_OUT": "on_timed_out",
        "WORKFLOW_EXECUTION_TERMINATED": "on_terminated",
        "WORKFLOW_EXECUTION_CANCELED": "on_cancelled",
        "WORKFLOW_EXECUTION_CANCEL_REQUESTED": "on_cancel_requested",
        "WORKFLOW_EXECUTION_SIGNALED": "on_signal",
        "WORKFLOW_EXECUTION_UPDATE_ACCEPTED": "on_update",
        "WORKFLOW_EXECUTION_UPDATE_ADMITTED": "on_update",
        "WORKFLOW_TASK_FAILED": "on_task_failed",
        "MARKER_RECORDED": "on_marker",
        "START_CHILD_WORKFLOW_EXECUTION_INITIATED": "on_child_initiated",
        "CHILD_WORKFLOW_EXECUTION_STARTED": "on_child_started",
        "CHILD_WORKFLOW_EXECUTION_COMPLETED": "on_child_completed",
        "CHILD_WORKFLOW_EXECUTION_FAILED": "on_child_closed",
        "CHILD_WORKFLOW_EXECUTION_CANCELED": "on_child_closed",
        "CHILD_WORKFLOW_EXECUTION_TIMED_OUT": "on_child_closed",
        "CHILD_WORKFLOW_EXECUTION_TERMINATED": "on_child_closed",
        "ACTIVITY_TASK_SCHEDULED": "on_activity_scheduled",
        "ACTIVITY_TASK_CANCEL_REQUESTED": "on_activity_cancel_requested",
        "ACTIVITY_TASK_STARTED": "on_activity_started",
        "ACTIVITY_TASK_COMPLETED": "on_activity_completed",
        "ACTIVITY_TASK_FAILED": "on_activity_failed",
        "ACTIVITY_TASK_TIMED_OUT": "on_activity_failed",
        "ACTIVITY_TASK_CANCELED": "on_activity_cancelled",
    }.items()
}
