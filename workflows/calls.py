"""One call of any kind: through the gate, past any people that it needs, to a result."""

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError

from ..activities.payloads import MissingKey, pack, unpack
from ..core import limits, outcomes, protocol
from ..core.budget import Usage
from ..core.display import code_span
from ..core.protocol import Block, Called, CallJob, Move, Note, StepJob
from ..core.requests import Settled
from ..core.spec import Offer
from ..core.transcript import Call, Result, Status, merged
from ..core.wire import Values, cut
from . import children, observe
from .encrypted import lacked_key
from .jobs import cause, history_spent, last_heard, never_began
from .state import Step
from .tree import Branch

ATTEMPTS = 3
"""For reads and idempotent writes. Any other write gets one."""
RESENDS = 5
"""For a write that is known not to have begun."""


async def run_call(
    step: Step, branch: Branch, call: Call, variables: Values, refusal: str | None = None, in_topic: bool = False
) -> Result:
    """Always gives a result, and leaves it in history. With a `refusal`, the call is over budget."""
    branch.call, branch.heard, branch.begun = call.id, False, None
    offer = step.spec.by_name.get(call.name)
    if offer is None or (offer.hidden and not in_topic):
        valid = ", ".join(each.name for each in step.spec.choices) or "none"
        return await _decide(step, call, "error", f"There is no {call.name[:100]!r}. Valid names: {valid}.")
    if call.broken:
        return await _decide(step, call, "error", f"The arguments could not be read: {call.broken}")
    if refusal:
        return await _decide(step, call, "over_budget", refusal)

    this = Block(
        id=f"{workflow.info().workflow_id}#{call.id}", why="unknown", tool=offer.target, arguments=call.arguments
    )
    try:
        result = await _through_gate(step, branch, call, offer, variables, this, in_topic)
    except MissingKey:
        raise  # This worker's fault, not the call's. The workflow task fails, and is tried again.
    except Exception as error:
        stop = step.agent.tree.stopped
        why = cause(error)
        if branch.write:
            result = outcomes.unknown(call.id, why + last_heard(error), branch.begun)
        else:
            result = Result(call=call.id, status=stop or "error", text=outcomes.STOPPED[stop] if stop else why)
        result = await _note(step, call, result.replace(usage=branch.worked(ATTEMPTS * offer.timeout)))
    finally:
        branch.write = branch.since = None
        branch.below.clear()
    if offer.topic:
        return result  # It only passes on how its own calls ended.
    if branch.begun and result.status not in ("ok", "unknown"):
        why = f"the call then ended as {result.status}. The task may still be open."
        result = await _note(step, call, outcomes.unknown(call.id, why, branch.begun))
    if result.status == "unknown":
        step.agent.tree.block([this])
    return result


async def _through_gate(
    step: Step, branch: Branch, call: Call, offer: Offer, variables: Values, this: Block, in_topic: bool
) -> Result:
    agent = step.agent
    write = this if offer.effect != "read" else None
    local = offer.inline or call.quick
    settled: list[Settled] = []
    resent = 0
    while len(settled) < limits.REQUESTS_PER_CALL:
        job = CallJob(
            agent=agent.name,
            scope=step.scope,
            call=call,
            run=workflow.info().original_execution_run_id if offer.effect == "write" else "",
            once=offer.effect == "write",
            variables=variables,
            private=step.private,
            message=step.message if offer.kind == "agent" else "",
            context=None if local or offer.kind in ("tool", "knowledge") else agent.last_seen(),
            wants_data=in_topic,
            blocks=[each for each in agent.tree.blocks.values() if each.tool == offer.target],
            settled=settled,
        )
        packed = pack(job)
        if not local:
            await agent.jobs.room_for(len(packed.payload.data))
        if stop := agent.tree.stopped:
            return await _decide(step, call, stop, outcomes.STOPPED[stop])
        if over := history_spent():
            return await _decide(step, call, "over_budget", outcomes.out_of(over))
        branch.write, branch.since = write, workflow.time()
        try:
            called = unpack(Called, await _call_activity(step, offer, job, packed, local))
        except ActivityError as error:
            if job.once and never_began(error) and resent < RESENDS:
                resent += 1
            elif not await lacked_key(error):
                raise
            branch.write = None
            continue
        branch.write = branch.since = None

        if called.not_quick:
            local = False
            continue
        if called.result:
            agent.returned.add(call.id)
            return called.result
        branch.begun = (called.request and called.request.resume) or branch.begun
        if stop := agent.tree.stopped:
            return await _decide(step, call, stop, outcomes.STOPPED[stop])
        if called.steps:
            return await _run_steps(step, branch, call, offer, called.steps.inputs, variables)
        if called.delegation:
            return await children.delegate(step, branch, call, called.delegation)
        if called.native:
            branch.write = write
            attempts = 1 if job.once else ATTEMPTS
            return await children.run_native(step, branch, call, called.native, attempts, in_topic)

        assert called.request
        settled.append(await children.ask(step, branch, called.request))
        if settled[-1].ending == "withdrawn" and agent.tree.stopped:
            continue  # The result is that of the stop: withdrawn, or cancelled.
        if result := outcomes.declined(call.id, settled[-1]):
            if result.status in ("rejected", "expired") and not branch.begun:
                agent.tree.block([this.replace(why="rejected")])
            return await _note(step, call, result)
    return await _decide(step, call, "error", f"Gave up after {len(settled)} requests for one call.")


async def _call_activity(step: Step, offer: Offer, job: CallJob, packed: RawValue, local: bool) -> RawValue:
    jobs, write = step.agent.jobs, offer.effect != "read"
    summary = f"{_VERBS[offer.kind]} {code_span(offer.name)}"
    # The activity keeps to the tool's own timeout. It may first have to start an MCP server.
    timeout = offer.timeout + 40
    if local:
        return await jobs.inline(protocol.CALL, job, summary, timeout)
    running = jobs.start(protocol.CALL, packed, summary, timeout, 1 if job.once else ATTEMPTS, patient=write)
    return await step.agent.tree.until_stopped(running, write)


async def _run_steps(step: Step, branch: Branch, call: Call, offer: Offer, inputs: Values, variables: Values) -> Result:
    """A step topic plans its own calls, and each passes the same gate as any other."""
    assert offer.topic
    agent, usage = step.agent, Usage()
    changes: Values = {}
    move: Move | None = None
    last: Result | None = None
    while True:
        agent.take_calls(1)
        job = StepJob(
            name=offer.name,
            topic=offer.topic,
            call=call.id,
            next_call=f"c{agent.counters.calls}",
            user=step.scope.user,
            message=step.message,
            inputs=inputs,
            variables=merged(variables, changes),
            private=step.private,
            cursor=move and move.cursor,
            last=last,
        )
        move = unpack(Move, await agent.jobs.inline(protocol.STEP, job, f"Steps of {code_span(offer.name)}"))
        changes |= move.variables
        if move.call is None:
            assert move.result
            result = move.result.replace(usage=usage, variables=changes)
            return await children.keep(step, result, merged(variables, changes))
        over = step.share.spent(usage)
        usage += Usage(steps=1)
        rest = step.narrowed(usage)
        running = run_call(rest, branch, move.call, merged(variables, changes), over and outcomes.out_of(over), True)
        last = await observe.call(running, step, branch, move.call, call.id)
        usage += last.usage
        changes |= last.variables


async def _decide(step: Step, call: Call, status: Status, text: str) -> Result:
    return await _note(step, call, Result(call=call.id, status=status, text=cut(text, limits.PREVIEW)))


async def _note(step: Step, call: Call, result: Result) -> Result:
    step.agent.returned.discard(call.id)
    await step.agent.jobs.note(Note(result=result), f"{code_span(call.name)}: {result.status}")
    return result


_VERBS = {"tool": "Tool", "topic": "Topic", "knowledge": "Search", "agent": "Gate for", "builtin": "Builtin"}
