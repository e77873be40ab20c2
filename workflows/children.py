"""What a call may start once the gate has spoken: a request, a connected agent, or the user's own work."""

from datetime import timedelta
from typing import Any

from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError, TimeoutError, TimeoutType

from ..activities.payloads import pack, plain, unpack
from ..core import handover, limits, outcomes, protocol
from ..core.budget import together
from ..core.display import code_span
from ..core.protocol import Caller, Delegation, KeepJob, Memo, Native, Note, Open, Remains, Report, Start
from ..core.requests import Request, Settled
from ..core.transcript import Call, Result
from ..core.wire import Values, as_text, cut
from . import observe
from . import request as request_workflow
from .jobs import cause
from .state import Step
from .tree import Branch

Child = workflow.ChildWorkflowHandle[Any, RawValue]


async def ask(step: Step, branch: Branch, request: Request) -> Settled:
    """Opens a request, and waits for as long as it is open."""
    scope, request_id = step.scope, step.agent.child_id("request")
    root_queue = request.subject.chain[0].rpartition("/")[0]
    memo = Memo(user=scope.user.name, agent=step.agent.name, task_queue=root_queue)
    child = await _start(
        step,
        protocol.REQUEST,
        request_id,
        [pack(request)],
        memo={protocol.MEMO: pack(memo)},
        static_summary=request_workflow.summary(request),
        static_details=request_workflow.details(request, request_id),
    )
    branch.request = Open(id=request_id, kind=request.kind, since=workflow.time())
    try:
        return unpack(Settled, await observe.request(step.agent.tree.until_stopped(child), step, branch, request))
    finally:
        branch.request = None


async def delegate(step: Step, branch: Branch, call: Call, cleared: Delegation) -> Result:
    """Runs a connected agent as a child workflow. It gets `Start` and nothing else."""
    agent, tree = step.agent, step.agent.tree
    start = Start(
        agent=call.name,
        task=cleared.task,
        history=handover.history(agent.transcript.entries, cleared.turns, cleared.task),
        inputs=cleared.inputs,
        private=cleared.private,
        caller=_caller(step, call, greet=cleared.start_within is not None),
    )
    if step.share.depth < 1:
        result = Result(call=call.id, status="over_budget", text=outcomes.out_of("depth of agents"))
        return await keep(step, result)
    summary = f"{code_span(call.name)}, called by {code_span(agent.name)}"
    child_id = agent.child_id(call.name)
    child = await _start(
        step, protocol.AGENT, child_id, [pack(start)], task_queue=cleared.task_queue, static_summary=summary
    )
    tree.adopt(branch, child_id)
    if cleared.start_within and not await _answers(step, branch, child, cleared.start_within):
        why = f"No worker on the task queue {cleared.task_queue} took the call in {cleared.start_within:g} s."
        return await keep(step, Result(call=call.id, status=tree.stopped or "error", text=why))
    try:
        report = unpack(Report, await child)
    except FailureError as error:
        report = Report(status="error", text=f"{call.name} did not finish: {cause(error)}")
        report = report.replace(blocks=await _salvage(step, child_id))
        await agent.jobs.note(Note(result=outcomes.reported(call.id, report)), f"{code_span(call.name)} did not finish")
    tree.block(report.blocks)
    result = outcomes.reported(call.id, report)
    if len(result.text.encode()) > limits.RESULT:
        return await keep(step, result)
    return result


async def run_native(step: Step, branch: Branch, call: Call, native: Native, attempts: int, in_topic: bool) -> Result:
    """Runs one of the user's activities or workflows as a tool."""
    timeout = timedelta(seconds=native.timeout) if native.timeout else None
    retries = RetryPolicy(maximum_attempts=attempts, non_retryable_error_types=["ToolError"])
    summary = f"Tool {code_span(call.name)}"
    if native.activity:
        branch.since = workflow.time()
        running = workflow.start_activity(
            native.activity,
            args=native.values,
            result_type=RawValue,
            activity_id=call.id,
            task_queue=native.task_queue,
            schedule_to_start_timeout=timeout if native.task_queue else None,
            start_to_close_timeout=timeout,
            retry_policy=retries,
            summary=summary,
        )
    else:
        running = await _start(
            step,
            native.workflow,
            step.agent.child_id(call.name),
            native.values,
            task_queue=native.task_queue,
            execution_timeout=timeout,
            memo={protocol.CALLER_MEMO: pack(_caller(step, call, greet=True))},
            static_summary=summary,
        )
    try:
        # A workflow may have agents below it, which a withdrawal reaches by signal.
        raw: RawValue | None = await step.agent.tree.until_stopped(running, bool(branch.write or native.workflow))
        value = _value(raw)
        result = Result(call=call.id, text=cut(as_text(value), limits.PLAN), data=value if in_topic else None)
    except FailureError as error:
        failure = error.__cause__
        declined = isinstance(failure, ApplicationError) and failure.type == "ToolError"
        unserved = isinstance(failure, TimeoutError) and failure.type == TimeoutType.SCHEDULE_TO_START
        if not (declined or (unserved and attempts == 1)):
            raise
        result = Result(call=call.id, status="error", text=cause(error))
    branch.write = None
    usage = together(
        [branch.worked(attempts * (native.timeout or 0)), *(each.usage for each in branch.below.values() if each.usage)]
    )
    return await keep(step, result.replace(usage=usage))


async def keep(step: Step, result: Result, variables: Values | None = None) -> Result:
    """Masks a result that `retinue.call` did not make, stores it if it is long, and puts it in history."""
    known = step.agent.transcript.variables if variables is None else variables
    job = KeepJob(result=result, private={n: known[n] for n in step.private if n in known})
    return unpack(Result, await step.agent.jobs.inline(protocol.KEEP, job, f"Result of {result.call}"))


def _caller(step: Step, call: Call, greet: bool) -> Caller:
    info, scope = workflow.info(), step.scope
    reset = info.run_id if info.run_id != info.original_execution_run_id else scope.reset
    return Caller(
        workflow_id=info.workflow_id,
        call=call.id,
        scope=scope.replace(callers=[*scope.callers, f"{info.task_queue}/{step.agent.name}"], reset=reset),
        allowance=step.share.replace(depth=step.share.depth - 1),
        greet=greet,
        blocks=list(step.agent.tree.blocks.values()),
    )


async def _start(step: Step, name: str, child_id: str, args: list[Any], **options: Any) -> Child:
    # An agent's ID must leave room for its requests' IDs.
    if len(child_id) > limits.WORKFLOW_ID - (0 if name == protocol.REQUEST else len("/request-99999")):
        raise ApplicationError(f"Its workflow ID would pass {limits.WORKFLOW_ID} characters. Use shorter names.")
    await step.agent.jobs.room_for(sum(len(each.payload.data) for each in args if isinstance(each, RawValue)))
    return await workflow.start_child_workflow(
        name,
        args=args,
        id=child_id,
        result_type=RawValue,
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        **options,
    )


async def _answers(step: Step, branch: Branch, child: Child, seconds: float) -> bool:
    """Whether a worker on another queue takes up the child in time. If not, it is cancelled before it acts."""
    timer = step.agent.tree.spawn(workflow.sleep(seconds, summary="Wait for a worker to take the call"))
    await workflow.wait_condition(lambda: branch.heard or child.done() or timer.done())
    timer.cancel()
    if branch.heard or child.done():
        return True
    child.cancel()
    return False


async def _salvage(step: Step, child_id: str) -> list[protocol.Block]:
    """A child that was terminated sends no report, so its unknown writes are read from its history."""
    summary = f"Find the writes that {code_span(child_id)} left"
    return unpack(Remains, await step.agent.jobs.run(protocol.SALVAGE, Remains(children=[child_id]), summary)).blocks


def _value(raw: RawValue | None) -> Any:
    if raw is None or not raw.payload.data:
        return "Done."
    is_json = plain(raw).metadata["encoding"].startswith(b"json/")
    return from_json(raw.payload.data) if is_json else raw.payload.data.decode(errors="replace")
