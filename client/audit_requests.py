"""Reads the history of one run of `retinue.request`."""

from collections import deque
from datetime import timedelta
from typing import Any

from temporalio.common import RawValue

from ..core import events, limits, protocol
from ..core.decisions import signed_bytes
from ..core.protocol import Judged
from ..core.requests import Judgement, Opened, Request, Settled
from ..core.wire import cut
from .audit_runs import Activity, Place, Run, Unreadable

TOO_LATE = "The request closed before this was judged."


class RequestRun(Run):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._opened: Opened | None = None
        self._unjudged: deque[tuple[Place, Any]] = deque()

    async def begin(self) -> None:
        request = await self.decode(Request, self.started.input)
        subject = request.subject
        self.agent = subject.agent
        run_id = self.started.original_execution_run_id
        self._opened = Opened(id=self.workflow_id, run_id=run_id, time=self.now, request=request)
        event = events.Request(
            **self.here,
            request=request.kind,
            caller=subject.call,
            chain=subject.chain,
            user=subject.user.name,
            tool=subject.tool,
            permission=subject.permission,
            arguments=subject.arguments,
            variables=subject.variables,
            why=request.why,
            question=request.question,
            by=request.by,
            quorum=request.quorum,
            expires=self.now + timedelta(seconds=request.expires),
            as_signed=request.model_dump(mode="json", exclude_defaults=True),
        )
        self.items.append(event)

    async def on_signal(self, signal: Any) -> None:
        self._unjudged.append((self.here, signal))

    async def activity_ended(self, activity: Activity, result: Any | None) -> None:
        if activity.name == protocol.ANNOUNCE:
            event = events.Announced(
                **self.here,
                status="error" if result is None else "ok",
                attempts=activity.attempts,
                last_failure=activity.last_failure,
                seconds=self.since(activity.since),
            )
            self.items.append(event)
        elif activity.name == protocol.JUDGE and result is not None and not activity.cancelled:
            for judgement in (await self.decode(Judged, result, self.context_of(activity))).judgements:
                await self._judged(judgement, self._unjudged.popleft()[1])

    async def on_completed(self, completed: Any) -> None:
        settled = await self.decode(Settled, completed.result)
        await self._refuse_the_rest()
        self.items.append(events.Settled(**self.here, ending=settled.ending, by=settled.by, text=settled.text))

    async def finish(self) -> None:
        if self.items and isinstance(self.items[-1], events.Ended):
            await self._refuse_the_rest()
        for place, signal in self._unjudged:
            self.items.append(events.Unjudged(**place, signal=signal.signal_name, text=await self._text(signal)))

    async def _refuse_the_rest(self) -> None:
        while self._unjudged:
            await self._judged(Judgement(note=TOO_LATE), self._unjudged.popleft()[1])

    async def _judged(self, judgement: Judgement, signal: Any) -> None:
        if not self._opened:
            raise Unreadable
        decision, answer, by, note = judgement.decision, judgement.answer, judgement.by, judgement.note
        proof = decision and events.Signature(
            key=decision.key,
            signature=decision.signature,
            signed=signed_bytes(self.client.namespace, self._opened, decision).decode(),
        )
        if judgement.counted and decision and proof:
            verdict, reason = decision.verdict, decision.reason
            event = events.Decision(**self.here, verdict=verdict, by=by, reason=reason, note=note, proof=proof)
        elif judgement.counted and answer:
            event = events.Answer(**self.here, by=by, text=answer.text, message=answer.message)
        else:
            event = events.Refused(
                **self.here,
                why=note,
                by=by,
                signal=signal.signal_name,
                text=await self._text(signal),
                message=answer.message if answer else "",
                proof=proof,
            )
        self.items.append(event)

    async def _text(self, signal: Any) -> str:
        """Anyone may have sent it, in any form."""
        payloads = signal.input.payloads
        try:
            raws = await self.client.data_converter.with_context(self.context).decode(
                payloads, [RawValue] * len(payloads)
            )
        except Exception:
            return ""
        return cut(" ".join(raw.payload.data.decode(errors="replace") for raw in raws), limits.SIGNAL)
