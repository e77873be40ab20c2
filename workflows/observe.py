"""Times the parts of a turn for logs, metrics and traces.

Each function wraps an awaitable, and hands it back untouched if nobody is listening. None makes a command or
changes a decision, and a replay reports nothing.
"""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from ..activities.observations import UNKNOWN, Observation, Place, projects, publish, wanted
from ..activities.payloads import unpack
from ..core.protocol import Caller, Planned, Report, Scope
from ..core.requests import Request, Settled
from ..core.spec import PROMPT
from ..core.transcript import Call, Result
from .state import Agent, Step
from .tree import Branch

T = TypeVar("T")
P = ParamSpec("P")


def _if_wanted(
    watch: Callable[Concatenate[Awaitable[T], P], Awaitable[T]],
) -> Callable[Concatenate[Awaitable[T], P], Awaitable[T]]:
    @functools.wraps(watch)
    def wrap(work: Awaitable[T], /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return watch(work, *args, **kwargs) if wanted() else work

    return wrap


@_if_wanted
async def turn(work: Awaitable[Report], agent: Agent, scope: Scope, caller: Caller | None = None) -> Report:
    start, asked = workflow.time(), agent.tree.asked
    report = await work
    within = caller and Place(scope, caller.workflow_id, caller.call)
    seen = Observation("turn", _place(scope), within, _name(agent), report.status, start, workflow.time())
    _tell(replace(seen, usage=report.usage, waited=agent.tree.asked > asked))
    return report


@_if_wanted
async def plan(work: Awaitable[Planned], agent: Agent, scope: Scope, number: int) -> Planned:
    def ended(planned: Planned) -> Planned:
        place = _place(scope, f"plan-{number}")
        seen = Observation("model", place, _place(scope), _name(agent), planned.status, start, workflow.time())
        _tell(replace(seen, name=planned.model or (agent.spec.planner if agent.spec else UNKNOWN), usage=planned.usage))
        return planned

    start = workflow.time()
    try:
        planned = await work
    except FailureError:
        ended(Planned(status=agent.tree.stopped or "error"))
        raise
    # An agent that was not admitted asked no model.
    return planned if planned.status == "denied" else ended(planned)


@_if_wanted
async def call(work: Awaitable[Result], step: Step, branch: Branch, chosen: Call, topic_call: str = "") -> Result:
    start, asked = workflow.time(), branch.asked
    result = await work
    step.agent.tree.asked += branch.asked - asked
    offers, place = step.spec.by_name, _place(step.scope, chosen.id)
    name, kind = (offer.name, offer.kind) if (offer := offers.get(chosen.name)) else (UNKNOWN, UNKNOWN)
    event = "delegation" if kind == "agent" else "call"
    within = _place(step.scope, topic_call)
    seen = Observation(event, place, within, step.spec.agent, result.status, start, workflow.time(), name, kind)

    # Only a prompt's usage is its own. Any other result sums what was already reported below it.
    has_steps = bool(offer and offer.topic and offer.topic.steps is not None)
    prompted = offers.get(str(chosen.arguments.get("topic"))) if name == PROMPT else offer
    topic = prompted and prompted.topic
    if topic and topic.model and result.usage.tokens and not has_steps:
        asking = _place(step.scope, f"{chosen.id}-prompt")
        _tell(replace(seen, event="model", place=asking, within=place, name=topic.model.name, usage=result.usage))
    _tell(replace(seen, waited=branch.asked > asked, passed_on=has_steps))
    return result


@_if_wanted
async def request(work: Awaitable[RawValue], step: Step, branch: Branch, asked: Request) -> RawValue:
    assert branch.request
    branch.asked += 1
    subject, since = asked.subject, branch.request.since
    place, within = Place(step.scope, branch.request.id), _place(step.scope, branch.call)
    seen = Observation("request_opened", place, within, step.spec.agent, "open", since, since, subject.tool, asked.kind)
    # An approval under `also_when` is within authority, and gives another reason.
    beyond = asked.kind == "approval" and f" not hold {subject.permission}" in asked.why
    _tell(replace(seen, escalates=subject.permission if beyond else ""))
    try:
        settled = await work
    except FailureError:
        _tell(replace(seen, event="request", status=step.agent.tree.stopped or "error", end=workflow.time()))
        raise
    _tell(replace(seen, event="request", status=unpack(Settled, settled).ending, end=workflow.time()))
    return settled


def _tell(seen: Observation) -> None:
    if not workflow.unsafe.is_replaying():
        publish(seen)


def _place(scope: Scope, part: str = "") -> Place:
    return Place(scope, workflow.info().workflow_id, part)


def _name(agent: Agent) -> str:
    """Until a plan has admitted the agent, its name is only what some caller sent."""
    if agent.spec:
        return agent.spec.agent
    if project := projects.get(workflow.info().task_queue):
        name = agent.name or project.last.entries[0]
        return name if name in project.last.agents else UNKNOWN
    return UNKNOWN
