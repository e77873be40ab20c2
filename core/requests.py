"""A wait on a person: what is asked, what they send back, and how it ends."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from .wire import Values, Wire

Kind = Literal["approval", "consent", "question"]


class User(Wire):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    permissions: list[str] | None = Field(default=None, max_length=1000)
    """If given, the user is the first link of every chain."""

    def facts(self) -> Values:
        """`user`, as templates and conditions see it."""
        return {"name": self.name, "permissions": self.permissions or []}


class Subject(Wire):
    """The exact call that a request is about, with private values masked."""

    session: str
    user: User
    chain: list[str]
    call: str
    """`<workflow ID>#<call ID>`."""
    tool: str
    permission: str | None = None
    arguments: Values = {}
    variables: Values = {}
    unmasked: str
    """A digest of the arguments and variables as they really are."""
    reset: str = ""
    """The run that an operator's reset began, if the call descends from one."""

    @property
    def agent(self) -> str:
        return self.chain[-1].rpartition("/")[2]


class RemoteTask(Wire):
    """A task that a call has begun at an A2A agent."""

    url: str
    id: str
    context: str = ""
    asks: Literal["input", "approval"] = "input"


class Request(Wire):
    """The input of a `retinue.request` workflow. An approver signs all of it."""

    format: Literal[1] = 1
    kind: Kind
    subject: Subject
    why: str = ""
    question: str = ""
    by: list[str] = []
    quorum: int = 1
    expires: float = 86400
    announce: bool = False
    resume: RemoteTask | None = None
    """Set if the call has already begun, so that its outcome is unknown unless it goes on."""


class Opened(Wire):
    """One run of a request's workflow. A decision is good for that run alone."""

    id: str
    run_id: str
    time: AwareDatetime
    request: Request


class Decision(Wire):
    """The `retinue.decision` signal."""

    verdict: Literal["approve", "reject"]
    reason: str = Field(default="", max_length=2000)
    time: str
    """ISO 8601, kept as text so that the signed bytes never change."""
    key: str
    signature: str


class Answer(Wire):
    """The `retinue.answer` signal, which the root relays."""

    session: str
    user: str
    text: str
    message: str = ""


Ending = Literal["approved", "answered", "rejected", "expired", "withdrawn", "error"]


class Judgement(Wire):
    """What became of one signal."""

    counted: bool = False
    by: str = ""
    """Who sent it, where that is proved."""
    note: str = ""
    """Why it was refused, or what is still needed."""
    decision: Decision | None = None
    answer: Answer | None = None
    ends: Ending | None = None


class Settled(Wire):
    """The result of a `retinue.request` workflow."""

    ending: Ending
    opened: Opened
    by: list[str] = []
    text: str = ""
    """The answer, or the reason for a rejection."""
    decisions: list[Decision] = []


def consents(text: str) -> bool | None:
    """Reads a yes or a no. Anything else is neither."""
    return {"yes": True, "y": True, "no": False, "n": False}.get(text.strip().rstrip(".!").casefold())
