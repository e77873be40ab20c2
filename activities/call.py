"""`retinue.call`: checks a call's arguments, passes the gate, and only then acts."""

import asyncio
import logging
import time
import traceback
from datetime import UTC, datetime

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ..core import limits, outcomes
from ..core.catalog import Catalog
from ..core.errors import ToolError
from ..core.gate import Gate
from ..core.privacy import Mask
from ..core.protocol import Called, CallJob
from ..core.requests import Request
from ..core.tools import Tool
from ..core.transcript import Result
from ..core.wire import cut
from .actions import Action, Outcome, action_for
from .defining import Pulse
from .observations import begin
from .plan import QUICK_AFTER
from .resources import Resources

QUICK = 0.02
"""Seconds within which a read counts as having returned at once."""
QUICK_AT_MOST = 1.0

log = logging.getLogger("retinue")


async def call(resources: Resources, job: CallJob) -> Called:
    started = time.monotonic()
    begin(job.scope, job.call.id)
    catalog = await resources.catalog()
    private = [*job.private, *(catalog.private(job.agent) if job.agent in catalog.agents else [])]
    job = job.replace(private=private)
    outcome = await _gated(resources, catalog, job)
    if isinstance(outcome, Request):
        return Called(request=outcome)
    if not isinstance(outcome, Result):
        return outcome
    usage = outcome.usage.replace(seconds=round(time.monotonic() - started, 3))
    mask = Mask(private, [job.variables, outcome.variables])
    result = await resources.results.fit(outcome.replace(usage=usage), mask)
    resources.memory.keep_entry(result)
    return Called(result=result)


async def _gated(resources: Resources, catalog: Catalog, job: CallJob) -> Outcome:
    info, call_id, name = activity.info(), job.call.id, job.call.name
    choice = catalog.choices.get(job.agent, {}).get(name)
    if choice is None:
        return Result(call=call_id, status="denied", text=f"Denied: {job.agent} no longer lists {name}.")
    try:
        action = await action_for(resources, catalog, job, choice)
    except ToolError as error:
        return Result(call=call_id, status="error", text=str(error))
    try:
        arguments = action.check(job.call.arguments)
    except ToolError as error:
        return Result(call=call_id, status="error", text=f"The arguments of {name} do not fit: {error}")

    reset = info.workflow_run_id if job.run and job.run != info.workflow_run_id else job.scope.reset
    gate = Gate(
        catalog=catalog,
        job=job,
        choice=choice,
        arguments=arguments,
        mask=Mask(job.private, [job.variables]),
        namespace=info.namespace,
        workflow_id=info.workflow_id or "",
        reset=reset or "",
        now=datetime.now(UTC),
    )
    effect = choice.offer.effect
    if verdict := gate.check(action.check):
        if isinstance(verdict, Result) and effect != "read" and info.attempt > 1:
            return outcomes.unknown(call_id, f"an earlier attempt was cut short. {verdict.text}")
        return verdict

    if job.call.quick and info.is_local:
        return await _quickly(resources, action, gate)
    started = time.monotonic()
    try:
        if job.once and not choice.offer.inline:
            await Pulse.current.get().claim()
            started = time.monotonic()
        async with asyncio.timeout(choice.offer.timeout):
            outcome = await action.run(gate)
        _timed(resources, action, gate, time.monotonic() - started)
        return outcome
    except ToolError as error:
        if effect != "read" and info.attempt > 1:
            return outcomes.unknown(call_id, f"an earlier attempt was cut short. {error}")
        return Result(call=call_id, status="error", text=str(error))
    except (Exception, SystemExit) as error:
        if isinstance(error, ApplicationError) and not isinstance(choice.source, Tool) and effect == "read":
            raise  # A model's fault already says whether and when to try again.
        timed_out = time.monotonic() - started >= choice.offer.timeout
        why = f"no answer in {choice.offer.timeout:g} s" if timed_out else f"{type(error).__name__}: {error}"
        why = cut(gate.mask.text(why), limits.PREVIEW)
        # The message is left to history, where the codec covers it: it may hold a user's data.
        frames = "".join(traceback.format_tb(error.__traceback__)[2:])
        log.warning("%s raised %s in attempt %d\n%s", name, type(error).__name__, info.attempt, frames)
        if effect == "write":
            return outcomes.unknown(call_id, why)
        raise ApplicationError(f"{name} failed: {why}", category=ApplicationErrorCategory.BENIGN) from None


async def _quickly(resources: Resources, action: Action, gate: Gate) -> Outcome:
    """Runs an open read as a local activity, which cannot be cancelled and whose attempts nobody counts.

    So at any trouble, and on a worker that has not itself seen it to be quick, it goes to a regular activity.
    """
    key, started = (gate.job.agent, gate.job.call.name), time.monotonic()
    if resources.quick.get(key, 0) >= QUICK_AFTER:
        try:
            async with asyncio.timeout(QUICK_AT_MOST):
                outcome = await action.run(gate)
            _timed(resources, action, gate, time.monotonic() - started)
            return outcome
        except ToolError as error:
            return Result(call=gate.job.call.id, status="error", text=str(error))
        except (Exception, SystemExit):
            resources.quick.pop(key, None)
    return Called(not_quick=True)


def _timed(resources: Resources, action: Action, gate: Gate, seconds: float) -> None:
    if action.harmless and not (gate.choice.permission or gate.choice.confirm):
        key = gate.job.agent, gate.job.call.name
        resources.quick[key] = resources.quick.get(key, 0) + 1 if seconds < QUICK else 0
