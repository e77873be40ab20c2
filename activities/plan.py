"""`retinue.plan`: one step of planning. A turn's first step also admits the agent and takes its spec."""

import time
from dataclasses import replace

from temporalio import activity

from ..core import limits, protocol
from ..core.catalog import Catalog
from ..core.definitions import valid_name
from ..core.errors import ToolError, suggest
from ..core.privacy import Mask
from ..core.protocol import Opening, PlanJob, Planned, Setting
from ..core.schemas import conform, object_schema
from ..core.spec import Spec
from ..core.transcript import Plan, Transcript
from ..core.wire import Values
from .defining import Pulse
from .observations import begin
from .planning import View
from .resources import Resources

QUICK_AFTER = 2
"""How many quick calls in a row let an open read run as a local activity."""


async def plan(resources: Resources, job: PlanJob) -> Planned:
    started = time.monotonic()
    catalog, memory = await resources.catalog(), resources.memory
    transcript = await memory.transcript(job.context)
    typed: Values = {}
    if opening := job.opening:
        begin(opening.scope)
        agent = opening.agent or catalog.entries[0]
        if why := await _refusal(catalog, agent, opening):
            return Planned(status="denied", why=why)
        setting = Setting(spec=await resources.spec(catalog, agent), scope=opening.scope, private=opening.private)
        memory.keep_setting(setting)
        try:
            typed = _typed_inputs(setting.spec, transcript.variables)
        except ToolError as error:
            return Planned(status="error", why=f"The inputs of {agent} do not fit: {error}.")
    else:
        setting = await memory.setting(job.context)
        begin(setting.scope)

    spec = setting.spec
    known = replace(transcript, variables=transcript.variables | typed) if typed else transcript
    view = view_of(catalog, setting, known, job.next_call)
    if setting.scope.stream and view.root:
        view = replace(view, on_text=Pulse.current.get().show)
    planned = await (resources.models if spec.model else resources.local_planner).plan(view)

    chosen = planned.plan.replace(variables=typed) if typed else planned.plan
    if len(chosen.calls) == 1 and resources.quick.get((spec.agent, chosen.calls[0].name), 0) >= QUICK_AFTER:
        chosen = chosen.replace(calls=[chosen.calls[0].replace(quick=True)])
    if len(chosen.encode()) > limits.PLAN or len(chosen.calls) > limits.CALLS_PER_STEP:
        why = f"The model's reply is over {limits.PLAN // limits.KB} KB or {limits.CALLS_PER_STEP} calls."
        planned, chosen = planned.replace(status="cut", why=why), Plan()
    memory.keep_entry(chosen)
    if planned.compaction:
        memory.keep_transcript(transcript.summarised(planned.compaction.count, planned.compaction.summary))
    return planned.replace(
        plan=chosen,
        model="" if planned.model == spec.planner else planned.model,
        spec=spec if opening and spec.digest != opening.spec else None,
        usage=planned.usage.replace(seconds=round(time.monotonic() - started, 3)),
    )


def view_of(catalog: Catalog, setting: Setting, transcript: Transcript, next_call: int = 1) -> View:
    spec, scope = setting.spec, setting.scope
    # Every value that a private variable ever had stays masked.
    mask = Mask([*spec.private, *setting.private], (entry.variables for entry in transcript.entries if entry.variables))
    return View(spec, transcript, mask, scope.user, not scope.callers, catalog, next_call)


async def _refusal(catalog: Catalog, agent: str, opening: Opening) -> str | None:
    info = activity.info()
    if agent not in catalog.agents:
        return f"There is no agent {agent[:80]!r} on {info.task_queue}. {suggest(agent, catalog.entries)}"
    if catalog.queue_of(agent) != info.task_queue:
        return f"{agent} runs on the task queue {catalog.queue_of(agent)}, not {info.task_queue}."
    if catalog.link(agent) in opening.scope.callers:
        return (
            f"Agents may not call each other in a cycle: {' → '.join([*opening.scope.callers, catalog.link(agent)])}."
        )
    if opening.scope.callers:
        return None
    if agent not in catalog.entries:
        return f"Users may not address {agent}. Choose from: {', '.join(catalog.entries)}."
    if opening.parent:
        return await _dropped_chain(opening.parent)
    try:
        valid_name(opening.scope.session, limits.SESSION_ID)
    except ValueError as error:
        return f"The session ID {error}."
    return None


async def _dropped_chain(ancestor: str | None) -> str | None:
    """A workflow that an agent called must not start a root, which would shed the chain."""
    while ancestor:
        described = await activity.client().get_workflow_handle(ancestor).describe()
        if described.workflow_type == protocol.AGENT:
            return f"This agent was started below {ancestor} without its chain. Pass `caller=current_caller()` on."
        ancestor = described.parent_id
    return None


def _typed_inputs(spec: Spec, variables: Values) -> Values:
    """The inputs that change when defaults are filled in and text is read as its type."""
    given = {name: variables[name] for name in spec.inputs if name in variables}
    typed = conform(given, object_schema(spec.inputs)) if spec.inputs else {}
    return {name: value for name, value in typed.items() if value != given.get(name)}
