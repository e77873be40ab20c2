"""The one interface that both planners sit behind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..core.catalog import Catalog
from ..core.privacy import Mask
from ..core.protocol import Planned
from ..core.requests import User
from ..core.spec import Spec
from ..core.transcript import Call, Transcript
from ..core.wire import Values


@dataclass(frozen=True)
class View:
    """All that a planner may use for one step."""

    spec: Spec
    transcript: Transcript
    """As recorded. Whatever of it goes to a model must first pass through `mask`."""
    mask: Mask
    user: User
    root: bool
    catalog: Catalog
    """Only for what history leaves out: each choice's examples."""
    next_call: int = 1
    on_text: Callable[[str], None] | None = None
    """If set, the reply is streamed: this is called with the whole text so far."""

    def call(self, index: int, name: str, arguments: Values, broken: str = "") -> Call:
        """The step's call number `index`, from 0, under the ID that the workflow set aside for it."""
        return Call(id=f"c{self.next_call + index}", name=name, arguments=arguments, broken=broken)


class Planner(Protocol):
    async def plan(self, view: View) -> Planned:
        """Chooses calls or a reply, and has no other effect.

        It fills `plan`, `model`, the tokens and cost of `usage`, and, where they apply, `status`, `why` and
        `compaction`. It raises Temporal's ApplicationError for a fault, retryable or not.
        """
        ...
