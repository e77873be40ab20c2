"""What is wrong or unwise in definitions that load."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from . import shape
from .authority import USER
from .catalog import Catalog, Choice, all_steps
from .chains import Bar, Graph, is_a2a
from .decisions import eligible, person
from .definitions import Link, Step, Topic
from .errors import Problem, suggest
from .handover import TASK, earlier_turns
from .reach import Reach, grantees
from .shape import Note, own

Level = Literal["error", "warning", "advice"]

LEVELS: dict[str, Level] = {
    "definition": "error",
    "unsatisfiable-rule": "error",
    "step-inputs": "error",
    "unknown-approver": "warning",
    "unused-rule": "warning",
    "unused-grant": "warning",
    "implicit-permission": "warning",
    "always-denied": "warning",
    "too-deep": "warning",
    "unreachable-agent": "warning",
    "exposed-input": "warning",
    "missing-description": "warning",
    "overlapping-descriptions": "warning",
    "no-model": "warning",
    "unbound-input": "advice",
    "unused-permission": "advice",
    "many-choices": "advice",
    "could-be-topic": "advice",
    "could-be-split": "advice",
}
"""An error cannot work. A warning does not do what it seems to say. Advice is a matter of design."""


@dataclass(frozen=True)
class Finding:
    code: str
    problem: Problem

    @property
    def level(self) -> Level:
        return LEVELS[self.code]


def findings(graph: Graph, reached: Sequence[Reach]) -> list[Finding]:
    """Errors first, then warnings, then advice."""
    catalog = graph.catalog
    callers: dict[str, list[str]] = {agent: [] for agent in catalog.agents}
    for agent in graph.order:
        for child in graph.children[agent]:
            callers[child].append(agent)
    notes = [*_rules(catalog), *_rights(graph, callers), *_denials(reached), *_too_deep(graph)]
    notes += [*_unreachable(graph), *_inputs(catalog), *shape.notes(catalog, callers)]
    order = list(LEVELS)
    notes = sorted(dict.fromkeys(notes), key=lambda note: order.index(note[0]))
    return [Finding(code, Problem(at, message)) for code, at, message in notes]


def _rules(catalog: Catalog) -> Iterator[Note]:
    definitions = catalog.definitions
    needed = {each.permission for agent in catalog.agents for each in own(catalog, agent) if each.permission}
    names = {name for key, each in definitions.approvers.items() for name in (key, *each.roles)}
    for permission, rule in definitions.approvals.items():
        at = ("approvals", permission)
        people = {person(definitions, each) for each in eligible(definitions, rule)}
        if len(people) < rule.quorum:
            have = f"its quorum is {rule.quorum}, but `by` takes in {len(people)} of the people in `approvers`"
            yield "unsatisfiable-rule", at, f"Nobody can satisfy this rule: {have}."
        for name in (each for each in rule.by if each not in names):
            message = f"There is no approver or role {name!r}. {suggest(name, sorted(names))}"
            yield "unknown-approver", (*at, "by"), message
        if permission not in needed:
            message = f"Nothing needs {permission}, so this rule guards nothing."
            yield "unused-rule", at, f"{message} {suggest(permission, sorted(needed))}"


def _rights(graph: Graph, callers: dict[str, list[str]]) -> Iterator[Note]:
    catalog = graph.catalog
    above: dict[str, set[str]] = {}
    for agent in graph.order:
        above[agent] = set(callers[agent]).union(*(above[each] for each in callers[agent]))
    implicit: dict[str | None, str] = {}
    useful: dict[str | None, set[str]] = {}
    for agent in catalog.agents:
        for permission, unnamed in {(each.permission, each.implicit) for each in own(catalog, agent)}:
            if unnamed:
                implicit[permission] = agent
            else:
                useful.setdefault(permission, set()).update(above[agent], [agent])
    for agent, defined in catalog.agents.items():
        for index, permission in enumerate(defined.permissions):
            at = ("agents", agent, "permissions", index)
            if (owner := implicit.get(permission, agent)) != agent:
                message = f"Only {owner} can hold the implicit permission {permission}"
                yield "implicit-permission", at, f"{message}. Name {agent} in the grants of {owner}."
            elif permission not in implicit and agent not in useful.get(permission, ()):
                message = f"Neither {agent} nor any agent below it needs {permission}."
                yield "unused-permission", at, message
        for permission, named in defined.grants.items():
            at = ("agents", agent, "grants", permission)
            if not any(each.permission == permission for each in own(catalog, agent)):
                message = f"No call of {agent} needs {permission}. A grant belongs to the agent that acts."
                yield "unused-grant", at, message
                continue
            for index, grantee in enumerate(named):
                local = catalog.agent_at(catalog.link(grantee))
                if local and local not in above[agent]:
                    yield "unused-grant", (*at, index), f"No chain leads from {local} to {agent}."
                elif local and permission in catalog.agents[local].permissions and permission not in implicit:
                    yield "unused-grant", (*at, index), f"{local} already holds {permission}."


def _denials(reached: Sequence[Reach]) -> Iterator[Note]:
    by_agents = [each for each in reached if each.caller != USER]
    settled = {(each.agent, each.choice.offer.name) for each in by_agents if each.verdict != "denied"}
    for each in by_agents:
        key = (each.agent, each.choice.offer.name)
        if each.own is Bar.DENIED and each.chain and key not in settled:
            settled.add(key)
            remedy = "Add a grant or a rule in `approvals`, or remove the call."
            yield (
                "always-denied",
                each.choice.at,
                f"{key[1]} is denied on every chain: {each.stops[-1].why}. {remedy}",
            )


def _too_deep(graph: Graph) -> Iterator[Note]:
    for entry in graph.catalog.entries:
        tightest = {entry: (graph.depth_at(entry, None), [entry])}
        for agent in (each for each in graph.order if each in tightest):
            depth, chain = tightest[agent]
            for child in graph.children[agent]:
                left = graph.depth_at(child, depth - 1)
                if child not in tightest or left < tightest[child][0]:
                    tightest[child] = (left, [*chain, child])
            links = graph.catalog.agents[agent].connected if depth < 1 else ()
            if cut := [each for each in links if not is_a2a(graph.catalog, graph.catalog.choices[agent][each])]:
                example = " → ".join([*chain, cut[0]])
                message = f"The budget's depth cuts off chains such as {example}. Raise `budget.depth`."
                yield "too-deep", ("agents", agent, "connected", cut[0]), message
                break


def _unreachable(graph: Graph) -> Iterator[Note]:
    met = set(graph.catalog.entries).union(*grantees(graph.catalog).values())
    for agent in graph.order:
        if agent in met:
            met.update(graph.children[agent])
        else:
            message = f"No entry and no outside caller in `grants` leads to {agent}. Connect it, or set `entry`."
            yield "unreachable-agent", ("agents", agent), message


def _inputs(catalog: Catalog) -> Iterator[Note]:
    for choices in catalog.choices.values():
        for choice in choices.values():
            if isinstance(choice.source, Link) and not choice.source.hidden:
                yield from _unbound(catalog, choice, choice.source)
            elif isinstance(choice.source, Topic):
                for step, at in all_steps(choice.source.steps or [], (*choice.at, "steps")):
                    if step.call and (missing := _missing(choices[step.call], step)):
                        yield (
                            "step-inputs",
                            at,
                            f"{step.call} requires {', '.join(missing)}. Give that under `with`.",
                        )


def _unbound(catalog: Catalog, choice: Choice, link: Link) -> Iterator[Note]:
    name = choice.offer.name
    for key, value in catalog.callee(name).inputs.items():
        if key in link.inputs:
            continue
        fills, remedy = f"The planner fills {key}, an input of {name}", "Bind it under `inputs`"
        if value.private or (name in catalog.agents and key in catalog.private(name)):
            yield "exposed-input", choice.at, f"{fills} that no model should see. {remedy}."
        elif value.needed and earlier_turns(link) == 0:
            risk = "so anything that it saw can cross despite `history: none`"
            yield "exposed-input", choice.at, f"{fills}, {risk}. {remedy}."
        elif value.needed:
            yield "unbound-input", choice.at, f"{fills}. {remedy} if its value is known."


def _missing(called: Choice, step: Step) -> list[str]:
    given = {
        *step.with_,
        *([TASK] if isinstance(called.source, Link) else []),
    }  # The message is the default task.
    return [key for key in called.offer.parameters.get("required", []) if key not in given]
