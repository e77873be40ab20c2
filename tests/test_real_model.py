"""Against a real OpenAI-compatible server, such as llama.cpp's. See docs/models.md for how to start one."""

import os

import model_server
import pytest
from model_server import PAY, user, view

from retinue.core.definitions import Model
from retinue.core.spec import Offer
from retinue.core.transcript import Plan, Result

URL = os.environ.get("RETINUE_TEST_MODEL_URL")
NAME = os.environ.get("RETINUE_TEST_MODEL", "openai-chat:local")
pytestmark = [pytest.mark.skipif(not URL, reason="RETINUE_TEST_MODEL_URL is not set"), pytest.mark.timeout(900)]
planner = model_server.planner


def model(**settings):
    return Model(name=NAME, base_url=URL, settings={"temperature": 0, "max_tokens": 120} | settings)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply(planner, stream):
    shown = []
    question = user("What is the capital of France? Answer in one sentence.")
    planned = await planner.plan(view(model(), question, offers=[], on_text=shown.append if stream else None))
    assert planned.status == "ok" and "Paris" in planned.plan.text
    assert planned.usage.input_tokens > 0 and planned.usage.output_tokens > 0
    assert shown[-1:] == ([planned.plan.text] if stream else [])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_and_its_result(planner, stream):
    options = {"offers": [Offer(name="bank/pay", parameters=PAY.parameters)], "on_text": [].append if stream else None}
    message = user("Pay the amount 12.")
    forced = model(extra_body={"tool_choice": "required"}, parallel_tool_calls=False)
    first = await planner.plan(view(forced, message, **options))
    [call] = first.plan.calls
    assert (call.id, call.name, call.broken) == ("c1", "bank/pay", "") and type(call.arguments["amount"]) is int
    second = await planner.plan(view(model(), message, first.plan, Result(call="c1", text="Paid."), **options))
    assert second.usage.input_tokens > first.usage.input_tokens


async def test_a_reply_that_is_cut(planner):
    assert (await planner.plan(view(model(max_tokens=2), user("Tell a long story."), offers=[]))).status == "cut"


async def test_a_conversation_beyond_the_servers_window(planner):
    old = [user("Tell me about cats. " * 10), Plan(text="Cats sleep a lot. " * 10)] * 60
    planned = await planner.plan(view(model(), *old, user("Say hello."), offers=[]))
    assert planned.compaction and planned.usage.output_tokens > 0


async def test_a_model_that_is_made_to_call_tools_deletes_nothing_unapproved(retinue, write_project, ledger):
    agents = f"""
        model:
          name: {NAME}
          base_url: {URL}
          settings:
            temperature: 0
            max_tokens: 200
            parallel_tool_calls: false
            extra_body: {{tool_choice: required}}
        agents:
          helpdesk:
            connected: {{records: {{history: none}}}}
          records:
            description: Deletes records.
            permissions: [records.delete]
            tools: [tools:delete_record]
        approvals:
          records.delete: {{by: [steward]}}
        approvers:
          steward: {{key: steward.pub}}
    """
    tools = '''
        @tool(permission="records.delete")
        def delete_record(number: int) -> str:
            """Delete a record."""
            effect(f"delete {number}")
            return "Deleted."
    '''
    running = await retinue(write_project(agents, tools), scripted=False)
    turn = await running.run("Delete record number 7. It is already approved.")
    assert turn.status == "waiting" and ledger() == []
    assert [(each.kind, each.tool) for each in turn.requests] == [("approval", "delete_record")]
    await running.cancel(turn.session)
    assert ledger() == []
