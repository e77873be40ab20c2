"""Every activity that a worker registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio import activity

from ..core import protocol, steps
from ..core.privacy import Mask
from ..core.protocol import CallJob, JudgeJob, KeepJob, Move, Note, PlanJob, Remains, StepJob
from ..core.requests import Opened
from ..core.transcript import Result
from ..core.wire import Wire
from .archive_schedule import scheduled_export
from .call import call
from .defining import define
from .people import announce, judge
from .plan import plan
from .resources import Resources
from .salvage import salvage


def activities(resources: Resources) -> list[Callable[..., Any]]:
    async def step(job: StepJob) -> Move:
        return await resources.in_thread(steps.advance, job)

    async def keep(job: KeepJob) -> Result:
        return await resources.results.fit(job.result, Mask(job.private, [job.private]))

    async def note(note: Note) -> Note:
        return note

    async def remains(job: Remains) -> Remains:
        return Remains(blocks=[each for child in job.children for each in await salvage(activity.client(), child)])

    return [
        define(protocol.PLAN, PlanJob, partial(plan, resources)),
        define(protocol.CALL, CallJob, partial(call, resources)),
        define(protocol.STEP, StepJob, step),
        define(protocol.KEEP, KeepJob, keep),
        define(protocol.NOTE, Note, note),
        define(protocol.JUDGE, JudgeJob, partial(judge, resources)),
        define(protocol.ANNOUNCE, Opened, partial(announce, resources)),
        define(protocol.SALVAGE, Remains, remains),
        define(protocol.EXPORT, Wire, partial(scheduled_export, resources)),
    ]
