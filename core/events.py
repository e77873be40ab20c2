"""What an audit is made of. Events are derived from history and never stored in it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from .budget import Allowance, Usage
from .requests import Ending, Kind
from .transcript import Citation, Said, Status
from .wire import Values, Wire


class Placed(Wire):
    """When and where something happened."""

    time: datetime
    agent: str
    """For a request, the agent that asked. Empty for a workflow that is not Retinue's."""
    workflow_id: str
    parent_id: str | None
    run_id: str
    event_id: int
    """The event in that run's history from which this was read."""


class Tried(Placed):
    """The outcome of an activity. Temporal keeps the number of attempts, and only the last failure."""

    attempts: int = 1
    last_failure: str = ""
    seconds: float = 0
    """From when it was asked for, with any wait for a person or a worker."""
    usage: Usage = Usage()
    """What it spent itself, so these add up to the whole without counting anything twice."""
    used: bool = True
    """False if it finished after the agent had stopped waiting for it."""


class Session(Placed):
    """A run of a root agent began."""

    kind: Literal["session"] = "session"
    how: Literal["started", "continued", "resumed"]
    previous_run: str = ""


class Workflow(Placed):
    """One of the user's own workflows began, as a tool or above an agent."""

    kind: Literal["workflow"] = "workflow"
    name: str
    caller: str = ""
    """`<workflow ID>#<call ID>`, if an agent called it."""


class Handover(Placed):
    """A connected agent began. This is all that crossed."""

    kind: Literal["handover"] = "handover"
    caller: str
    chain: list[str]
    user: str
    task: str
    history: list[Said]
    inputs: Values
    allowance: Allowance


class Message(Placed):
    """The user's message arrived. A `turn`, an `answer` or a `refused` names it later."""

    kind: Literal["message"] = "message"
    message: str
    user: str
    permissions: list[str] | None
    text: str
    variables: Values
    answers: str = ""


class Turn(Placed):
    """The root took up a message."""

    kind: Literal["turn"] = "turn"
    turn: int
    message: str


class Plan(Tried):
    """One step of planning."""

    kind: Literal["plan"] = "plan"
    status: Status = "ok"
    text: str = ""
    """What the planner said, or why the step failed."""
    calls: list[str] = []
    model: str = ""
    summary: str = ""
    """What replaced the earlier turns, if this step shortened the transcript."""


class Call(Placed):
    """A planner or a step topic chose a call. Its `result` says whether it ran."""

    kind: Literal["call"] = "call"
    call: str
    name: str
    choice: Literal["tool", "topic", "knowledge", "agent", "builtin", "unknown"]
    arguments: Values
    description: str = ""
    """What the planner was told about the choice. For an agent, that includes the link's `when`."""
    reason: str = ""
    """What the planner said as it chose."""
    within: str = ""
    """The call to the step topic that made this one."""


class Result(Tried):
    kind: Literal["result"] = "result"
    call: str
    name: str
    status: Status
    text: str
    data: Any = None
    citations: list[Citation] = []
    variables: Values = {}
    stored: str = ""
    """The digest of the whole text, when history holds only its start."""
    remote_task: str = ""
    """The ID of the A2A task that the call began."""


class Reply(Placed):
    """An agent's turn ended: the root's to the user, or a connected agent's to its caller."""

    kind: Literal["reply"] = "reply"
    turn: int
    status: Status
    text: str
    outputs: Values = {}
    citations: list[Citation] = []
    total: Usage = Usage()
    """What the turn spent, here and below."""


class Request(Placed):
    kind: Literal["request"] = "request"
    request: Kind
    caller: str
    chain: list[str]
    user: str
    tool: str
    permission: str | None
    arguments: Values
    variables: Values
    why: str
    question: str
    by: list[str]
    quorum: int
    expires: datetime
    as_signed: Values
    """The request in the form whose digest a decision signs."""


class Signature(Wire):
    key: str
    signature: str
    signed: str
    """The text that the signature must cover."""


class Decision(Placed):
    """An approver's signed decision was counted."""

    kind: Literal["decision"] = "decision"
    verdict: Literal["approve", "reject"]
    by: str
    reason: str
    note: str
    proof: Signature


class Answer(Placed):
    """The user's answer or consent was counted."""

    kind: Literal["answer"] = "answer"
    by: str
    text: str
    message: str


class Refused(Placed):
    """A signal or message had no effect."""

    kind: Literal["refused"] = "refused"
    why: str
    by: str = ""
    """For a decision, the approver whose key signed it. For a message, the user that it named."""
    signal: str = ""
    text: str = ""
    """What a request was sent."""
    message: str = ""
    proof: Signature | None = None


class Unjudged(Placed):
    """A signal that an open request has received, and no worker has judged yet."""

    kind: Literal["unjudged"] = "unjudged"
    signal: str
    text: str


class Announced(Tried):
    """A request was posted to the webhook, or could not be."""

    kind: Literal["announced"] = "announced"
    status: Status


class Settled(Placed):
    kind: Literal["settled"] = "settled"
    ending: Ending
    by: list[str]
    text: str


class Resolution(Placed):
    """A person said what became of a write whose outcome was unknown."""

    kind: Literal["resolution"] = "resolution"
    caller: str
    by: str
    done: bool
    note: str


class Interrupted(Placed):
    """Someone asked Temporal to cancel a session, or reset a workflow to an earlier point."""

    kind: Literal["interrupted"] = "interrupted"
    how: Literal["cancel", "reset"]
    why: str = ""
    previous_run: str = ""


class Ended(Placed):
    """A run closed in any way but with a reply, a settlement or a next run."""

    kind: Literal["ended"] = "ended"
    how: Literal["completed", "failed", "terminated", "timed_out", "cancelled"]
    why: str = ""


class Missing(Placed):
    """Part of the record cannot be read. The time is that of the event which refers to it."""

    kind: Literal["missing"] = "missing"
    why: str
    caller: str = ""


Event = (
    Session
    | Workflow
    | Handover
    | Message
    | Turn
    | Plan
    | Call
    | Result
    | Reply
    | Request
    | Decision
    | Answer
    | Refused
    | Unjudged
    | Announced
    | Settled
    | Resolution
    | Interrupted
    | Ended
    | Missing
)


def spent(events: Iterable[Event]) -> Usage:
    """Planning steps, tokens, cost and working time, added up."""
    own = [each.usage for each in events if isinstance(each, Tried)]
    return Usage(**{name: sum(getattr(usage, name) for usage in own) for name in Usage.model_fields})
