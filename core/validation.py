"""What makes definitions unusable, beyond their shape. `retinue check` adds advice to this."""

import re
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .authority import USER
from .catalog import Catalog, all_steps
from .definitions import Definitions, Link, Topic
from .errors import Location, Problem, suggest
from .expressions import compile_condition, names_in
from .handover import TASK
from .spec import BUILTINS

RESERVED_AGENTS = ("request", USER)
RESERVED_VARIABLES = ("user", "message")

_BARE_USER = re.compile(r"""'[^']*'|"[^"]*"|(?P<bare>(?<![.\w])user\b(?!\s*[.\[]))""")


def problems(catalog: Catalog) -> list[Problem]:
    """Every problem that can be found. Some can be looked for only once the references resolve."""
    if found := list(_references(catalog.definitions)):
        return found
    found = [*_approvals(catalog), *(each for agent in catalog.agents for each in _agent(catalog, agent))]
    return list(dict.fromkeys(found or _privacy(catalog)))


def _known(name: str, valid: Iterable[str], what: str, at: Location) -> Iterator[Problem]:
    if name not in valid:
        yield Problem(at, f"There is no {what} {name!r}. {suggest(name, valid)}")


def _cycle(graph: Mapping[str, Iterable[str]]) -> list[str]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def _references(definitions: Definitions) -> Iterator[Problem]:
    callees = {**definitions.services, **definitions.agents}
    for name, callee in callees.items():
        at = ("agents" if name in definitions.agents else "services", name)
        if name in RESERVED_AGENTS:
            yield Problem(at, f"The name {name!r} is reserved. Choose another.")
        if name in definitions.agents and name in definitions.services:
            yield Problem(at, "A service has the same name.")
        for reserved in callee.inputs.keys() & {TASK, *RESERVED_VARIABLES}:
            yield Problem((*at, "inputs", reserved), f"The name {reserved!r} is reserved. Choose another.")
    for name, topic in definitions.topics.items():
        if topic.use:
            yield Problem(("topics", name), "A shared topic needs its own prompt, run or steps.")
    for name, agent in definitions.agents.items():
        at = ("agents", name)
        for target, link in agent.connected.items():
            where = (*at, "connected", target)
            yield from _known(target, callees, "agent or service", where)
            for bound in link.inputs if target in callees else ():
                yield from _known(bound, callees[target].inputs, f"input of {target}", (*where, "inputs", bound))
        for topic_name, topic in agent.topics.items():
            if topic.use:
                yield from _known(topic.use, definitions.topics, "shared topic", (*at, "topics", topic_name))
        for server in agent.mcp:
            yield from _known(server, definitions.mcp_servers, "MCP server", (*at, "mcp", server))
        if agent.fallback:
            yield from _known(agent.fallback, agent.topics, "topic", (*at, "fallback"))
        for permission, grantees in agent.grants.items():
            for grantee in (each for each in grantees if "/" not in each and each != USER):
                yield from _known(grantee, definitions.agents, "agent", (*at, "grants", permission))
    if cycle := _cycle({name: agent.connected for name, agent in definitions.agents.items()}):
        at = ("agents", cycle[0], "connected", cycle[1])
        yield Problem(at, f"Agents may not call each other in a cycle: {' → '.join(cycle)}.")


def _approvals(catalog: Catalog) -> Iterator[Problem]:
    definitions = catalog.definitions
    needed = {each.permission for choices in catalog.choices.values() for each in choices.values()}
    permissions = {
        *filter(None, needed),
        *(p for agent in catalog.agents.values() for p in agent.permissions),
    }
    for permission, rule in definitions.approvals.items():
        at = ("approvals", permission)
        if rule.also_when is not None:
            # A misspelt permission would silently switch the condition off.
            yield from _known(permission, sorted(permissions), "permission", at)
            yield from _condition(rule.also_when, (*at, "also_when"))
    owners: dict[str, str] = {}
    for approver, key in catalog.keys.items():
        if owners.setdefault(key, approver) != approver:
            yield Problem(("approvers", approver, "key"), f"{owners[key]} has the same key. Each needs their own.")


def _agent(catalog: Catalog, agent: str) -> Iterator[Problem]:
    defined, choices = catalog.agents[agent], catalog.choices[agent]
    yield from _template(defined.instructions, ("agents", agent, "instructions"))
    if "findings" in defined.outputs:
        yield Problem(("agents", agent, "outputs", "findings"), "The name 'findings' is reserved.")
    seen: set[str] = set(BUILTINS)
    topics: dict[str, list[str]] = {}
    for choice in (each for each in catalog.listed(agent) if each.source is not None):
        name, at = choice.offer.name, choice.at
        if name in seen:
            yield Problem(at, f"{agent} already has a choice called {name!r}. Give this one another name.")
        seen.add(name)
        if choice.permission and not choice.implicit and choice.permission not in defined.permissions:
            yield Problem(at, f"{name} needs {choice.permission}. Add that to the permissions of {agent}.")
        if isinstance(choice.source, Link):
            yield from _template(choice.source.inputs, (*at, "inputs"))
        if isinstance(choice.source, Topic):
            yield from _template(choice.source.prompt, (*at, "prompt"))
            steps = list(all_steps(choice.source.steps or [], (*at, "steps")))
            topics[name] = [step.call for step, _ in steps if step.call]
            for step, where in steps:
                yield from _template([step.say, step.ask, step.set, step.for_each, step.with_, step.prompt], where)
                if step.if_ is not None:
                    yield from _condition(step.if_, (*where, "if"))
                if step.call is not None:
                    own = [key for key in choices if key not in BUILTINS]
                    yield from _known(step.call, own, f"choice of {agent} called", (*where, "call"))
    if cycle := _cycle(topics):
        yield Problem(choices[cycle[0]].at, f"Topics may not call each other in a cycle: {' → '.join(cycle)}.")


def _template(template: Any, at: Location) -> Iterator[Problem]:
    try:
        names_in(template)
    except ValueError as error:
        yield Problem(at, f"This is not a valid template: {error}")


def _condition(condition: str, at: Location) -> Iterator[Problem]:
    try:
        compile_condition(condition)
    except ValueError as error:
        yield Problem(at, f"This is not a valid CEL condition: {str(error).splitlines()[0]}")
    if any(match["bare"] for match in _BARE_USER.finditer(condition)):
        yield Problem(at, "`user` never equals a name. Write user.name or user.permissions.")


def _privacy(catalog: Catalog) -> Iterator[Problem]:
    """A private variable stays private when bound, so parents are looked at before their children."""
    private = {agent: set(catalog.private(agent)) for agent in catalog.agents}
    children_first = TopologicalSorter({name: each.connected for name, each in catalog.agents.items()})
    for agent in reversed([name for name in children_first.static_order() if name in private]):
        if not private[agent]:
            continue
        uses: list[tuple[Any, Location]] = [(catalog.agents[agent].instructions, ("agents", agent, "instructions"))]
        for name, choice in catalog.choices[agent].items():
            if isinstance(choice.source, Link) and name in private:
                bound = choice.source.inputs
                private[name] |= {key for key in bound if names_in(bound[key]) & private[agent]}
            if isinstance(choice.source, Topic):
                uses.append((choice.source.prompt, (*choice.at, "prompt")))
                for step, at in all_steps(choice.source.steps or [], (*choice.at, "steps")):
                    copied = [value for key, value in (step.set or {}).items() if key not in private[agent]]
                    uses.append(([step.prompt, copied], at))
        for template, at in uses:
            for name in sorted(names_in(template) & private[agent]):
                yield Problem(at, f"{name} is private in {agent}, so only tools and bindings may use it.")
