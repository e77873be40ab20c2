"""A connected agent gets what its link hands over, and nothing else."""

import pytest
from support import edit

from retinue.testing import call

AGENTS = """
    agents:
      front:
        instructions: FRONT-INSTRUCTIONS
        private: [card]
        tools: [tools:look_up, tools:echo]
        topics:
          shout: {prompt: "Shout {{ text }} for {{ user.name }}", inputs: {text: {}}}
          recall: {run: tools:recall}
        connected:
          sales: {history: all, inputs: {customer: "{{ user.name }}"}}
          vault: {history: none, inputs: {number: "{{ card }}"}}
          pricer: {reply: direct}
      sales:
        inputs: {customer: {}, count: {type: integer, default: 1}}
        tools: [tools:show_variables]
        connected: {deep: }
      deep: {}
      vault:
        inputs: {number: {}}
        tools: [tools:show_variables]
        permissions: [charge]
        topics: {charge: {run: tools:charge}}
      pricer:
        outputs: {price: {type: number}}
    approvals: {charge: {by: [fay]}}
    approvers: {fay: {key: fay.pub}}
"""

TOOLS = """
    @tool(read_only=True)
    def look_up(ctx: Context) -> str:
        ctx.variables["tier"] = "GOLD-VARIABLE"
        return "TOOL-RESULT"

    @tool(read_only=True)
    def echo(ctx: Context, name: str, value: str = "") -> dict:
        seen = ctx.variables.get(name)
        ctx.variables[name] = value or seen
        return {"seen": seen}

    @tool(read_only=True)
    def recall(ctx: Context) -> list[str]:
        return [each.text for each in ctx.conversation]

    @tool(read_only=True)
    def show_variables(ctx: Context) -> dict:
        return ctx.variables

    @tool(permission="charge")
    def charge(ctx: Context) -> str:
        effect(ctx.variables["number"])
        return f"charged {ctx.variables['number']}"
"""


@pytest.fixture
async def agents(retinue, write_project):
    running = await retinue(write_project(AGENTS, TOOLS))
    running.model.script("front", call("look_up"), lambda prompt: f"re {prompt.message}")
    running.model.script("sales", call("show_variables"))
    return running


async def converse(agents, *messages):
    session = None
    for message in messages:
        turn = await agents.run(message, user="ann", session=session)
        session = turn.session
    return turn


def said_to(agents, agent):
    first = next(prompt for prompt in agents.model.prompts if prompt.agent == agent)
    return [each["content"] for each in first.body["messages"] if each["role"] != "system"]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("all", ["one", "re one", "two", "re two", "Quote", "TASK"]),
        ("1", ["two", "re two", "Quote", "TASK"]),
        ("none", ["Quote"]),
        ("none, task: model", ["TASK"]),
    ],
)
async def test_only_the_conversation_crosses_and_only_as_far_as_the_link_says(agents, history, expected):
    edit(agents.project.file, "history: all", f"history: {history}")
    agents.model.script("front", call("sales", task="TASK"), when="Quote")
    await converse(agents, "one", "two", "Quote")
    assert said_to(agents, "sales") == expected
    for kept in ("FRONT-INSTRUCTIONS", "TOOL-RESULT", "GOLD-VARIABLE"):
        assert kept not in agents.model.seen_by("sales")


async def test_pasted_messages_do_not_cross_and_a_child_passes_on_only_what_it_got(agents):
    edit(agents.project.file, "history: all", "history: none")
    agents.model.script("front", call("sales", task="They said: SECRET", customer="SECRET"), when="Quote")
    agents.model.script("sales", [call("deep", task="Go"), call("show_variables")])
    agents.model.script("deep", "ok")
    turn = await converse(agents, "my SECRET", "Quote")
    assert turn.reply == 'ok\n{"count":1,"customer":"ann"}'
    assert "SECRET" not in agents.model.seen_by("sales") + agents.model.seen_by("deep")
    assert said_to(agents, "deep") == ["Quote", "Go"]
    offered = {each["function"]["name"]: each["function"] for each in agents.model.prompts[0].body["tools"]}
    assert list(offered["sales"]["parameters"]["properties"]) == ["count"]


async def test_an_input_of_the_wrong_type_starts_no_child(agents):
    agents.model.script("front", call("sales", task="Go", count="many"))
    assert "count: 'many' is not of type 'integer'" in (await converse(agents, "Quote")).reply
    assert not agents.model.seen_by("sales")


async def test_topics_share_the_conversation_and_variables(agents):
    agents.model.script("front", [call("shout", text="{{ 7 * 7 }}"), call("recall")], when="Now")
    agents.model.script("front", lambda prompt: prompt.message.upper(), when="Shout")
    turn = await converse(agents, "one", "Now")
    assert turn.reply == 'SHOUT {{ 7 * 7 }} FOR ANN\n["one","re one","Now"]'
    assert "re one" in next(each for each in agents.model.prompts if "Shout" in each.message).text


async def test_variables_are_frozen_for_a_step_and_merge_in_call_order(agents):
    both = [call("echo", name="x", value="first"), call("echo", name="x", value="second")]
    agents.model.script("front", both, call("echo", name="x"))
    turn = await agents.run("Go", variables={"x": "start"})
    assert turn.reply.split() == ['{"seen":"start"}', '{"seen":"start"}', '{"seen":"second"}']


async def test_a_private_variable_reaches_tools_and_never_a_model_or_an_approver(agents, ledger):
    card = '4111 "1111" é'
    agents.model.script("front", [call("echo", name="card"), call("vault")])
    agents.model.script("vault", call("show_variables"), call("charge"))
    turn = await agents.run("Charge", user="ann", variables={"card": card})
    assert turn.requests[0].variables == {"number": "[private]"}
    assert "4111" not in turn.requests[0].opened.request.model_dump_json(exclude={"subject": {"unmasked"}})
    await agents.approve_as("fay", turn.requests[0])
    assert (await agents.wait(turn.session)).reply.endswith("charged [private]")
    assert ledger() == [card]
    assert "4111" not in agents.model.seen_by("front") + agents.model.seen_by("vault")


async def test_a_private_value_is_masked_as_a_key_too(agents):
    edit(agents.project.file, "{{ card }}", "{{ balances | tojson }}")
    agents.model.script("front", call("vault"))
    agents.model.script("vault", "ok")
    await agents.run("Go", variables={"card": ["4111-1", "4111-2"], "balances": {"4111-1": 5, "4111-2": 7}})
    assert "4111" not in agents.model.seen_by("front") + agents.model.seen_by("vault")
    assert '{"[private]":5,"[private] 2":7}' in agents.model.prompts[0].body["messages"][0]["content"]


async def test_typed_outputs_are_checked_and_a_direct_reply_saves_a_model_call(agents):
    agents.model.script("front", call("pricer", task="Price it"))
    agents.model.script("pricer", "It is cheap.")
    agents.model.script(
        "pricer", call("finish", price="low"), call("finish", price=9.5, findings="It is 9.50."), when="finish"
    )
    turn = await converse(agents, "Price")
    assert (turn.reply, [each.agent for each in agents.model.prompts].count("front")) == ("It is 9.50.", 1)

    edit(agents.project.file, "{reply: direct}", "{}")
    assert '"price":9.5' in (await converse(agents, "Price")).reply.replace(" ", "")


async def test_an_agent_that_never_gives_its_outputs_fails(agents):
    agents.model.script("front", call("pricer", task="Price it"))
    agents.model.script("pricer", "It is cheap.")
    assert "pricer ended without its outputs" in (await converse(agents, "Price")).reply


async def test_a_direct_reply_drops_no_other_intent_of_the_local_planner(retinue, write_project):
    text = """
        agents:
          front:
            topics:
              hours: {description: Tell the opening hours., reply: direct, steps: [{say: We open at nine.}]}
              parking: {description: Explain where to park a car., reply: direct, steps: [{say: Park out back.}]}
    """
    agents = await retinue(write_project(text), scripted=False)
    reply = (await agents.run("What are your opening hours? Also, where can I park my car?")).reply
    assert ("We open at nine." in reply, "Park out back." in reply) == (True, True)


async def test_asking_what_a_misspelt_agent_saw_is_an_error(agents):
    with pytest.raises(LookupError, match="Did you mean 'sales'"):
        agents.model.seen_by("sale")
