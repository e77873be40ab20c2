"""What crosses a link to a connected agent. Nothing else does."""

from collections.abc import Collection, Sequence

from . import limits
from .definitions import Callee, Link
from .expressions import fill, names_in
from .privacy import Mask
from .schemas import Value, conform, object_schema
from .transcript import Entry, Said, Transcript, conversation
from .wire import Values

TASK = "task"


def with_defaults(link: Link, remote: bool) -> Link:
    history = link.history if link.history is not None else "none" if remote else "all"
    # A model can paste anything it saw into the task, so without history it does not write one.
    return link.replace(history=history, task=link.task or ("message" if history in ("none", 0) else "model"))


def parameters(link: Link, callee: Callee) -> Values:
    """What the planner fills: the task and the inputs, less whatever code fills."""
    task = {TASK: Value(description="What this agent should do")} if link.task == "model" else {}
    return object_schema(task | {name: v for name, v in callee.inputs.items() if name not in link.inputs})


def arguments(link: Link, callee: Callee, chosen: Values, values: Values) -> Values:
    """The task and the inputs that cross. `values` is what templates see. Raises ToolError."""
    task = (chosen.get(TASK) if link.task == "model" else None) or values["message"]
    crossing = chosen | fill(link.inputs, values) | {TASK: task}
    return conform(crossing, object_schema({TASK: Value(), **callee.inputs}))


def private_inputs(link: Link, inputs: Values, private: Collection[str], mask: Mask) -> list[str]:
    """The inputs that stay private in the child: those bound from a private variable, or holding one."""
    return [
        name
        for name, value in inputs.items()
        if not names_in(link.inputs.get(name)).isdisjoint(private) or mask.value(value) != value
    ]


def earlier_turns(link: Link) -> int | None:
    """How many turns before the current one cross. None stands for all."""
    return {"all": None, "none": 0}[link.history] if isinstance(link.history, str) else link.history


def history(entries: Sequence[Entry], turns: int | None, task: str) -> list[Said]:
    """The conversation that goes along with the task."""
    if turns == 0:
        return []
    said = conversation(entries)
    starts = [index for index, each in enumerate(said) if each.role == "user"]
    if turns is not None and len(starts) > turns + 1:
        said = said[starts[-turns - 1] :]
    if said and said[-1] == Said(role="user", text=task):
        said.pop()
    return said[Transcript().plus(said).cut_point(limits.TRANSCRIPT) :]
