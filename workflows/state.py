"""The state that the agent loop and its calls share."""

from dataclasses import dataclass, field, replace

from temporalio import workflow

from ..core import limits
from ..core.budget import Allowance, Usage
from ..core.protocol import Counters, Reference, Scope, Setting
from ..core.spec import Spec
from ..core.transcript import Entry, Plan, Result, Transcript, key_of
from .jobs import Jobs
from .tree import Tree


@dataclass
class Agent:
    """One agent, through all the turns of its workflow's run."""

    name: str
    tree: Tree
    transcript: Transcript
    counters: Counters
    private: list[str]
    """The inputs that its caller made private."""
    spec: Spec | None = None
    setting: Setting | None = None
    """Of the current turn, once its first step has been planned."""
    jobs: Jobs = field(default_factory=Jobs)
    returned: set[str] = field(default_factory=set[str])
    """The calls whose results came straight from an activity, and so are in a worker's cache."""
    _seen: Transcript = field(default_factory=Transcript)

    def add(self, *entries: Entry) -> None:
        self.transcript = self.transcript.plus(entries)

    def take_calls(self, count: int) -> None:
        self.counters = self.counters.replace(calls=self.counters.calls + count)

    def child_id(self, name: str) -> str:
        number = self.counters.children.get(name, 0) + 1
        self.counters = self.counters.replace(children=self.counters.children | {name: number})
        return f"{workflow.info().workflow_id}/{name}-{number}"

    def reference(self) -> Reference:
        """The setting and transcript, in as few bytes as a worker that saw the last step needs."""
        new: list[Entry | str] = [
            key_of(each)
            if isinstance(each, Plan) or (isinstance(each, Result) and each.call in self.returned)
            else each
            for each in self.transcript.entries[len(self._seen.entries) :]
        ]
        too_long = sum(len(each.encode()) for each in new if not isinstance(each, str)) > limits.RESULT
        return self._naming(self.transcript, [] if too_long else new)

    def last_seen(self) -> Reference:
        """The setting and the transcript on which the current step was planned."""
        return self._naming(self._seen, [])

    def mark_seen(self) -> None:
        self._seen = self.transcript
        self.returned.clear()

    def _naming(self, transcript: Transcript, new: list[Entry | str]) -> Reference:
        setting = self.setting.digest if self.setting else ""
        return Reference(setting=setting, digest=transcript.digest, length=len(transcript.entries), new=new)


@dataclass(frozen=True)
class Step:
    """What every call of one step has in common."""

    agent: Agent
    spec: Spec
    scope: Scope
    message: str
    share: Allowance
    """What each connected agent or step topic of the step may spend."""

    @property
    def private(self) -> list[str]:
        return [*self.spec.private, *self.agent.private]

    def narrowed(self, spent: Usage) -> "Step":
        """For a call made by a step topic that has already spent some of its share."""
        return replace(self, share=self.share.share(spent.replace(steps=spent.steps - 1), 1))
