"""One agent's conversation: what was said, planned and returned, as a hash chain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .budget import Usage
from .wire import SHORT, Values, Wire, digest

Status = Literal[
    "ok",
    "error",  # It failed, and nothing was done.
    "denied",  # It is beyond the chain's authority, and no rule lets anyone approve it.
    "rejected",  # A person said no.
    "expired",  # Nobody decided in time.
    "withdrawn",  # The user moved on.
    "cancelled",
    "blocked",  # It repeats a rejected or unknown call.
    "unknown",  # A write that may or may not have happened.
    "over_budget",
    "cut",  # The model's reply hit its length limit.
]


class Citation(Wire):
    knowledge: str
    source: str
    location: str = ""
    text: str = ""


class Call(Wire):
    id: str
    """Unique in its workflow."""
    name: str
    arguments: Values = {}
    broken: str = ""
    """Why the planner's arguments could not be read. Such a call never runs."""
    quick: bool = False
    """An open read that the worker has seen return at once, so it may be a local activity."""


class Said(Wire):
    role: Literal["user", "agent", "note"]
    """A note is from Retinue to the planner, and is no part of the conversation."""
    text: str
    variables: Values = {}


class Plan(Wire):
    """What the planner chose in one step: calls, or else a reply."""

    text: str = ""
    calls: list[Call] = []
    opaque: Any = None
    """State that must go back unchanged to the planner that wrote it."""
    variables: Values = {}


class Result(Wire):
    call: str
    status: Status = "ok"
    text: str = ""
    data: Any = None
    """A connected agent's or topic's outputs; for a step topic, also what a tool returned."""
    citations: list[Citation] = []
    stored: str = ""
    """The digest of the whole text, when `text` is only a preview."""
    remote_task: str = ""
    """The ID of the A2A task that the call began."""
    usage: Usage = Usage()
    variables: Values = {}


class Summary(Wire):
    """Stands in for earlier entries."""

    summary: str
    variables: Values = {}


Entry = Said | Plan | Result | Summary
"""Each holds its changes to the agent's variables. None removes a variable."""


def key_of(entry: Plan | Result) -> str:
    """Tells apart the entries of one step."""
    return entry.call if isinstance(entry, Result) else "plan"


def merged(variables: Values, changes: Values) -> Values:
    if not changes:
        return variables
    return {name: value for name, value in (variables | changes).items() if value is not None}


@dataclass(frozen=True)
class Transcript:
    entries: tuple[Entry, ...] = ()
    marks: tuple[str, ...] = ()
    """The digest of each entry."""
    digest: str = ""
    size: int = 0
    variables: Values = field(default_factory=Values)

    def plus(self, entries: Iterable[Entry]) -> "Transcript":
        added = tuple(entries)
        marks: list[str] = []
        head, size, variables = self.digest, self.size, self.variables
        for entry in added:
            encoded = entry.encode()
            marks.append(digest(encoded))
            head = digest(head, marks[-1])[:SHORT]
            size += len(encoded)
            variables = merged(variables, entry.variables)
        return Transcript(self.entries + added, self.marks + tuple(marks), head, size, variables)

    @property
    def unanswered(self) -> list[Call]:
        """The calls that have no result yet."""
        answered = {entry.call for entry in self.entries if isinstance(entry, Result)}
        plans = (entry for entry in self.entries if isinstance(entry, Plan))
        return [call for plan in plans for call in plan.calls if call.id not in answered]

    def cut_point(self, keep: int) -> int:
        """The first index from which at most `keep` bytes remain, never between a call and its result."""
        left = self.size
        for index, entry in enumerate(self.entries):
            if left <= keep and not isinstance(entry, Result):
                return index
            left -= len(entry.encode())
        return len(self.entries)

    def summarised(self, count: int, summary: str) -> "Transcript":
        """With its first `count` entries replaced by a summary. No variable is lost."""
        variables = Transcript().plus(self.entries[:count]).variables
        return Transcript().plus([Summary(summary=summary, variables=variables), *self.entries[count:]])

    def trimmed(self, keep: int) -> "Transcript":
        """Cut down to about `keep` bytes with no model's help."""
        if self.size <= keep:
            return self
        first = self.entries[0]
        earlier = first.summary if isinstance(first, Summary) else "Earlier turns are left out."
        return self.summarised(self.cut_point(keep), earlier)


def conversation(entries: Sequence[Entry]) -> list[Said]:
    """What the user and the agent said to each other, and nothing else."""
    said: list[Said] = []
    for entry in entries:
        if isinstance(entry, Said) and entry.role != "note":
            said.append(Said(role=entry.role, text=entry.text))
        elif isinstance(entry, Plan) and not entry.calls:
            said.append(Said(role="agent", text=entry.text))
    return said
