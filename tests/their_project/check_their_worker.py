"""Run by test_their_worker.py, in a process of its own, with this folder as the project."""

import dataclasses
import os
import secrets

import pytest
from temporalio import worker
from temporalio.client import Client as TemporalClient
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from activities import effects, ship
from retinue.client import Client
from retinue.core import Agent, Approver, Definitions, Rule, ToolUse, Value, keys, tool
from retinue.testing import ScriptedModel, call
from retinue.worker import RetinuePlugin
from workflows import Helper, Order, Refund

KEY = keys.PrivateKey.generate()


@tool(permission="refund")
def refund() -> str:
    effects.append("refund")
    return "refunded"


class Counting(worker.Interceptor):
    def __init__(self):
        self.activities = 0

    def intercept_activity(self, next):
        self.activities += 1
        return next


@dataclasses.dataclass
class Stack:
    client: Client
    model: ScriptedModel
    counting: Counting


@pytest.fixture
async def stack():
    effects.clear()
    with ScriptedModel() as model:
        shipping = ToolUse(
            activity="ship", permission="ship", inputs={"order": Value(type="integer"), "carrier": Value()}
        )
        definitions = Definitions(
            agents={
                "shop": Agent(
                    model=model.for_agent("shop"),
                    permissions=["ship"],
                    tools=[shipping, ToolUse(workflow="Refund", inputs={"route": Value()})],
                ),
                "accounts": Agent(
                    model=model.for_agent("accounts"), entry=True, permissions=["refund"], tools=[refund]
                ),
                "hidden": Agent(),
            },
            approvals={"refund": Rule(by=["fay"]), "ship": Rule(by=["fay"], also_when="arguments.order > 100")},
            approvers={"fay": Approver(key=keys.public_line(KEY))},
            archive={"enabled": False},
        )
        temporal = await TemporalClient.connect(
            os.environ["ADDRESS"], data_converter=pydantic_data_converter, plugins=[RetinuePlugin(definitions)]
        )
        queue, counting = secrets.token_hex(4), Counting()
        theirs = {"workflows": [Order, Refund, Helper], "activities": [ship], "interceptors": [counting]}
        model.script("accounts", call("refund"))
        async with worker.Worker(temporal, task_queue=queue, **theirs):
            yield Stack(Client(temporal, queue), model, counting)


async def replays(client, root, converter: DataConverter = pydantic_data_converter):
    replayer = worker.Replayer(workflows=[Order, Refund, Helper], plugins=[RetinuePlugin()], data_converter=converter)
    ids = {root} | {each.workflow_id for each in await client.audit(root)}
    for workflow_id in ids:
        await replayer.replay_workflow(await client.temporal.get_workflow_handle(workflow_id).fetch_history())
    return len(ids)


async def test_their_activity_is_a_tool_behind_the_same_gate(stack):
    stack.model.script("shop", lambda p: p.results[0] if p.step else call("ship", carrier="post", order=int(p.message)))
    assert (await stack.client.run("7", user="ann")).reply == '{"order":7,"carrier":"post"}'
    assert "no such order" in (await stack.client.run("0", user="ann")).reply
    assert [each.tool for each in (await stack.client.run("13", user="ann")).unknown] == ["ship"]
    turn = await stack.client.run("101", user="ann")
    assert (turn.status, effects) == ("waiting", ["ship 7", "ship 0", "ship 13"])
    await stack.client.approve(turn.requests[0], KEY)
    await stack.client.wait(turn.session)
    assert effects[3:] == ["ship 101"]
    assert stack.counting.activities
    assert await replays(stack.client, turn.session) == 2


async def test_their_workflow_calls_an_entry_agent_as_a_child(stack):
    stack.model.script("shop", call("ship", carrier="post", order=101))
    options = {"task_queue": stack.client.task_queue}
    order = await stack.client.temporal.start_workflow(Order.run, args=["shop", "Ship it"], id="order-1", **options)
    while not (requests := await stack.client.inbox(task_queues=[stack.client.task_queue])):
        assert (await order.describe()).close_time is None
    await stack.client.approve(requests[0], KEY)
    assert await order.result() == 'ok: {"order":101,"carrier":"post"}'
    assert (await stack.client.wait(requests[0].session)).status == "replied"
    await replays(stack.client, requests[0].session)

    hidden = await stack.client.temporal.execute_workflow(Order.run, args=["hidden", "Hi"], id="order-2", **options)
    assert hidden.startswith("denied: Users may not address hidden")


@pytest.mark.parametrize("route", ["direct", "passed on"])
async def test_a_workflow_called_as_a_tool_passes_the_chain_on(stack, route):
    stack.model.script("shop", call("Refund", route=route))
    turn = await stack.client.run("Refund", user="ann")
    [request] = turn.requests
    assert (request.chain, request.user, effects) == (["shop", "accounts"], "ann", [])
    assert await stack.client.inbox(turn.session) == [request]
    await stack.client.approve(request, KEY)
    ended = await stack.client.wait(turn.session)
    assert (ended.reply, ended.usage.steps, effects) == ("refunded", 4, ["refund"])
    assert await replays(stack.client, turn.session) >= 3


async def test_the_chain_cannot_be_shed_on_the_way(stack):
    stack.model.script("shop", call("Refund", route="dropped"))
    assert "without its chain" in (await stack.client.run("Refund", user="ann")).reply
    assert effects == []


async def test_a_new_message_withdraws_a_request_below_their_workflow(stack):
    stack.model.script("shop", call("Refund", route="direct"))
    stack.model.script("shop", "Fine.", when="Never mind")
    turn = await stack.client.run("Refund", user="ann")
    assert (await stack.client.run("Never mind", user="ann", session=turn.session)).reply == "Fine."
    assert ((await stack.client.approve(turn.requests[0], KEY)).status, effects) == ("refused", [])
