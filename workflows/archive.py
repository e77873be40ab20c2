"""`retinue.archive`: one export, started by the project's schedule."""

from temporalio import workflow
from temporalio.common import RawValue

from ..activities.payloads import pack
from ..core import protocol
from ..core.wire import Wire
from .jobs import Jobs


@workflow.defn(name=protocol.ARCHIVE, sandboxed=False)
class ArchiveWorkflow:
    @workflow.run
    async def run(self) -> RawValue:
        # Each attempt keeps the records that it wrote, so a long first export needs no long timeout.
        return await Jobs().start(protocol.EXPORT, pack(Wire()), "Copy closed runs to the archive", 3600, attempts=5)
