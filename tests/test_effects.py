"""A write runs at most once, and an outcome that is not known is said to be unknown."""

from functools import partial

import pytest
from support import BANK, BANK_TOOLS, edit, histories, until
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.worker import Worker

from retinue.client import NotFound
from retinue.testing import call

TRUSTED = BANK.replace("permissions: [notes.write]", "permissions: [notes.write, pay]")

AGENTS = """
    agents:
      front:
        permissions: [write]
        tools: [tools:slow, tools:ticket, tools:refuse, tools:leave, tools:stall]
        connected: {back: }
      back:
        permissions: [write]
        tools: [tools:stall]
"""

TOOLS = """
    @tool(timeout=0.3)
    def slow() -> None:
        effect("slow")
        time.sleep(1)

    @tool(idempotent=True)
    def ticket(ctx: Context, fail: int) -> str:
        effect(ctx.idempotency_key)
        if (HERE / "ledger").read_text().count(ctx.idempotency_key) <= fail:
            raise ConnectionError
        return "open"

    @tool
    def refuse() -> None:
        effect("asked")
        raise ToolError("Nothing was done.")

    @tool
    def leave() -> None:
        effect("left")
        raise SystemExit(2)

    @tool(permission="write")
    async def stall() -> str:
        effect("stalling")
        while not (HERE / "go").exists():
            await asyncio.sleep(0.02)
        return "finished"
"""


@pytest.fixture
async def agents(retinue, write_project):
    return await retinue(write_project(AGENTS, TOOLS))


@pytest.mark.parametrize("tool", ["slow", "leave"])
async def test_a_write_that_times_out_or_raises_is_unknown_and_not_repeated(agents, ledger, tool):
    agents.model.script("front", call(tool), call(tool), "All is well.")
    turn = await agents.run("Go")
    first, second = agents.model.prompts[-1].results
    assert ("outcome is unknown" in first, "must resolve" in second, len(ledger())) == (True, True, 1)
    assert turn.reply.startswith(f"All is well.\n\n[The outcome of {tool} is unknown.")
    assert [each.id for each in turn.unknown] == [f"{turn.session}#c1"]


async def test_a_default_that_differs_each_time_does_not_hide_a_repeat(retinue, write_project, ledger):
    tools = """
        import pydantic, uuid

        class Order(pydantic.BaseModel):
            id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

        @tool
        def place(order: Order) -> None:
            effect("placed")
            raise ConnectionError
    """
    agents = await retinue(write_project("agents: {a: {tools: [tools:place]}}", tools))
    agents.model.script("a", call("place", order={}), call("place", order={}))
    assert ("must resolve" in (await agents.run("Go")).reply, ledger()) == (True, ["placed"])


async def test_a_tool_error_means_nothing_was_done(agents, ledger):
    agents.model.script("front", call("refuse"), call("refuse"))
    turn = await agents.run("Go")
    assert (turn.unknown, ledger()) == ([], ["asked", "asked"])


async def test_an_idempotent_write_is_retried_under_one_key(agents, ledger):
    agents.model.script("front", [call("ticket", fail=1), call("ticket", fail=9)])
    turn = await agents.run("Go")
    assert turn.reply.startswith("open\n")
    assert sorted(ledger().count(key) for key in set(ledger())) == [2, 3]
    assert [each.arguments for each in turn.unknown] == [{"fail": 9}]


async def test_an_unknown_write_blocks_later_children_and_runs_until_a_person_resolves_it(bank, ledger):
    agents = await bank(call("pay", amount=13), agents=TRUSTED)
    turn = await agents.run("Pay")
    assert await agents.cancel(turn.session)
    assert "must resolve" in (await agents.run("Pay again", session=turn.session)).reply
    assert ledger() == ["pay 13"]

    [unknown] = (await agents.status(turn.session)).unknown
    with pytest.raises(NotFound):
        await agents.resolve(f"{turn.session}#c99", done=False)
    await agents.resolve(unknown.id, done=False, by="olga", note="The bank has no such payment.")
    await agents.run("Pay again", session=turn.session)
    assert ledger() == ["pay 13", "pay 13"]
    assert "did not take effect" in agents.model.seen_by("front")
    assert "The bank has no such payment." in "".join(
        each.model_dump_json() for each in await agents.audit(turn.session)
    )


async def test_a_write_cancelled_midway_is_unknown(agents, ledger):
    agents.model.script("front", call("back", task="Go"))
    agents.model.script("back", call("stall"))
    sent = await agents.start("Go")
    await until(ledger)
    assert await agents.cancel(sent.session)
    turn = await agents.wait(sent.session)
    assert (turn.status, [each.tool for each in turn.unknown]) == ("cancelled", ["stall"])


async def test_withdrawing_a_turn_lets_its_running_write_finish(agents, ledger, tmp_path):
    edit(
        agents.project.file,
        "permissions: [write]\n    tools: [tools:slow",
        "permissions: [write, talk]\n    tools: [tools:slow",
    )
    edit(agents.project.file, "{back: }", "{back: {confirm: true}}")
    agents.model.script("front", [call("stall"), call("back", task="Go")])
    agents.model.script("front", "Fine.", when="Never mind")
    sent = await agents.start("Go")
    await until(lambda: ledger() and agents.inbox(sent.session))
    await agents.start("Never mind", session=sent.session)

    async def withdrawn():
        return not await agents.inbox(sent.session)

    await until(withdrawn)
    (tmp_path / "go").touch()
    turn = await agents.wait(sent.session)
    assert (turn.reply, turn.unknown) == ("Fine.", [])
    assert "finished" in agents.model.prompts[-1].text


@pytest.mark.parametrize("victim", ["", "/back-1"])
async def test_a_write_under_a_terminated_agent_is_unknown(agents, ledger, victim):
    agents.model.script("front", call("back", task="Go"))
    agents.model.script("back", call("stall"))
    sent = await agents.start("Go")
    await until(ledger)
    await agents.temporal.get_workflow_handle(sent.session + victim).terminate()
    assert (await agents.wait(sent.session)).status == ("replied" if victim else "failed")
    assert "must resolve" in (await agents.run("Again", session=sent.session)).reply
    assert ledger() == ["stalling"]
    assert (await agents.wait(sent.session, sent.message_id)).status == ("replied" if victim else "failed")
    roles = [each["role"] for each in agents.model.prompts[-1].body["messages"]]
    assert roles.count("tool") == 2


async def test_a_tool_that_heartbeats_by_itself_keeps_its_claim(retinue, write_project):
    """A write that is lost with no heartbeat details counts as never begun, and is sent again."""
    tools = """
        from temporalio import activity

        @tool
        async def beat() -> bool:
            handle = activity.client().get_workflow_handle(activity.info().workflow_id)

            async def pending():
                return (await handle.describe()).raw_description.pending_activities[0]

            claimed = (await pending()).last_heartbeat_time
            activity.heartbeat()
            while (now := await pending()).last_heartbeat_time == claimed:
                await asyncio.sleep(0.02)
            return bool(now.heartbeat_details.payloads)
    """
    agents = await retinue(write_project("agents: {a: {tools: [tools:beat]}}", tools))
    agents.model.script("a", call("beat"))
    assert (await agents.run("Go")).reply == "true"


async def test_a_read_that_became_a_write_in_mid_turn_does_not_run(retinue, write_project, ledger):
    tools = """
        @tool(read_only=True, name="act")
        def reads() -> None: ...

        @tool(name="act")
        def writes() -> None:
            effect("wrote")
    """
    agents = await retinue(write_project("agents: {a: {tools: [tools:reads]}}", tools))
    agents.model.script(
        "a", lambda _: edit(agents.project.file, "reads", "writes") or call("act"), lambda p: p.results[0]
    )
    assert "became a write" in (await agents.run("Go")).reply
    assert ledger() == []


async def test_an_activity_that_became_a_python_write_in_mid_turn_does_not_run(retinue, write_project, ledger):
    native = "{activity: leave, description: Leave.}"
    agents = await retinue(write_project(f"agents: {{a: {{tools: [{native}]}}}}", TOOLS))
    change = partial(edit, agents.project.file, native, "tools:leave")
    agents.model.script("a", lambda _: change() or call("leave"), lambda prompt: prompt.results[0])
    assert ("did not run" in (await agents.run("Go")).reply, ledger()) == (True, [])


async def reset(agents, history, after):
    """To the first workflow task that completed after an event of the kind named."""
    events = iter(history.events)
    next(each for each in events if each.HasField(after))
    task = next(each for each in events if each.HasField("workflow_task_completed_event_attributes"))
    await reset_to(agents, history, task)


async def reset_to(agents, history, task):
    request = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution=WorkflowExecution(workflow_id=history.workflow_id, run_id=history.run_id),
        workflow_task_finish_event_id=task.event_id,
        request_id="reset",
    )
    await agents.temporal.workflow_service.reset_workflow_execution(request)


async def test_a_reset_to_just_after_an_approval_asks_again(bank, ledger):
    text = """
        agents: {front: {permissions: [pay], tools: [tools:pay]}}
        approvals: {pay: {by: [fay], also_when: "true"}}
        approvers: {fay: {key: fay.pub}}
    """
    agents = await bank(agents=text)
    agents.model.script("front", call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    await agents.approve_as("fay", turn.requests[0])
    await agents.wait(turn.session)
    history = (await histories(agents.temporal, turn.session))[0]
    await reset(agents, history, "child_workflow_execution_completed_event_attributes")

    [request] = (await agents.wait(turn.session)).requests
    assert (request.kind, "was reset" in request.why, ledger()) == ("approval", True, ["pay 5"])
    await agents.approve_as("fay", request)
    assert ((await agents.wait(turn.session)).reply, ledger()) == ("paid 5", ["pay 5"] * 2)


async def test_after_a_reset_even_a_free_write_of_a_child_waits_for_a_person(bank, ledger):
    agents = await bank(call("pay", amount=5), agents=TRUSTED, tools=BANK_TOOLS)
    turn = await agents.run("Pay", user="ann")
    await reset(agents, (await histories(agents.temporal, turn.session))[0], "activity_task_completed_event_attributes")
    [request] = (await agents.wait(turn.session)).requests
    assert (request.kind, request.agent, ledger()) == ("consent", "teller", ["pay 5"])


async def test_a_reset_to_just_before_a_users_activity_waits_for_a_person(retinue, write_project):
    shipped = []

    @activity.defn
    async def ship() -> None:
        shipped.append(True)

    text = "agents: {a: {tools: [{activity: ship, task_queue: depot, description: Ship it.}]}}"
    agents = await retinue(write_project(text))
    agents.model.script("a", call("ship"))
    async with Worker(agents.temporal, task_queue="depot", activities=[ship]):
        turn = await agents.run("Go", user="ann")
        [history] = await histories(agents.temporal, turn.session)
        scheduled = (each.activity_task_scheduled_event_attributes for each in history.events)
        task = next(each.workflow_task_completed_event_id for each in scheduled if each.activity_type.name == "ship")
        await reset_to(agents, history, history.events[task - 1])
        [request] = (await agents.wait(turn.session)).requests
        assert (request.kind, len(shipped)) == ("consent", 1)
        await agents.answer(request, "yes", user="ann")
        assert ((await agents.wait(turn.session)).status, len(shipped)) == ("replied", 2)
