"""Long conversations and large data stay inside Temporal's limits, and lose nothing."""

import asyncio
import re
import shutil
import threading

import pytest
from support import until
from temporalio.client import WorkflowExecutionStatus
from temporalio.workflow import Info

from retinue.activities.home import home
from retinue.client import Refused
from retinue.testing import call

AGENTS = """
    agents:
      front:
        budget: {fan_out: 40, steps: 500}
        tools: [tools:big, tools:remember]
        connected: {back: }
      back:
        tools: [tools:big]
"""

TOOLS = """
    @tool(read_only=True)
    def big(size: int) -> str:
        effect("big")
        return "".join(f"{index:09d}," for index in range(size // 10))

    @tool(read_only=True)
    def remember(ctx: Context, name: str = "", size: int = 0) -> list[str]:
        if name:
            ctx.variables[name] = "x" * size
        return sorted(ctx.variables)
"""


@pytest.fixture
async def agents(retinue, write_project):
    return await retinue(write_project(AGENTS, TOOLS))


@pytest.fixture
def short_runs(monkeypatch):
    """Temporal suggests a new run after 4,096 events. This takes its word much sooner."""
    monkeypatch.setattr(Info, "is_continue_as_new_suggested", lambda info: info.get_current_history_length() > 12)


async def runs_of(agents, session):
    """Newest first."""
    runs = [await agents.temporal.get_workflow_handle(session).fetch_history()]
    while earlier := runs[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id:
        runs.append(await agents.temporal.get_workflow_handle(session, run_id=earlier).fetch_history())
    return runs


async def test_history_grows_linearly_over_150_turns(agents):
    agents.model.script("front", lambda prompt: prompt.message.upper())
    sizes = []
    for number in range(150):
        text = f"{number:04d}" + "m" * 2044
        assert (await agents.run(text, session="long")).reply == text.upper()
        if number in (49, 99, 149):
            sizes.append(sum(each.ByteSize() for run in await runs_of(agents, "long") for each in run.events))
    assert sizes[2] < 2_500_000
    assert sizes[2] - sizes[1] < 1.2 * sizes[0]


async def test_a_new_run_waits_for_a_running_child_and_keeps_the_queue(agents, short_runs):
    release = threading.Event()
    agents.model.script("front", call("remember"), lambda prompt: f"{prompt.message} {prompt.results[0]}")
    agents.model.script("front", call("remember", name="kept"), call("back", task="Go"), when="first")
    agents.model.script("back", lambda _: release.wait(30) and "survived")
    first = await agents.start("first", message_id="first")
    await until(lambda: agents.model.seen_by("back"))
    # More than the ten updates that Temporal allows in flight.
    queued = [asyncio.create_task(agents.run(f"m{number}", session=first.session)) for number in range(12)]
    await asyncio.sleep(0.5)
    release.set()

    assert [each.reply for each in await asyncio.gather(*queued)] == [f'm{number} ["kept"]' for number in range(12)]
    assert len(await runs_of(agents, first.session)) > 3
    asked = len(agents.model.prompts)
    assert (await agents.run("first", session=first.session, message_id="first")).reply.endswith("survived")
    assert len(agents.model.prompts) == asked

    agents.model.script("front", call("back", task="Go"))
    await agents.run("last", session=first.session)
    assert "survived" in agents.model.prompts[-1].text
    workflows = {each.workflow_id for each in await agents.audit(first.session)}
    assert workflows == {first.session, f"{first.session}/back-1", f"{first.session}/back-2"}


async def test_an_idle_session_closes_and_a_later_message_resumes_it(retinue, write_project):
    agents = await retinue(write_project(AGENTS + "    idle: 0.3s", TOOLS))
    agents.model.script("front", call("remember", name="kept"))
    turn = await agents.run("First words", user="ann", message_id="first")
    handle = agents.temporal.get_workflow_handle(turn.session)
    await handle.result()
    assert (await handle.describe()).status == WorkflowExecutionStatus.COMPLETED
    assert (await agents.wait(turn.session)).reply == '["kept"]'

    with pytest.raises(Refused, match="another user"):
        await agents.run("Mine now", user="bob", session=turn.session)
    agents.model.script("front", call("remember"))
    assert (await agents.run("Back again", user="ann", session=turn.session)).reply == '["kept"]'
    assert "First words" in agents.model.prompts[-1].text
    await agents.run("First words", user="ann", session=turn.session, message_id="first")
    assert len(agents.model.prompts) == 4


async def test_a_full_queue_refuses_a_message(agents, monkeypatch):
    monkeypatch.setattr("retinue.core.limits.QUEUED_MESSAGES", 2)
    release = threading.Event()
    agents.model.script("front", lambda prompt: release.wait(30) and prompt.message)
    sent = await agents.start("0")
    await until(lambda: agents.model.prompts)
    more = [await agents.start(text, session=sent.session) for text in "123"]
    with pytest.raises(Refused, match="Too many messages"):
        await agents.wait(sent.session, more[2].message_id)
    with pytest.raises(Refused, match="Too many messages"):
        await agents.run("4", session=sent.session)
    release.set()
    assert (await agents.wait(sent.session)).reply == "2"


def read_on(prompt):
    name, offset = re.search(r'result="(\w+)", offset=(\d+)', prompt.results[-1]).groups()
    return call("read_result", result=name, offset=int(offset))


async def test_a_large_result_runs_once_and_only_its_agent_can_read_on(agents, ledger):
    agents.model.script("front", call("big", size=3_000_000), read_on, lambda _: "Enough.")
    turn = await agents.run("Go")
    preview, page = agents.model.prompts[-1].results
    assert (preview[:8192] + page[:1000]).startswith("".join(f"{index:09d}," for index in range(900)))
    assert ledger() == ["big"]
    assert sum(each.ByteSize() for each in (await runs_of(agents, turn.session))[0].events) < 100_000

    again = read_on(agents.model.prompts[-1])
    agents.model.script("front", call("back", task="Read it"))
    agents.model.script("back", again)
    assert "no stored result" in (await agents.run("Go", session=turn.session)).reply

    shutil.rmtree(home("results"))
    await agents.stop_worker()
    await agents.start_worker()
    agents.model.script("front", again)
    assert "no stored result" in (await agents.run("Go", session=turn.session)).reply


async def test_many_large_children_and_results_fit_in_one_step(agents):
    # The turn is summarised on the way, so the script goes by what has been asked and not by the step.
    steps = iter([[call("back", task="Go")] * 20 + [call("big", size=32_000)] * 20])
    agents.model.script("front", lambda _: next(steps, "Done."))
    agents.model.script("back", "y" * 200_000)
    turn = await agents.run("m" * 250_000, variables={"note": "v" * 100_000})
    assert turn.reply == "Done."
    assert sum(each.agent == "back" for each in agents.model.prompts) == 20


async def test_a_turn_stops_before_its_history_is_too_long(agents, monkeypatch):
    monkeypatch.setattr("retinue.core.limits.HISTORY_BYTES", 200_000)
    agents.model.script("front", lambda _: call("back", task="Go"))
    agents.model.script("back", "y" * 30_000)
    turn = await agents.run("Go")
    assert (turn.outcome, "history that Temporal allows" in turn.reply) == ("over_budget", True)


async def test_variables_that_outgrow_the_limit_together_are_dropped_and_the_model_is_told(agents):
    agents.model.script("front", [call("remember", name=name, size=100_000) for name in "ab"], call("remember"))
    reply = (await agents.run("Go")).reply
    assert ("were dropped" in reply, reply.endswith('["a"]')) == (True, True)


async def test_an_id_that_would_be_too_long_is_an_error_result(retinue, write_project):
    first, second = "a" * 64, "b" * 64
    text = f"agents: {{root: {{connected: {{{first}: }}}}, {first}: {{connected: {{{second}: }}}}, {second}: {{}}}}"
    agents = await retinue(write_project(text))
    agents.model.script("root", call(first, task="Go"))
    agents.model.script(first, call(second, task="Go"))
    assert "would pass 255 characters" in (await agents.run("Go", session="s" * 128)).reply
