"""What each kind of choice does once the gate has let it through."""

import asyncio
import copy
import importlib
import inspect
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from ..core import handover, limits, spec
from ..core.catalog import Catalog, Choice, McpSource
from ..core.chains import is_a2a
from ..core.definitions import Knowledge, Link, Service, ToolUse, Topic
from ..core.errors import ToolError
from ..core.expressions import render
from ..core.gate import Gate
from ..core.protocol import Called, CallJob, Cleared, Delegation, Native, Reference
from ..core.requests import Request
from ..core.schemas import conform
from ..core.spec import Offer
from ..core.tools import Context, Tool
from ..core.transcript import Citation, Result, Said, conversation
from ..core.wire import Values, as_text, digest, size
from .plan import view_of
from .resources import Resources

Outcome = Result | Request | Called
START_WITHIN = 30
"""Seconds for a worker on another task queue to take up a call."""


@dataclass
class Action:
    """One call. `run` raises ToolError if it did nothing, and anything else if it cannot tell."""

    resources: Resources
    catalog: Catalog
    job: CallJob
    offer: Offer
    source: Any

    @property
    def harmless(self) -> bool:
        """Whether it may run as a local activity, once it has shown itself to be quick."""
        return False

    def check(self, arguments: Values) -> Values:
        """The arguments in full, exactly as they would be used. Raises ToolError."""
        return conform(arguments, self.offer.parameters)

    async def run(self, gate: Gate) -> Outcome:
        match self.source:
            case McpSource(server, tool):
                defined = self.catalog.definitions.mcp_servers[server]
                return self.returned(
                    await self.resources.mcp.call(server, defined, tool, gate.arguments, self.offer.timeout)
                )
            case Knowledge():
                return await self._search(self.source.folder, gate.arguments["query"])
            case ToolUse():
                return Called(native=_native(self.source, gate.arguments))
            case Topic() if self.source.steps is not None:
                return Called(steps=Cleared(inputs=gate.arguments))
            case Topic():
                return await self._prompt(gate, self.offer.name, gate.arguments)
            case _:
                return await self._builtin(gate)

    def returned(self, value: Any, **more: Any) -> Result:
        text = "Done." if value is None else as_text(value).encode(errors="replace").decode()
        data = from_json(text) if self.job.wants_data and not isinstance(value, str | None) else None
        return Result(call=self.job.call.id, text=text, data=data, **more)

    @property
    def context(self) -> Reference:
        if self.job.context is None:
            raise ToolError(f"{self.offer.name} changed during this turn. Try it in the next.")
        return self.job.context

    async def conversation(self) -> list[Said]:
        return conversation((await self.resources.memory.transcript(self.context)).entries)

    async def _builtin(self, gate: Gate) -> Outcome:
        arguments, call_id = gate.arguments, self.job.call.id
        match self.offer.name:
            case spec.ASK:
                if answered := gate.settled("question"):
                    return Result(call=call_id, text=answered[-1].text)
                return gate.ask("question", question=gate.mask.text(arguments["question"]))
            case spec.FINISH:
                outputs = {name: value for name, value in arguments.items() if name != "findings"}
                if size(outputs) > limits.RESULT:
                    raise ToolError(f"The outputs are over {limits.RESULT // limits.KB} KB. Give less.")
                return Result(call=call_id, text=arguments.get("findings") or as_text(outputs), data=outputs)
            case spec.READ:
                return self.returned(await self.resources.results.read(arguments["result"], arguments["offset"]))
            case spec.SEARCH:
                from .shortlist import search

                pinned = (await self.resources.memory.setting(self.context)).spec
                found = await asyncio.to_thread(search, self.catalog, pinned, arguments["query"])
                text = "\n".join(f"{each.name}: {each.description}" for each in found)
                return Result(call=call_id, text=text, data=[each.name for each in found])
            case _:
                return await self._prompt(gate, arguments["topic"], {}, arguments["prompt"])

    async def _prompt(self, gate: Gate, name: str, inputs: Values, prompt: str | None = None) -> Result:
        """Asks the topic's model, with the agent's conversation."""
        job, memory = self.job, self.resources.memory
        setting = await memory.setting(self.context)
        topic = setting.spec.by_name[name].topic
        if topic is None or topic.model is None:
            raise ToolError(f"{name} needs a language model.")
        view = view_of(self.catalog, setting, await memory.transcript(self.context))
        if prompt is None:
            message = next(each.text for each in reversed(await self.conversation()) if each.role == "user")
            values = gate.mask.public(job.variables) | inputs | {"user": job.scope.user.facts(), "message": message}
            prompt = render(topic.prompt or "", values)
        planned = await self.resources.models.complete(view, topic.model, gate.mask.text(prompt))
        return Result(
            call=job.call.id, status=planned.status, text=planned.why or planned.plan.text, usage=planned.usage
        )

    async def _search(self, folder: str, query: str) -> Result:
        passages = await self.resources.in_thread(self.resources.index(folder).search, query)
        citations = [
            Citation(knowledge=self.offer.name, source=each.source, location=each.location, text=each.text)
            for each in passages
        ]
        text = "\n\n".join(f"[{', '.join(filter(None, [c.source, c.location]))}]\n{c.text}" for c in citations)
        return Result(call=self.job.call.id, text=text or "Nothing was found.", citations=citations)


class FunctionAction(Action):
    """A Python tool or topic."""

    source: Tool[..., Any]

    @property
    def harmless(self) -> bool:
        # A local activity cannot ask its workflow for the conversation.
        return self.source.read_only and not (self.offer.kind == "topic" and self.source.context_parameter)

    def check(self, arguments: Values) -> Values:
        return self.source.bind(arguments)[0]

    async def run(self, gate: Gate) -> Outcome:
        job, tool = self.job, self.source
        keywords = dict(tool.bind(job.call.arguments)[1])
        context = Context()
        if tool.context_parameter:
            context = keywords[tool.context_parameter] = Context(
                variables=copy.deepcopy(job.variables),
                idempotency_key=digest(job.scope.origin, gate.workflow_id, job.call.id),
                user=job.scope.user.name,
                session=job.scope.session,
                chain=gate.chain,
                conversation=await self.conversation() if self.offer.kind == "topic" else (),
            )
        if inspect.iscoroutinefunction(tool.function):
            value = await tool.function(**keywords)
        else:
            value = await self.resources.in_thread(tool.function, **keywords)
            # A decorator can hide that the function is async.
            value = await value if inspect.isawaitable(value) else value
        if not tool.context_parameter or context.variables == job.variables:
            return self.returned(value)
        try:
            return self.returned(value, variables=_changes(job.variables, context.variables))
        except ValueError as error:
            return self.returned(f"{as_text(value)}\n[Its changes to variables were dropped: {error}]")


class LinkAction(Action):
    """A call to a connected agent."""

    source: Link

    def check(self, arguments: Values) -> Values:
        job = self.job
        values = job.variables | {"user": job.scope.user.facts(), "message": job.message}
        crossing = handover.arguments(self.source, self.catalog.callee(self.offer.name), arguments, values)
        if size(crossing) - size(crossing[handover.TASK]) > limits.VARIABLES:
            raise ToolError(f"the inputs are over {limits.VARIABLES // limits.KB} KB")
        return crossing

    async def run(self, gate: Gate) -> Outcome:
        name, link = self.offer.name, self.source
        callee, queue = self.catalog.callee(name), self.catalog.queue_of(name)
        inputs = {key: value for key, value in gate.arguments.items() if key != handover.TASK}
        patience = callee.timeout if isinstance(callee, Service) else None
        delegation = Delegation(
            task_queue=queue,
            task=gate.mask.text(gate.arguments[handover.TASK]),
            inputs=inputs,
            private=handover.private_inputs(link, inputs, self.job.private, gate.mask),
            turns=handover.earlier_turns(link),
            start_within=None if queue == self.catalog.queue_of(self.job.agent) else patience or START_WITHIN,
        )
        return Called(delegation=delegation)


class A2aAction(LinkAction):
    """A call to an agent behind an A2A address."""

    async def run(self, gate: Gate) -> Outcome:
        # The SDK is slow to import, and other activities share this event loop.
        await asyncio.to_thread(importlib.import_module, ".a2a_link", __package__)
        from .a2a_link import Exchange

        turns = 0 if gate.resume else handover.earlier_turns(self.source)
        said = [] if turns == 0 else await self.conversation()
        exchange = Exchange(gate, self.source, self.catalog.definitions.services[self.offer.name])
        return await exchange.run(handover.history(said, turns, gate.arguments[handover.TASK]))


async def action_for(resources: Resources, catalog: Catalog, job: CallJob, choice: Choice) -> Action:
    """Raises ToolError if an MCP server cannot say what its tool takes."""
    source: Any = choice.source
    kind = FunctionAction if isinstance(source, Tool) else LinkAction if isinstance(source, Link) else Action
    kind = A2aAction if is_a2a(catalog, choice) else kind
    return kind(resources, catalog, job, await resources.offer(catalog, choice), choice.source)


def _native(use: ToolUse, arguments: Values) -> Native:
    # A workflow may wait for people, so it has a timeout only if one was written.
    timed = use.activity or "timeout" in use.model_fields_set
    return Native(
        activity=use.activity or "",
        workflow=use.workflow or "",
        task_queue=use.task_queue,
        values=[arguments.get(name) for name in use.inputs],
        timeout=use.timeout if timed else None,
    )


def _changes(before: Values, after: Values) -> Values:
    """Raises ValueError if the variables are no longer JSON, or are too large."""
    encoded = to_json(after, inf_nan_mode="null")
    if len(encoded) > limits.VARIABLES:
        raise ValueError(f"the limit is {limits.VARIABLES} bytes.")
    now: Values = from_json(encoded)
    return {name: now.get(name) for name in before | now if now.get(name) != before.get(name)}
