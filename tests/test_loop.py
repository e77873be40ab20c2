"""The agent loop: parallel calls, budgets, failures and cancellation."""

import asyncio
import threading

import pytest
from support import edit, histories, until
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.worker import Replayer

from retinue.activities.payloads import pack
from retinue.client import Client, Refused
from retinue.core import protocol
from retinue.core.budget import DEFAULT
from retinue.core.protocol import Caller, Scope, Start
from retinue.core.requests import User
from retinue.testing import Raw, ScriptedModel, call
from retinue.worker import RetinuePlugin

AGENTS = """
    agents:
      root:
        budget: {}
        tools: [tools:meet, tools:look, tools:flaky, tools:nap, tools:save]
        connected: {b: , c: }
      b:
        tools: [tools:meet, tools:look]
        connected: {c: }
      c:
        tools: [tools:meet, tools:look, tools:nap]
"""

TOOLS = """
    import threading
    together = threading.Barrier(4)

    @tool(read_only=True)
    def meet() -> str:
        together.wait(30)
        return "met"

    @tool(read_only=True)
    async def look(key: int = 0) -> str:
        if key == 99:
            effect("napping")
            await asyncio.sleep(60)
        if key < 0:
            raise ToolError("No such key.")
        return f"saw {key}"

    @tool(read_only=True)
    def flaky() -> str:
        effect("tried")
        raise ValueError("always broken")

    @tool(read_only=True)
    async def nap(seconds: float) -> str:
        effect("napping")
        await asyncio.sleep(seconds)
        return "awake"

    @tool
    def save() -> None:
        effect("saved")
"""


@pytest.fixture
def start(retinue, write_project):
    return lambda budget="{}": retinue(write_project(AGENTS.replace("budget: {}", f"budget: {budget}"), TOOLS))


async def test_calls_chosen_together_run_together_as_distinct_children(start):
    agents = await start()
    agents.model.script("root", [call("meet"), call("b", task="1"), call("b", task="2"), call("c", task="3")])
    for agent in "bc":
        agents.model.script(agent, call("meet"), lambda prompt: f"{prompt.agent}{prompt.message} {prompt.results[0]}")
    turn = await agents.run("Go")
    assert turn.reply.split("\n") == ["met", "b1 met", "b2 met", "c3 met"]
    tree = await histories(agents.temporal, turn.session)
    assert sorted(each.workflow_id.removeprefix(turn.session) for each in tree) == ["", "/b-1", "/b-2", "/c-1"]
    assert (turn.usage.steps, turn.usage.tokens) == (8, 8 * 15)


async def test_one_failure_cancels_nothing_and_attempts_are_bounded(start, ledger):
    agents = await start()
    calls = [
        call("flaky"),
        call("look", key=-1),
        call("look", key="x"),
        call("nope"),
        call("b", task="t"),
        call("look"),
    ]
    agents.model.script("root", calls)
    agents.model.script("b", Raw(400, {"error": {"message": "the child's model is down"}}))
    flaky, declined, invalid, invented, child, fine = (await agents.run("Go")).reply.split("\n")
    assert ("ValueError: always broken" in flaky, ledger()) == (True, ["tried"] * 3)
    assert "No such key." in declined
    assert "key: Input should be a valid integer" in invalid
    assert "Valid names: meet, look, flaky, nap, save, b, c." in invented
    assert "the child's model is down" in child
    assert fine == "saw 0"


async def test_a_failed_turn_leaves_the_session_usable(start):
    agents = await start("{steps: 3}")
    agents.model.script("root", call("save"), lambda _: call("nope"))
    agents.model.script("root", "Hello.", when="Hi")
    turn = await agents.run("Loop")
    assert (turn.status, turn.outcome, len(agents.model.prompts)) == ("failed", "over_budget", 3)
    assert turn.reply == "Stopped, because the budget ran out (3 steps). Done before that: save."
    assert (await agents.run("Hi", session=turn.session)).reply == "Hello."


async def test_children_share_the_tokens_and_their_usage_reaches_the_root(start):
    agents = await start("{tokens: 50}")
    agents.model.script("root", [call("b", task="1"), call("b", task="2"), call("c", task="3")])
    agents.model.script("b", lambda _: call("look"))
    agents.model.script("c", lambda _: call("look"))
    turn = await agents.run("Go")
    assert (turn.outcome, turn.usage.tokens, len(agents.model.prompts)) == ("over_budget", 60, 4)


async def test_money_is_a_budget(retinue, write_project):
    with ScriptedModel() as model:
        model.script("m", lambda _: call("look"))
        priced = f"model: {{name: 'openai-chat:m', base_url: '{model.url}', price: {{input: 1000, output: 2000}}}}"
        text = AGENTS.replace("budget: {}", f"budget: {{cost: 0.05}}\n        {priced}")
        turn = await (await retinue(write_project(text, TOOLS), scripted=False)).run("Go")
    assert (turn.outcome, turn.usage.cost) == ("over_budget", pytest.approx(0.06))


@pytest.mark.parametrize(
    ("budget", "step", "expected"),
    [
        ("{time: 0.2s}", call("nap", seconds=0.3), "(0.2 s of work)"),
        ("{time: 2s}", call("flaky"), "(2 s of work)"),
        ("{fan_out: 2}", [call("save")] * 3, "at most 2"),
        ("{depth: 1}", call("b", task="t"), "(depth of agents)"),
    ],
)
async def test_time_fan_out_and_depth_are_budgets(start, ledger, budget, step, expected):
    agents = await start(budget)
    agents.model.script("root", step)
    agents.model.script("b", call("c", task="t"))
    assert expected in (await agents.run("Go")).reply
    assert "saved" not in ledger()
    assert not agents.model.seen_by("c")


async def test_waiting_for_a_person_spends_no_time(start):
    agents = await start()
    agents.model.script("root", call("b", task="t"))
    agents.model.script("b", "warm")
    await agents.run("Load the model's client")
    agents.model.script("b", call("ask_user", question="Well?"))
    turn = await agents.run("Go")
    await asyncio.sleep(2)
    assert (await agents.run("Yes", session=turn.session)).usage.seconds < 2


async def test_cancel_during_a_model_call_starts_nothing_more(start, ledger):
    agents, asked, release = await start(), threading.Event(), threading.Event()
    agents.model.script("root", [call("b", task="t"), call("c", task="t")])
    agents.model.script("b", call("ask_user", question="Well?"))
    agents.model.script("c", lambda _: asked.set() or (release.wait(30) and call("nap", seconds=0)))
    sent = await agents.start("Go")
    await until(asked.is_set)
    await until(lambda: agents.inbox(sent.session))
    queued = await agents.start("An answer", session=sent.session)
    assert await agents.cancel(sent.session)
    release.set()
    assert (await agents.wait(sent.session, queued.message_id)).status == "cancelled"
    for history in await histories(agents.temporal, sent.session):
        described = await agents.temporal.get_workflow_handle(history.workflow_id).describe()
        assert described.status != WorkflowExecutionStatus.RUNNING
    assert ledger() == []
    agents.model.script("root", "Back.")
    assert (await agents.run("Hi", session=sent.session)).reply == "Back."


async def test_cancel_just_as_a_model_call_ends_starts_nothing_more(start, ledger):
    agents, asked, release = await start(), threading.Event(), threading.Event()
    agents.model.script("root", lambda _: asked.set() or (release.wait(30) and call("save")))
    sent = await agents.start("Go")
    await until(asked.is_set)
    # The draining worker finishes the model call, so the next one gets its result and the cancel together.
    stopping = asyncio.create_task(agents.stop_worker())
    await asyncio.sleep(0.5)
    release.set()
    await stopping
    await agents.cancel(sent.session, patience=0)
    await agents.start_worker()
    assert ((await agents.wait(sent.session)).status, ledger()) == ("cancelled", [])


async def test_a_bug_in_workflow_code_fails_the_turn_with_its_cause(start, monkeypatch):
    agents = await start()
    agents.model.script("root", call("look"))
    monkeypatch.setattr("retinue.workflows.loop.together", lambda _: 1 / 0)
    turn = await agents.run("Go")
    assert (turn.status, "ZeroDivisionError" in turn.reply) == ("failed", True)


async def test_a_changed_file_counts_from_the_next_turn_and_replay_holds(start):
    agents = await start()
    agents.model.script("root", call("b", task="t"), call("look"))
    agents.model.script("b", call("ask_user", question="Well?"))
    turn = await agents.run("Go")
    await agents.stop_worker()
    edit(agents.project.file, "budget: {}", "instructions: NEW-WORDS")
    await agents.start_worker()
    assert (await agents.run("Yes", session=turn.session)).reply == "Yes\nsaw 0"
    assert "NEW-WORDS" not in agents.model.seen_by("root")
    await agents.run("Again", session=turn.session)
    assert "NEW-WORDS" in agents.model.seen_by("root")
    for history in await histories(agents.temporal, turn.session):
        await Replayer(workflows=[], plugins=[RetinuePlugin()]).replay_workflow(history)


async def test_a_read_that_has_been_quick_runs_locally_and_still_replays(start):
    agents = await start()
    agents.model.script("root", *[call("look", key=key) for key in range(8)])
    turn = await agents.run("Go")
    assert turn.reply.split("\n") == [f"saw {key}" for key in range(8)]
    [history] = await histories(agents.temporal, turn.session)
    assert any(each.HasField("marker_recorded_event_attributes") for each in history.events)
    await Replayer(workflows=[], plugins=[RetinuePlugin()]).replay_workflow(history)


async def test_a_quick_read_that_turns_slow_moves_to_a_regular_activity_and_can_be_cancelled(start, ledger):
    agents = await start()
    agents.model.script("root", *[call("look", key=key) for key in range(8)], call("look", key=99))
    sent = await agents.start("Go")
    handle = agents.temporal.get_workflow_handle(sent.session)

    async def regular():
        pending = (await handle.describe()).raw_description.pending_activities
        return ledger() and [each for each in pending if each.activity_type.name == protocol.CALL]

    await until(regular)
    assert await agents.cancel(sent.session)
    assert (await agents.wait(sent.session)).status == "cancelled"
    await Replayer(workflows=[], plugins=[RetinuePlugin()]).replay_workflow(await handle.fetch_history())


async def test_only_an_entry_agent_can_be_a_root(start):
    agents = await start()
    assert (await agents.run("Go", agent="b", session="not-an-entry")).reply.startswith("Users may not address b.")

    scope = Scope(session="x", origin="x", turn=1, user=User(name="ann"), callers=[f"{agents.task_queue}/root"])
    forged = Start(agent="b", task="Go", caller=Caller(workflow_id="x", call="c1", scope=scope, allowance=DEFAULT))
    with pytest.raises(WorkflowFailureError) as failed:
        await agents.temporal.execute_workflow(protocol.AGENT, pack(forged), id="forged", task_queue=agents.task_queue)
    assert "only from a parent workflow" in str(failed.value.cause)
    assert not agents.model.prompts


async def test_a_session_refuses_what_is_not_its_own(start):
    agents = await start()
    agents.model.script("root", "Hello.")
    turn = await agents.run("Hi", user="ann")
    for send in (agents.run, agents.start):
        with pytest.raises(Refused, match="another user"):
            await send("Hi", user="bob", session=turn.session)
    handle = agents.temporal.get_workflow_handle(turn.session)
    for name, args in [(protocol.MESSAGE, []), (protocol.MESSAGE, ["STRAY"]), (protocol.PROGRESS, [1]), ("x", [1, 2])]:
        await handle.signal(name, args=args)
    await handle.signal(protocol.MESSAGE, {"id": "1", "user": {"name": "bob"}, "text": "STRAY"})
    assert (await agents.run("Again", user="ann", session=turn.session)).reply == "Hello."
    assert "STRAY" not in agents.model.seen_by("root")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"text": " "}, "empty"),
        ({"text": "x" * 300_000}, "over 256 KB"),
        ({"text": "\udcff"}, "unicode|surrogate"),
        ({"variables": {"x": "y" * 200_000}}, "over 128 KB"),
        ({"variables": {"x": object()}}, "serialize"),
        ({"session": "a/b"}, "no '/'"),
        ({"session": "s" * 129}, "1 to 128"),
        ({"user": ""}, "user.name"),
    ],
)
async def test_a_bad_message_is_refused_before_it_is_sent(temporal, options, expected):
    with pytest.raises(Refused, match=expected):
        await Client(temporal).run(**{"text": "Hi"} | options)
