"""What passes between the client, the workflows and the activities, and under which names."""

from typing import Any, Literal

from pydantic import Field

from . import limits
from .budget import Allowance, Usage
from .definitions import Topic
from .requests import Decision, Judgement, Kind, Opened, Request, Settled, User
from .spec import PackedSpec
from .transcript import Call, Citation, Entry, Plan, Result, Said, Status
from .wire import SHORT, Values, Wire, digest, size

DEFAULT_QUEUE = "retinue"

# Workflows.
AGENT = "retinue.agent"
REQUEST = "retinue.request"
ARCHIVE = "retinue.archive"

# Activities.
PLAN = "retinue.plan"
CALL = "retinue.call"
STEP = "retinue.step"
KEEP = "retinue.keep"
NOTE = "retinue.note"
JUDGE = "retinue.judge"
ANNOUNCE = "retinue.announce"
SALVAGE = "retinue.salvage"
EXPORT = "retinue.export"

# Signals. MESSAGE is an update too.
MESSAGE = "retinue.message"
RESOLVE = "retinue.resolve"
PROGRESS = "retinue.progress"
ORDER = "retinue.order"
DECISION = "retinue.decision"
ANSWER = "retinue.answer"

# Queries.
TURN = "retinue.turn"
STATE = "retinue.state"
RECALL = "retinue.recall"
REMAINS = "retinue.remains"

REFUSED = "retinue.Refused"
"""The type of the error with which a session refuses an update."""

MEMO = "retinue"
CALLER_MEMO = "retinue.caller"


class Scope(Wire):
    """For whom, and through whom, an agent acts in one turn."""

    session: str
    origin: str
    """A digest of the root's first run ID."""
    turn: int
    user: User
    callers: list[str] = []
    """The links above this agent, from the root down."""
    reset: str = ""
    """The run that an operator's reset began, if this one descends from it."""
    stream: bool = False


class Block(Wire):
    """A call that must not be repeated anywhere in the tree."""

    id: str
    """`<workflow ID>#<call ID>`."""
    why: Literal["rejected", "unknown"]
    tool: str
    arguments: Values = {}


class Memo(Wire):
    """On each session and request, so that a listing needs no history."""

    user: str
    agent: str = ""
    task_queue: str
    """The root's."""


# --- Between the client and a session


class Message(Wire):
    id: str = Field(min_length=1, max_length=128)
    user: User
    text: str
    variables: Values = {}
    to: str = ""
    """`task-queue/agent`, where the sender expects the session to be. Either part may be empty."""
    answers: str = ""
    """The request that it answers, if the sender names one."""
    stream: bool = False

    def misdirected(self, user: str, task_queue: str, agent: str) -> str | None:
        """Why a session with this user and agent cannot take it. An empty name is not yet fixed."""
        queue, _, name = self.to.rpartition("/")
        if user and self.user.name != user:
            return "This session belongs to another user."
        if queue and task_queue and queue != task_queue:
            return "This session belongs to another project. Choose another session ID."
        if name and agent and name != agent:
            return f"This session is with {agent}, not {name}."
        return None

    def fault(self) -> str | None:
        """Why no session could take it."""
        if not self.text.strip():
            return "The message is empty."
        if len(self.text.encode()) > limits.MESSAGE:
            return f"The message is over {limits.MESSAGE // limits.KB} KB. Put long documents in knowledge."
        if size(self.variables) > limits.VARIABLES:
            return f"The variables are over {limits.VARIABLES // limits.KB} KB."
        return None


class Resolution(Wire):
    """A person's word on a write whose outcome was unknown."""

    id: str
    by: str = Field(min_length=1, max_length=256)
    done: bool
    note: str = Field(default="", max_length=2000)


class Open(Wire):
    id: str
    kind: Kind
    since: float


class Report(Wire):
    """How one agent's turn ended. A child returns it to its parent."""

    status: Status = "ok"
    text: str = ""
    outputs: Values = {}
    citations: list[Citation] = []
    usage: Usage = Usage()
    blocks: list[Block] = []


class TurnState(Wire):
    """Where the turn that a message belongs to stands, as far as the root knows."""

    state: Literal["working", "waiting", "ended", "refused"]
    turn: int = 0
    report: Report | None = None
    open: list[Open] = []
    unknown: list[Block] = []


class Queued(Wire):
    turn: int
    message: Message


class Counters(Wire):
    calls: int = 0
    children: dict[str, int] = {}


class State(Wire):
    """All that a session carries into its next run. It is also the result of a session that has closed."""

    agent: str = ""
    """Empty until a worker has accepted the agent as an entry."""
    origin: str = ""
    previous_run: str = ""
    reset: str = ""
    idle: float = 30 * 86400
    user: User | None = None
    entries: list[Entry] = []
    counters: Counters = Counters()
    blocks: list[Block] = []
    turns: int = 0
    queue: list[Queued] = []
    messages: dict[str, int] = {}
    """The turn of each recent message."""
    reports: dict[int, Report] = {}


def ended(turn: int | None, reports: dict[int, Report], unknown: list[Block]) -> TurnState:
    """How a turn that is no longer running ended. None stands for the turn of a message that never came."""
    if not turn:
        return TurnState(state="refused", report=Report(status="error", text="The session has no such message."))
    report = reports.get(turn) or Report(text="This message was handled. Its reply is in the audit.")
    return TurnState(state="ended", turn=turn, report=report, unknown=unknown)


# --- Between parent and child


class Caller(Wire):
    """What a parent gives to everything that it starts."""

    workflow_id: str
    call: str
    scope: Scope
    allowance: Allowance
    greet: bool = False
    """The caller wants to hear at once that a worker has taken the call."""
    blocks: list[Block] = []


class Start(Wire):
    """The input of `retinue.agent`. With a task it returns a Report. Without one it is a session."""

    format: Literal[1] = 1
    agent: str = ""
    task: str | None = None
    history: list[Said] = []
    inputs: Values = {}
    private: list[str] = []
    caller: Caller | None = None
    user: User | None = None
    """For a task with no caller."""
    task_queue: str = ""
    """A session's own. `workflow.info()` gives another under a Replayer, so no decision may rest on that."""
    state: State | None = None


class Progress(Wire):
    """From a child to its parent, when what it waits for changes."""

    workflow_id: str
    call: str
    open: list[Open] = []
    waiting: bool = False
    blocks: list[Block] = []
    usage: Usage | None = None
    """Set at its end by a child that a user's workflow started, since its Report goes to that workflow."""


class Order(Wire):
    """From a parent to its children."""

    stop: Literal["withdrawn", "cancelled"] | None = None
    blocks: list[Block] = []


class Remains(Wire):
    """What an agent that was terminated leaves behind."""

    blocks: list[Block] = []
    """Its writes in flight are among them, as unknown."""
    children: list[str] = []


# --- Between a workflow and its activities


class Setting(Wire):
    """What stays the same through one turn of an agent."""

    spec: PackedSpec
    scope: Scope
    private: list[str] = []
    """The inputs that its caller made private."""

    @property
    def digest(self) -> str:
        return digest(self.spec.digest, self.scope.encode(), *self.private)[:SHORT]


class Reference(Wire):
    """Names a setting and a transcript that the worker has cached, or can get from the workflow."""

    setting: str = ""
    digest: str = ""
    length: int = 0
    new: list[Entry | str] = []
    """The transcript's end, which the last step did not see. What an activity returned is only named, by `key_of`."""


class Recall(Wire):
    start: int = 0
    end: int = 0
    setting: bool = False


class Recalled(Wire):
    entries: list[Entry] = []
    setting: Setting | None = None


class Opening(Wire):
    """For a turn's first step, which admits the agent and takes its current spec."""

    agent: str = ""
    scope: Scope
    private: list[str] = []
    spec: str = ""
    """The digest of the spec that the workflow has."""
    message: str = ""
    """The ID of a session's message."""
    parent: str = ""
    """Set when a user's workflow started this agent as a root."""


class PlanJob(Wire):
    context: Reference
    opening: Opening | None = None
    next_call: int = 1


class Compaction(Wire):
    count: int
    summary: str


class Planned(Wire):
    plan: Plan = Plan()
    status: Status = "ok"
    """If not ok, the plan is void and `why` is the reason."""
    why: str = ""
    usage: Usage = Usage()
    model: str = ""
    """History leaves it out where it is the spec's own."""
    spec: PackedSpec | None = None
    """Set when it differs from the workflow's."""
    compaction: Compaction | None = None


class CallJob(Wire):
    agent: str
    scope: Scope
    call: Call
    run: str = ""
    """The run that chose the call. It differs from the activity's own run after a reset."""
    once: bool = False
    """The workflow allows one attempt only."""
    variables: Values = {}
    private: list[str] = []
    message: str = ""
    """The turn's message, for links and topics."""
    context: Reference | None = None
    wants_data: bool = False
    blocks: list[Block] = []
    settled: list[Settled] = []


class Delegation(Wire):
    """The gate has cleared a call to a connected agent."""

    task_queue: str
    task: str
    inputs: Values = {}
    private: list[str] = []
    turns: int | None = None
    start_within: float | None = None


class Native(Wire):
    """The gate has cleared a call to one of the user's activities or workflows."""

    activity: str = ""
    workflow: str = ""
    task_queue: str | None = None
    values: list[Any] = []
    timeout: float | None = None


class Cleared(Wire):
    """The gate has cleared a step topic."""

    inputs: Values = {}


class Called(Wire):
    """The result of `retinue.call`: the call's result, or what the workflow must do to get one."""

    result: Result | None = None
    request: Request | None = None
    delegation: Delegation | None = None
    native: Native | None = None
    steps: Cleared | None = None
    not_quick: bool = False
    """Call again, as a regular activity."""


class StepJob(Wire):
    name: str
    topic: Topic
    call: str
    """The ID of the call to the topic."""
    next_call: str
    """The ID for the call that this move makes, if it makes one."""
    user: User
    message: str
    inputs: Values = {}
    variables: Values = {}
    private: list[str] = []
    cursor: Any = None
    """None at the start."""
    last: Result | None = None


class Move(Wire):
    """A step topic ran on until it needed a call, or ended."""

    topic_call: str
    call: Call | None = None
    cursor: Any = None
    variables: Values = {}
    """Changes to the agent's variables."""
    result: Result | None = None


class KeepJob(Wire):
    """A result that did not come from `retinue.call`, to be masked and, if long, stored."""

    result: Result
    private: Values = {}


class Signal(Wire):
    name: str
    data: str
    """Its JSON, unread. Empty if it had none, or too much."""


class JudgeJob(Wire):
    opened: Opened
    counted: list[Decision] = []
    signals: list[Signal]


class Judged(Wire):
    judgements: list[Judgement]
    """One for each signal, in order."""


class Note(Wire):
    """Something that the workflow decided by itself, put in history for the audit."""

    result: Result | None = None
    report: Report | None = None
    turn: int = 0
    refused: str = ""
    message: str = ""
    """The ID of the refused message."""
    by: str = ""
    resolution: Resolution | None = None
