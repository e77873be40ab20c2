"""The agent loop: plan, run the chosen calls side by side, and plan again until there is a reply."""

import asyncio
from functools import partial

from temporalio import workflow
from temporalio.exceptions import FailureError

from ..activities.payloads import MissingKey, pack, unpack
from ..core import limits, protocol
from ..core.budget import Allowance, Usage, together
from ..core.catalog import patience
from ..core.display import code_span
from ..core.outcomes import STOPPED, out_of, unknown_notice
from ..core.protocol import Note, Opening, PlanJob, Planned, Report, Scope, Setting
from ..core.spec import FINISH, Spec
from ..core.transcript import Call, Citation, Result, Said, Status, merged
from ..core.wire import Values, cut, size
from . import observe
from .calls import run_call
from .encrypted import with_key
from .jobs import cause, history_spent
from .state import Agent, Step

PLAN_ATTEMPTS = 5
FIRST_PLAN_TIMEOUT = 3600
"""Before the spec is known. The activity keeps to the model's own timeout."""
REMINDERS = 2


class Turn:
    """One message, handled by one agent. `given` is its caller's allowance, or None at the root."""

    def __init__(
        self, agent: Agent, scope: Scope, message: Said, given: Allowance | None = None, message_id: str = ""
    ) -> None:
        self._agent, self._scope, self._message, self._given = agent, scope, message, given
        self._message_id = message_id
        self._usage, self._plans = Usage(), 0
        self._citations: list[Citation] = []
        self._done: list[str] = []

    async def run(self) -> Report:
        """Never raises: a turn that fails leaves a transcript that the next turn can use."""
        agent = self._agent
        agent.setting = None
        agent.add(self._message)
        try:
            report = await self._loop()
        except FailureError as error:
            report = self._stopped() or self._end("error", cause(error))
        except MissingKey:
            raise  # This worker's fault, not the turn's. The workflow task fails, and is tried again.
        except Exception as error:
            # Left alone, a bug would make Temporal retry this workflow task for ever.
            workflow.logger.exception("A turn failed")
            report = self._end("error", f"A fault in Retinue's workflow: {error!r}")
        if report.status != "ok":
            agent.add(Said(role="note", text=f"That turn ended with no reply. {report.text}"))
        blocks = agent.tree.new_blocks
        if not self._scope.callers and (notice := unknown_notice(blocks)) not in report.text:
            report = report.replace(text=report.text + notice)
        return report.replace(usage=self._usage, citations=self._citations, blocks=blocks)

    async def _loop(self) -> Report:
        agent, allowance, reminders = self._agent, self._given, 0
        while True:
            if report := self._stopped() or self._spent(allowance):
                return report
            planned = await observe.plan(self._plan(), agent, self._scope, self._usage.steps + 1)
            if planned.status != "ok":
                return self._end(planned.status, planned.why)
            assert agent.spec
            spec, plan = agent.spec, planned.plan
            allowance = spec.budget.within(self._given)
            agent.add(plan)

            if not plan.calls:
                if not spec.outputs:
                    return Report(text=plan.text)
                if spec.model is None or (reminders := reminders + 1) > REMINDERS:
                    return self._end("error", f"{spec.agent} ended without its outputs. It said: {plan.text}")
                agent.add(Said(role="note", text=f"Call {FINISH} to give your results."))
                continue

            results = await self._step(spec, plan.calls, allowance)
            # The local planner keeps state only while the message has more for it to do or say.
            unfinished = spec.model is None and plan.opaque
            if not unfinished and (report := self._direct(spec, plan.calls, results)):
                agent.add(Said(role="agent", text=report.text))
                return report

    async def _plan(self) -> Planned:
        agent = self._agent
        opening = None if agent.setting else self._opening()
        job = PlanJob(context=agent.reference(), opening=opening, next_call=agent.counters.calls + 1)
        timeout = 2 * patience(agent.setting.spec.model) if agent.setting else FIRST_PLAN_TIMEOUT
        self._plans += 1
        summary = f"Plan step {self._plans}"
        start = partial(agent.jobs.start, protocol.PLAN, pack(job), summary, timeout, PLAN_ATTEMPTS)
        planned = unpack(Planned, await with_key(lambda: agent.tree.until_stopped(start())))
        self._usage += planned.usage.replace(steps=1)
        agent.take_calls(len(planned.plan.calls))
        if planned.spec:
            agent.spec, agent.name = planned.spec, planned.spec.agent
        if opening and agent.spec:
            agent.setting = Setting(spec=agent.spec, scope=self._scope, private=agent.private)
        if planned.compaction:
            agent.transcript = agent.transcript.summarised(planned.compaction.count, planned.compaction.summary)
        agent.mark_seen()
        return planned

    def _opening(self) -> Opening:
        agent, parent = self._agent, workflow.info().parent
        return Opening(
            agent=agent.name,
            scope=self._scope,
            private=agent.private,
            spec=agent.spec.digest if agent.spec else "",
            message=self._message_id,
            parent=parent.workflow_id if parent and not self._scope.callers else "",
        )

    async def _step(self, spec: Spec, calls: list[Call], allowance: Allowance) -> list[Result]:
        """Runs the calls on the same frozen variables. Each gets a result, recorded in call order."""
        agent = self._agent
        offers = [spec.by_name.get(call.name) for call in calls]
        spenders = sum(bool(offer and (offer.kind == "agent" or offer.topic)) for offer in offers)
        step = Step(agent, spec, self._scope, self._message.text, allowance.share(self._usage, spenders or 1))
        # The last step that the budget allows may still make its calls.
        over = allowance.spent(self._usage.replace(steps=0))
        refusal = out_of(over) if over else None
        if len(calls) > allowance.fan_out:
            refusal = f"None of these calls ran: one step may make at most {allowance.fan_out}."

        async def one(call: Call) -> Result:
            with agent.tree.branch() as branch:
                running = run_call(step, branch, call, agent.transcript.variables, refusal)
                return await observe.call(running, step, branch, call)

        results = await asyncio.gather(*map(one, calls))
        for result, offer in zip(results, offers, strict=True):
            await self._record(result)
            if offer and result.status == "ok" and (offer.effect != "read" or offer.kind == "agent"):
                self._done.append(offer.name)
        self._usage += together([result.usage for result in results])
        return results

    async def _record(self, result: Result) -> None:
        agent = self._agent
        if result.variables and size(merged(agent.transcript.variables, result.variables)) > limits.VARIABLES:
            dropped = f"\n[Its changes to variables were dropped: the limit is {limits.VARIABLES} bytes.]"
            result = result.replace(variables={}, text=result.text + dropped)
            agent.returned.discard(result.call)
            await agent.jobs.note(Note(result=result), f"Variables of {code_span(result.call)} dropped")
        agent.add(result)
        cited = self._citations + [each for each in result.citations if each not in self._citations]
        self._citations = cited[: limits.CITATIONS]

    def _direct(self, spec: Spec, calls: list[Call], results: list[Result]) -> Report | None:
        """The reply, if every call of the step gave one to pass on unchanged."""
        for call, result in zip(calls, results, strict=True):
            if result.status != "ok" or result.stored or not spec.by_name[call.name].direct:
                return None
        finished: list[Values] = [r.data for call, r in zip(calls, results, strict=True) if call.name == FINISH]
        if self._agent.tree.stopped or (spec.outputs and not finished):
            return None
        text = "\n\n".join(result.text for result in results if result.text)
        return Report(text=text, outputs=finished[-1] if finished else {})

    def _stopped(self) -> Report | None:
        stop = self._agent.tree.stopped
        return self._end(stop, STOPPED[stop]) if stop else None

    def _spent(self, allowance: Allowance | None) -> Report | None:
        over = history_spent() or (allowance and allowance.spent(self._usage))
        return self._end("over_budget", out_of(over)) if over else None

    def _end(self, status: Status, why: str) -> Report:
        done = f" Done before that: {', '.join(dict.fromkeys(self._done))}." if self._done else ""
        return Report(status=status, text=cut(why, limits.PREVIEW) + done)
