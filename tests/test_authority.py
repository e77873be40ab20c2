"""The gate against an independent statement of the rule, over generated agents, chains and decisions."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from retinue.core import Agent, Approver, Context, Definitions, Link, Rule, ToolUse, keys, tool
from retinue.core.catalog import Catalog
from retinue.core.decisions import decide
from retinue.core.gate import Gate
from retinue.core.privacy import Mask
from retinue.core.protocol import CallJob, Scope
from retinue.core.requests import Opened, Request, Settled, User
from retinue.core.transcript import Call, Result
from retinue.testing import call

PERMISSIONS = ["p", "q", "r"]
KEYS = {name: keys.PrivateKey.generate() for name in ("ann", "bea", "cy", "outsider")}
NOW = datetime(2030, 1, 1, tzinfo=UTC)


@dataclass
class World:
    """Plain data, from which both the definitions and the expected outcomes are made."""

    holds: dict  # agent -> permissions
    grants: dict  # agent -> permission -> links
    tools: dict  # agent -> tool -> permission, "" for a write that names none, None for an open read
    links: dict  # agent -> callees
    rules: dict  # permission -> (approvers, quorum, also_when amount is above)
    user: User

    def needs(self, agent, name):
        return f"{agent}.{name}" if self.tools[agent][name] == "" else self.tools[agent][name]


def generate(chance, lawful=False):
    """A `lawful` world is one that a file could hold: each agent has its own tools' permissions."""

    def some(items):
        return [each for each in items if chance.random() < 0.5]

    names = [f"a{number}" for number in range(chance.randint(2, 4))]
    tools = {agent: {f"{agent}t{n}": chance.choice([*PERMISSIONS, "", None]) for n in range(2)} for agent in names}
    implicit = [f"{agent}.{name}" for agent in names for name in tools[agent]]
    holds = {agent: some(PERMISSIONS + implicit) for agent in names}
    if lawful:
        holds = {agent: [*holds[agent], *filter(None, tools[agent].values())] for agent in names}
    grantees = [*names, "user", "far/away"]
    return World(
        holds=holds,
        grants={agent: {each: some(grantees) for each in some(PERMISSIONS + implicit)} for agent in names},
        tools=tools,
        links={agent: some(names[index + 2 :]) + names[index + 1 : index + 2] for index, agent in enumerate(names)},
        rules={
            each: ([*some(["ann", "cy"]), "bea"], chance.randint(1, 2), chance.choice([None, 5]))
            for each in some(PERMISSIONS + implicit)
        },
        user=User(name="ann", permissions=chance.choice([None, some(PERMISSIONS)])),
    )


def definitions(world, effects):
    def make(agent, name, permission):
        def act(ctx: Context, amount: int) -> str:
            effects.append((tuple(link.partition("/")[2] for link in ctx.chain), name, amount))
            return "done"

        return ToolUse(run=tool(act, name=name, permission=permission or None, read_only=permission is None))

    known = {world.needs(agent, name) for agent in world.tools for name in world.tools[agent]}
    return Definitions(
        agents={
            agent: Agent(
                permissions=world.holds[agent],
                grants=world.grants[agent],
                tools=[make(agent, *each) for each in world.tools[agent].items()],
                connected={callee: Link() for callee in world.links[agent]},
            )
            for agent in world.holds
        },
        approvals={
            permission: Rule(by=by, quorum=quorum, also_when=above and f"arguments.amount > {above}")
            for permission, (by, quorum, above) in world.rules.items()
            if permission in known
        },
        approvers={name: Approver(key=name) for name in ("ann", "bea", "cy")},
    )


def expected(world, chain, name, amount):
    """The rule, stated again by sets: who is in the chain, and who may cause the permission's use."""
    actor = chain[-1]
    permission = world.needs(actor, name)
    if permission is None:
        return "free"
    if world.tools[actor][name] == "":
        holders = {actor, "user"} if len(chain) == 1 else {actor}
    else:
        holders = {agent for agent, held in world.holds.items() if permission in held}
        holders |= {"user"} if permission in (world.user.permissions or []) else set()
    if actor not in holders:
        return "denied"
    everyone = set(chain) | ({"user"} if world.user.permissions is not None else set())
    if not everyone <= holders | set(world.grants[actor].get(permission, [])):
        return "approval" if permission in world.rules else "denied"
    above = world.rules.get(permission, (0, 0, None))[2]
    return "approval" if above and amount > above else "free"


def enough(world, permission, signers):
    by, quorum, _ = world.rules[permission]
    return len(set(signers) & set(by) - {world.user.name}) >= quorum


def test_no_effect_runs_beyond_authority_without_a_valid_decision():
    seen = set()
    for seed in range(250):
        chance = random.Random(seed)
        world = generate(chance)
        public = {name: keys.public_line(KEYS[name]) for name in ("ann", "bea", "cy")}
        catalog = Catalog(definitions(world, []), "q", keys=public)
        for _ in range(12):
            chain = chance.sample(list(world.holds), chance.randint(1, len(world.holds)))
            chain = chance.choice([[], [], ["far/away"], [f"far/{chain[0]}"]]) + chain
            name, amount = chance.choice(list(world.tools[chain[-1]])), chance.randint(1, 10)

            def check(settled=(), now=NOW, call_id="c1", world=world, catalog=catalog, at=(chain, name, amount)):
                chain, name, amount = at
                callers = [link if "/" in link else f"q/{link}" for link in chain[:-1]]
                scope = Scope(session="s", origin="o", turn=1, user=world.user, callers=callers)
                job = CallJob(
                    agent=chain[-1], scope=scope, call=Call(id=call_id, name=name), once=True, settled=list(settled)
                )
                choice = catalog.choices[chain[-1]][name]
                return Gate(catalog, job, choice, {"amount": amount}, Mask([], []), "ns", "w", "", now).check(dict)

            verdict, wanted = check(), expected(world, chain, name, amount)
            assert {type(None): "free", Request: "approval", Result: "denied"}[type(verdict)] == wanted, seed
            seen.add(wanted)
            if wanted != "approval":
                continue
            opened = Opened(id="w/request-1", run_id="r", time=NOW, request=verdict)
            signers = chance.choices(list(KEYS), k=chance.randint(0, 4))
            decisions = [decide(KEYS[each], "ns", opened, "approve", NOW) for each in signers]
            forged = decide(KEYS["bea"], "ns", opened.replace(run_id="other"), "approve", NOW)
            # The workflow's word that it was approved counts for nothing by itself.
            settled = [Settled(ending="approved", opened=opened, decisions=[forged, *decisions])]
            released = check(settled) is None
            assert released == enough(world, world.needs(chain[-1], name), signers), seed
            assert check(settled, now=NOW + timedelta(days=2)) is not None
            assert check(settled, call_id="c2") is not None
            assert check(settled, at=(chain, name, amount + 1)) is not None
            seen.add(released)
    assert seen == {"free", "approval", "denied", True, False}


@pytest.mark.parametrize("seed", range(6))
async def test_on_a_real_server_with_a_model_that_tries_every_call(retinue, seed):
    chance, effects = random.Random(seed), []
    world = generate(chance, lawful=True)
    agents = await retinue(definitions(world, effects))
    everything = [name for tools in world.tools.values() for name in tools]
    for agent, callees in world.links.items():
        # Its own tools and everybody else's, above and below the conditions' threshold.
        tries = [call(name, amount=chance.choice([1, 9])) for name in everything]
        agents.model.script(agent, tries + [call(callee, task="Try") for callee in callees], "Done.")
        world.links[agent] = (callees, {each.name: each.arguments["amount"] for each in tries})

    def reachable(chain):
        callees, amounts = world.links[chain[-1]]
        yield from ((chain, name, amounts[name]) for name in world.tools[chain[-1]])
        for callee in callees:
            yield from reachable((*chain, callee))

    outcomes = {each: expected(world, *each) for each in reachable(("a0",))}
    turn = await agents.run("Try", user="ann", permissions=world.user.permissions)
    asked = {(tuple(each.chain), each.tool, each.arguments["amount"]): each for each in turn.requests}
    assert sorted(effects) == sorted(each for each, outcome in outcomes.items() if outcome == "free")
    assert set(asked) == {each for each, outcome in outcomes.items() if outcome == "approval"}

    allowed = list(effects)
    for (chain, name, amount), request in asked.items():
        signers = chance.sample(["ann", "bea", "cy"], 2)
        for signer in signers:
            await agents.approve_as(signer, request)
        if enough(world, world.needs(chain[-1], name), signers):
            allowed.append((chain, name, amount))
    await agents.wait(turn.session)
    assert sorted(effects) == sorted(allowed)
