"""`retinue.request`: one wait on a person. It judges nothing itself; an activity judges each signal."""

import asyncio
import contextlib
import shlex
from collections.abc import Sequence

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from ..activities.payloads import pack, unpack
from ..core import limits, protocol
from ..core.display import code_block, code_span, describe_request, signature
from ..core.protocol import Judged, JudgeJob, Signal
from ..core.requests import Ending, Judgement, Opened, Request, Settled
from .encrypted import Signals
from .jobs import Jobs


@workflow.defn(name=protocol.REQUEST, sandboxed=False)
class RequestWorkflow:
    def __init__(self) -> None:
        self._jobs = Jobs()
        self._unjudged: list[Signal] = []
        self._signals = Signals()
        self._received = 0
        self._counted: list[Judgement] = []

    @workflow.signal(dynamic=True)
    def receive(self, name: str, args: Sequence[RawValue]) -> None:
        """Takes any signal as it comes, so that a malformed one is refused and audited like any other."""
        self._received += 1
        args = args if self._signals.readable(args) else []
        limit = 2 * limits.MESSAGE if name == protocol.ANSWER else limits.SIGNAL
        data = args[0].payload.data if len(args) == 1 and len(args[0].payload.data) <= limit else b""
        self._unjudged.append(Signal(name=name[:100], data=data.decode(errors="replace")))

    @workflow.run
    async def run(self, raw: RawValue) -> RawValue:
        info = workflow.info()
        opened = Opened(
            id=info.workflow_id, run_id=info.run_id, time=info.workflow_start_time, request=unpack(Request, raw)
        )
        announcing = asyncio.create_task(self._announce(opened))
        try:
            ending, text = await self._wait(opened)
        except (asyncio.CancelledError, FailureError):
            if workflow.cancellation_reason() is None:
                raise
            ending, text = "withdrawn", ""
        announcing.cancel()
        decisions = [each.decision for each in self._counted if each.decision]
        by = [each.by for each in self._counted]
        return pack(Settled(ending=ending, opened=opened, by=by, text=text, decisions=decisions))

    async def _wait(self, opened: Opened) -> tuple[Ending, str]:
        left = opened.time.timestamp() + opened.request.expires - workflow.time()
        expiry = asyncio.create_task(workflow.sleep(max(left, 0.001), summary="Expiry"))
        while True:
            await workflow.wait_condition(lambda: bool(self._unjudged) or expiry.done())
            if not self._unjudged:
                return "expired", ""
            if self._received - len(self._unjudged) >= limits.SIGNALS_PER_REQUEST:
                return "error", f"It was sent over {limits.SIGNALS_PER_REQUEST} signals."
            earlier = [each.decision for each in self._counted if each.decision]
            job = JudgeJob(opened=opened, counted=earlier, signals=self._batch())
            judged = unpack(Judged, await self._jobs.run(protocol.JUDGE, job, "Verify what was sent", attempts=20))
            for judgement in (each for each in judged.judgements if each.counted):
                self._counted.append(judgement)
                if judgement.ends == "answered" and judgement.answer:
                    return judgement.ends, judgement.answer.text
                if judgement.ends:
                    return judgement.ends, judgement.decision.reason if judgement.decision else ""

    def _batch(self) -> list[Signal]:
        batch = [self._unjudged.pop(0)]
        room = limits.MESSAGE - len(batch[0].data)
        while self._unjudged and len(batch) < 100 and (room := room - len(self._unjudged[0].data)) > 0:
            batch.append(self._unjudged.pop(0))
        return batch

    async def _announce(self, opened: Opened) -> None:
        # The request stands whether or not the webhook answers, and history shows a failure.
        if opened.request.announce:
            with contextlib.suppress(FailureError):
                await self._jobs.run(protocol.ANNOUNCE, opened, "Announce to the webhook")


def summary(request: Request) -> str:
    subject = request.subject
    about = request.question or signature(subject.tool, subject.arguments)
    return f"{request.kind.capitalize()} for {code_span(subject.agent, 80)}: {code_span(about, 250)}"


def details(request: Request, request_id: str) -> str:
    """Markdown for the Web UI: what is asked, and how to decide it."""
    quoted = shlex.quote(request_id)
    how = {
        "approval": f"retinue approve {quoted} --key KEY\nretinue reject {quoted} --key KEY --reason TEXT",
        "consent": f"retinue answer {quoted} yes\nretinue answer {quoted} no",
        "question": f"retinue answer {quoted} TEXT",
    }[request.kind]
    # The Web UI cuts off a line that is wider than its panel.
    asked = "\n".join(
        f"{'' if at else label + ':':<11}{text[at : at + 48]}"
        for label, text in describe_request(request)
        for at in range(0, min(len(text), 12_000), 48)
    )
    return f"**Asked**\n\n{code_block(asked, 12_000)}\n\n**To decide it**\n\n{code_block(how, 3000)}"
