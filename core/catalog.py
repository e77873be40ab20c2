"""Definitions with every reference resolved: what the gate, the planners and `check` work from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from . import handover
from .definitions import (
    Agent,
    Callee,
    Definitions,
    Function,
    Guarded,
    Knowledge,
    Link,
    Model,
    Offered,
    Service,
    Step,
    ToolUse,
    Topic,
)
from .errors import Location
from .schemas import Value, object_schema
from .spec import COMMON, LOCAL, Offer, Spec, finish
from .tools import TIMEOUT, Tool


@dataclass(frozen=True)
class McpSource:
    server: str
    tool: str


@dataclass(frozen=True)
class Choice:
    """Something that one agent can call."""

    offer: Offer
    source: Tool[..., Any] | ToolUse | McpSource | Topic | Knowledge | Link | None = None
    """None for a builtin."""
    permission: str | None = None
    implicit: bool = False
    """The permission is `<agent>.<tool>`, because a write names none."""
    confirm: bool = False
    examples: tuple[str, ...] = ()
    at: Location = ()


@dataclass(frozen=True, eq=False)
class Catalog:
    definitions: Definitions
    task_queue: str
    """The queue of the agents that name none."""
    functions: Mapping[str, Tool[..., Any]] = field(default_factory=dict[str, Tool[..., Any]])
    """By `module:function`."""
    keys: Mapping[str, str] = field(default_factory=dict[str, str])
    """Each approver's public key, in the form that `keys.public_line` gives."""
    default_model: str | None = None
    stand_in: Callable[[str], Model | None] | None = None
    """Gives each agent's model, whatever the definitions say. For tests."""
    fault: str | None = None
    """Set while the file is invalid, and these are its last valid definitions."""

    @property
    def agents(self) -> Mapping[str, Agent]:
        return self.definitions.agents

    @property
    def entries(self) -> list[str]:
        return self.definitions.entries

    @cached_property
    def task_queues(self) -> list[str]:
        return list(dict.fromkeys(map(self.queue_of, self.agents)))

    @property
    def knowledge_folders(self) -> list[str]:
        return list(dict.fromkeys(each.folder for agent in self.agents.values() for each in agent.knowledge.values()))

    @cached_property
    def choices(self) -> dict[str, dict[str, Choice]]:
        """By agent, then by name."""
        return {agent: {each.offer.name: each for each in self.listed(agent)} for agent in self.agents}

    def callee(self, name: str) -> Callee:
        return self.agents.get(name) or self.definitions.services[name]

    def queue_of(self, name: str) -> str:
        return self.callee(name).task_queue or self.task_queue

    def link(self, name: str) -> str:
        """The full form, `task-queue/agent`, of a name in this file. A full form stays as it is."""
        return f"{self.queue_of(name)}/{name}" if name in self.agents else name

    def agent_at(self, link: str) -> str | None:
        """The agent of this file that a link stands for. None for an outside agent."""
        name = link.rpartition("/")[2]
        return name if name in self.agents and self.link(name) == link else None

    def model_of(self, agent: str, topic: Topic | None = None) -> Model | None:
        if self.stand_in:
            return self.stand_in(agent)
        model = (topic and topic.model) or self.agents[agent].model or self.definitions.model
        if model is None and self.default_model:
            model = Model(name=self.default_model)
        return None if model is None or model.name == LOCAL else model

    def private(self, agent: str) -> list[str]:
        defined = self.agents[agent]
        return [*defined.private, *(name for name, value in defined.inputs.items() if value.private)]

    def spec(self, agent: str) -> Spec:
        """MCP tools have no parameters in it yet: only their servers know those."""
        defined = self.agents[agent]
        return Spec(
            agent=agent,
            instructions=defined.instructions,
            model=self.model_of(agent),
            offers=[each.offer for each in self.choices[agent].values() if each.offer not in COMMON],
            fallback=defined.fallback,
            inputs=defined.inputs,
            outputs=defined.outputs,
            private=self.private(agent),
            budget=defined.budget,
            idle=self.definitions.idle,
        )

    def listed(self, agent: str) -> Iterator[Choice]:
        """Everything that the agent can call, builtins last."""
        defined, at = self.agents[agent], ("agents", agent)
        for index, use in enumerate(defined.tools):
            yield self._tool(agent, use, (*at, "tools", index))
        for server, tools in defined.mcp.items():
            for name, allowed in tools.items():
                offer = _offer(f"{server}/{name}", allowed)
                where = (*at, "mcp", server, name)
                yield _guarded(agent, offer, McpSource(server, name), allowed, allowed.examples, where)
        for name, topic in defined.topics.items():
            yield self._topic(agent, name, topic, (*at, "topics", name))
        for name, source in defined.knowledge.items():
            query = object_schema({"query": Value(description="What to look for")})
            offer = _offer(name, source, f"Search the {name} documents.", kind="knowledge", parameters=query)
            # The first search may have to index the whole folder.
            offer = offer.replace(timeout=3600)
            where = (*at, "knowledge", name)
            yield Choice(offer, source, source.permission, examples=tuple(source.examples), at=where)
        for name, link in defined.connected.items():
            yield self._link(agent, name, link, (*at, "connected", name))
        yield from map(Choice, [*([finish(defined.outputs)] if defined.outputs else []), *COMMON])

    def _function(self, function: Function) -> Tool[..., Any]:
        return self.functions[function] if isinstance(function, str) else function

    def _tool(self, agent: str, use: ToolUse, at: Location) -> Choice:
        if use.run is not None:
            function = self._function(use.run)
            return _python(agent, use.name or function.name, function, use, at)
        target = use.activity or use.workflow or ""
        alias_of = target if use.name else ""
        offer = _offer(use.name or target, use, parameters=object_schema(use.inputs), alias_of=alias_of)
        # The gate and the write's start then share a workflow task, so no reset can fall between them.
        offer = offer.replace(inline=not (use.read_only or use.idempotent))
        return _guarded(agent, offer, use, use, use.examples, at)

    def _topic(self, agent: str, name: str, topic: Topic, at: Location) -> Choice:
        if topic.use:
            own = {key: getattr(topic, key) for key in topic.model_fields_set - {"use"}}
            topic, at = self.definitions.topics[topic.use].replace(**own), ("topics", topic.use)
        direct = topic.reply == "direct"
        if topic.run is not None:
            return _python(agent, name, self._function(topic.run), topic, at, kind="topic", direct=direct)
        model = self.model_of(agent, topic)
        prompts = topic.prompt is not None or any(step.prompt for step, _ in all_steps(topic.steps or []))
        offer = _offer(name, topic, kind="topic", parameters=object_schema(topic.inputs), direct=direct).replace(
            topic=topic.replace(model=model if prompts else None, description="", examples=[]),
            hidden=topic.hidden or (prompts and model is None),
            inline=topic.steps is not None,
            timeout=patience(model) if topic.prompt is not None else TIMEOUT,
        )
        return Choice(offer, topic, examples=tuple(topic.examples), at=at)

    def _link(self, agent: str, name: str, link: Link, at: Location) -> Choice:
        callee = self.callee(name)
        remote = isinstance(callee, Service) and callee.a2a is not None
        link = handover.with_defaults(link, remote)
        offer = Offer(
            name=name,
            kind="agent",
            description=" ".join(filter(None, [callee.description, link.when])),
            parameters=handover.parameters(link, callee),
            inline=not (remote or link.permission),
            direct=link.reply == "direct",
            hidden=link.hidden,
        )
        # Retinue cannot see what an A2A agent does, so calling one counts as a write.
        timeout = (callee.timeout if isinstance(callee, Service) and remote else None) or TIMEOUT
        rules = Guarded(permission=link.permission, confirm=link.confirm, read_only=not remote, timeout=timeout)
        return _guarded(agent, offer, link, rules, callee.examples, at)


def patience(model: Model | None) -> float:
    """The longest that one attempt to get a model's answer may take, fallbacks included."""
    return model.timeout * (1 + len(model.fallback)) + 30 if model else TIMEOUT


def all_steps(steps: list[Step], at: Location = ("steps",)) -> Iterator[tuple[Step, Location]]:
    """Every step, at any depth, with its place in the topic."""
    for index, step in enumerate(steps):
        yield step, (*at, index)
        for key, nested in (("then", step.then), ("else", step.else_), ("do", step.do)):
            yield from all_steps(nested, (*at, index, key))


def _offer(name: str, offered: Offered, description: str = "", **more: Any) -> Offer:
    return Offer(name=name, description=offered.description or description, hidden=offered.hidden, **more)


def _python(agent: str, name: str, tool: Tool[..., Any], use: Offered, at: Location, **more: Any) -> Choice:
    alias_of = tool.name if tool.name != name else ""
    offer = _offer(name, use, tool.summary, parameters=tool.schema, alias_of=alias_of, **more)
    return _guarded(agent, offer, tool, tool, [*use.examples, *tool.examples], at)


def _guarded(
    agent: str, offer: Offer, source: Any, rules: Guarded | Tool[..., Any], examples: list[str], at: Location
) -> Choice:
    effect = "read" if rules.read_only else "idempotent" if rules.idempotent else "write"
    implicit = not rules.permission and not rules.read_only
    permission = f"{agent}.{offer.name}" if implicit else rules.permission or None
    offer = offer.replace(effect=effect, timeout=rules.timeout)
    return Choice(offer, source, permission, implicit, rules.confirm, tuple(examples), at)
