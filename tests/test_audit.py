"""The audit tells everything that happened in a tree, once, in order, from history alone."""

import dataclasses
import hashlib
import json
import threading
from datetime import timedelta

import pytest
import temporalio.client
from pydantic_core import to_json
from support import BANK, BANK_TOOLS, histories, until
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.converter import DataConverter, PayloadCodec, WithSerializationContext
from temporalio.workflow import Info

from retinue.client import Client, NotFound
from retinue.client.audit import audit
from retinue.client.audit_html import html_page
from retinue.client.audit_outline import outline
from retinue.client.audit_sources import TemporalSource
from retinue.client.audit_tree import tree_text
from retinue.core import keys, protocol
from retinue.core.errors import RetinueError
from retinue.core.events import spent
from retinue.core.wire import canonical
from retinue.testing import Raw, call
from retinue.workflows import call_agent


def of(events, kind):
    return [event for event in events if event.kind == kind]


def story(events):
    return [f"{event.agent} {event.kind}" for event in events if event.kind != "plan"]


async def audited(agents, workflow_id):
    """Also checks that no format loses an event."""
    events = await agents.audit(workflow_id)

    def held(nodes):
        return [id(each) for node in nodes for each in node.events] + [i for n in nodes for i in held(n.children)]

    assert sorted(held(outline(events))) == sorted(map(id, events))
    assert html_page(events).count("<dt>kind<dd>") == len(events)
    return events


class Altered(TemporalSource):
    """Temporal, with a change to the histories of one workflow."""

    def __init__(self, client, workflow_id, change):
        super().__init__(client)
        self.workflow_id, self.change = workflow_id, change

    async def history(self, workflow_id, run_id):
        history = await super().history(workflow_id, run_id)
        return self.change(history) if workflow_id == self.workflow_id else history


async def approved_payment(bank, **options):
    agents = await bank(call("pay", amount=5), **options)
    turn = await agents.run("Pay Bob", user="ann")
    await agents.approve_as("fay", turn.requests[0])
    await agents.wait(turn.session)
    return agents, turn.session, turn.requests[0].id


async def test_the_whole_story_from_any_id_with_no_worker(bank):
    text = BANK.replace("{teller: , middle: }", "{teller: {when: Money must move.}}")
    agents = await bank(call("pay", amount=5), agents=text)
    turn = await agents.run("Pay Bob", user="ann")
    [request], session = turn.requests, turn.session
    await agents.temporal.get_workflow_handle(request.id).signal(protocol.DECISION, {"verdict": "approve"})
    await agents.approve_as("ida", request)
    await agents.approve_as("fay", request)
    final = await agents.wait(session)
    await agents.stop_worker()

    events = await audited(agents, session)
    assert story(events) == [
        *("front session", "front message", "front turn", "front call"),
        *("teller handover", "teller call", "teller request", "teller refused", "teller refused", "teller decision"),
        *("teller settled", "teller result", "teller reply", "front result", "front reply"),
    ]
    child = f"{session}/teller-1"
    assert {e.workflow_id: e.parent_id for e in events} == {session: None, child: session, request.id: child}
    assert await agents.audit(child) == await agents.audit(request.id) == events
    own = [event for event in events if event.workflow_id != session]
    assert await agents.audit(child, only=True) == await agents.audit(request.id, only=True) == own
    assert {event.workflow_id for event in await agents.audit(session, only=True)} == {session}

    [handover], [decision], [asked] = of(events, "handover"), of(events, "decision"), of(events, "request")
    assert of(events, "call")[0].description == "Money must move."
    assert (handover.task, [said.text for said in handover.history]) == ("Pay", ["Pay Bob"])
    assert [(each.by, each.why) for each in of(events, "refused")] == [
        ("", "The signal is unsigned or malformed."),
        ("ida", "ida may not decide on pay."),
    ]
    assert decision.by == "fay"
    assert keys.verifies(keys.public_line(agents.key("fay")), decision.proof.signature, decision.proof.signed.encode())
    assert json.loads(decision.proof.signed)[-1] == hashlib.sha256(canonical(asked.as_signed)).hexdigest()
    assert spent(events).tokens == final.usage.tokens == 60
    assert events[-1].total == final.usage
    assert await agents.called(session) == await agents.called(session, "ok") == ["front.teller", "teller.pay"]
    assert await agents.called(session, "denied") == []


async def test_an_id_that_names_nothing(bank):
    agents, session, _ = await approved_payment(bank)
    for wrong in ("nothing", f"{session}/teller-9", "it's", "back\\", '" OR "', "", "x" * 5000, "\udcff", "/"):
        with pytest.raises(NotFound, match="There is no session"):
            await agents.audit(wrong)


async def test_attempts_failures_and_steps_of_a_topic(retinue, write_project):
    text = """
        agents:
          front:
            tools: [tools:flaky, tools:lost, tools:quick]
            topics:
              both: {description: Both., steps: [{call: quick}, {say: Finished.}]}
    """
    tools = """
        from temporalio import activity

        @tool(read_only=True)
        def flaky() -> str:
            return str(1 / (activity.info().attempt - 1))

        @tool
        def lost() -> str:
            raise ConnectionError("the line went dead")

        @tool(read_only=True)
        def quick() -> str:
            return "quick"
    """
    agents = await retinue(write_project(text, tools))
    agents.model.script("front", [call("flaky"), call("lost"), call("both"), call("invented")], *[call("quick")] * 4)
    turn = await agents.run("Go")
    await agents.resolve(turn.unknown[0].id, done=True, by="olga", note="Saw it.")
    await until(lambda: found(agents, turn.session, "resolution"))

    events = await audited(agents, turn.session)
    results = {each.name: each for each in of(events, "result")}
    assert (results["flaky"].attempts, results["flaky"].text) == (2, "1.0")
    assert "ZeroDivisionError" in results["flaky"].last_failure
    assert [results[name].status for name in ("lost", "both", "invented")] == ["unknown", "ok", "error"]
    assert (results["invented"].attempts, results["both"].text) == (0, "Finished.")
    assert sorted(each.call for each in of(events, "result")) == sorted(each.call for each in of(events, "call"))
    assert [each.within for each in of(events, "call") if each.name == "quick"] == [results["both"].call, *[""] * 4]
    assert [each.text for each in of(events, "reply")] == [turn.reply]
    assert "must check it" in turn.reply
    assert (events[-1].by, events[-1].done, events[-1].caller) == ("olga", True, turn.unknown[0].id)


async def found(agents, workflow_id, kind):
    return of(await agents.audit(workflow_id), kind)


async def test_a_failed_child_and_a_terminated_one(bank):
    agents = await bank(Raw(401, {"error": {"message": "Bad key"}}))
    session = (await agents.run("Pay")).session
    agents.model.script("teller", call("pay", amount=5))
    await agents.run("Again", session=session)
    await agents.temporal.get_workflow_handle(f"{session}/teller-2").terminate(reason="An operator said so")
    await until(lambda: found(agents, session, "settled"))
    await until(lambda: agents.called(session, "error"))
    await agents.wait(session)
    await agents.stop_worker()

    events = await audited(agents, session)
    failed = next(each for each in of(events, "reply") if each.agent == "teller")
    assert (failed.status, "Bad key" in failed.text) == ("error", True)
    assert [(e.agent, e.how, e.why) for e in of(events, "ended")] == [("teller", "terminated", "An operator said so")]
    assert [(each.name, each.status) for each in of(events, "result")] == [("teller", "error")] * 2
    assert "no result" in tree_text(events)


async def test_signals_that_are_not_yet_or_never_judged(bank):
    agents = await bank(call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    await agents.stop_worker()
    handle = agents.temporal.get_workflow_handle(turn.requests[0].id)
    await handle.signal("odd", "words")
    assert [(each.signal, each.text) for each in await found(agents, turn.session, "unjudged")] == [("odd", '"words"')]
    await handle.terminate()
    events = await audited(agents, turn.session)
    assert (of(events, "unjudged"), events[-1].why) == ([], "The request closed before this was judged.")


async def test_messages_across_continued_closed_and_resumed_runs(bank, monkeypatch):
    monkeypatch.setattr(Info, "is_continue_as_new_suggested", lambda info: info.get_current_history_length() > 12)
    agents = await bank()
    agents.model.script("front", lambda prompt: prompt.message.upper())
    session = (await agents.run("a", user="ann", message_id="a")).session
    for text in "abcd":
        await agents.start(text, session=session, user="ann", message_id=text)
    await agents.wait(session, "d")
    await agents.temporal.get_workflow_handle(session).signal(protocol.MESSAGE, "junk")
    await agents.cancel(session)
    await agents.run("e", session=session, user="ann")

    events = await audited(agents, session)
    assert [each.text for each in of(events, "message")] == list("abcde")
    assert [(each.turn, each.text) for each in of(events, "reply")] == list(enumerate("ABCDE", 1))
    runs = [each.how for each in of(events, "session")]
    assert [how for how in runs if how != "continued"] == ["started", "resumed"]
    assert "continued" in runs[: runs.index("resumed")]
    assert ["malformed" in each.why for each in of(events, "refused")] == [True]
    assert [each.how for each in of(events, "interrupted")] == ["cancel"]

    first = events[0].run_id
    source = Altered(agents.temporal, session, lambda history: None if _run_of(history) == first else history)
    assert [each.run_id for each in of(await audit(agents.temporal, source, session), "missing")] == [first]


def _run_of(history):
    return history[0].workflow_execution_started_event_attributes.original_execution_run_id


async def test_a_turn_is_shown_with_the_message_that_it_took_when_others_share_its_id(bank):
    agents = await bank()
    agents.model.script("front", lambda prompt: prompt.message.upper())
    session = (await agents.run("first", user="ann")).session
    await agents.stop_worker()
    for user, text in [("eve", "forged"), ("ann", "real"), ("ann", "changed")]:
        message = {"id": "same", "user": {"name": user}, "text": text}
        await agents.temporal.get_workflow_handle(session).signal(protocol.MESSAGE, message)
    await agents.start_worker()
    assert (await agents.wait(session)).reply == "REAL"
    tree = tree_text(await audited(agents, session))
    assert all(line in tree for line in ['turn 2 ann: "real"', 'message eve: "forged"', "refused a message from eve"])


async def test_after_a_reset_what_each_run_did_shows_once(bank, ledger):
    agents, session, _ = await approved_payment(bank)
    history = (await histories(agents.temporal, session))[0]
    tasks = [each for each in history.events if each.HasField("workflow_task_completed_event_attributes")]
    request = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution=WorkflowExecution(workflow_id=session),
        workflow_task_finish_event_id=tasks[1].event_id,
        request_id="reset",
        reason="Try again",
    )
    await agents.temporal.workflow_service.reset_workflow_execution(request)
    await agents.reject_as("gus", (await agents.wait(session)).requests[0])
    await agents.wait(session)

    events = await audited(agents, session)
    assert [len(of(events, kind)) for kind in ("session", "message", "turn", "handover")] == [1, 1, 1, 2]
    assert [(each.how, each.why) for each in of(events, "interrupted")] == [("reset", "Try again")]
    assert [each.status for each in of(events, "result") if each.name == "pay"] == ["ok", "rejected"]
    assert [each.by for each in of(events, "decision")] == ["fay", "gus"]
    assert len([each for each in of(events, "reply") if each.agent == "front"]) == 2
    assert (spent(events).tokens, ledger()) == (15 * len(agents.model.prompts), ["pay 5"])
    lines = [line.lstrip("│├└─ ").split()[0] for line in tree_text(events).splitlines()]
    assert lines.index("approved") < lines.index("reset") < lines.index("rejected")


async def test_a_history_that_is_gone_is_an_event_and_clocks_may_differ(bank):
    agents, session, request = await approved_payment(bank)
    child, whole = f"{session}/teller-1", await agents.audit(session)

    for start in (session, child):
        events = await audit(agents.temporal, Altered(agents.temporal, child, lambda _: None), start)
        assert [(e.workflow_id, e.agent, e.parent_id) for e in of(events, "missing")] == [(child, "teller", session)]
        assert "INCOMPLETE" in tree_text(events)
    events = await audit(agents.temporal, Altered(agents.temporal, session, lambda _: None), request)
    assert [each.workflow_id for each in of(events, "missing")] == [session]
    assert len(of(events, "decision")) == 1

    for skew in (-60, 60):

        def shifted(history, skew=skew):
            for event in history:
                event.event_time.seconds += skew
            return history

        assert story(await audit(agents.temporal, Altered(agents.temporal, child, shifted), session)) == story(whole)


async def test_private_values_are_masked_everywhere(retinue, write_project):
    text = """
        agents:
          front:
            private: [card, pin]
            tools: [tools:keep]
            connected: {back: {inputs: {number: "{{ card }}", city: "{{ city }}"}}}
          back:
            inputs: {number: {type: string}, city: {type: string}}
    """
    tools = """
        @tool(read_only=True)
        def keep(ctx: Context, pin: str) -> str:
            ctx.variables["pin"] = pin
            return "Kept."
    """
    agents = await retinue(write_project(text, tools))
    agents.model.script("front", call("keep", pin="zebra"), call("back", task="Go"))
    agents.model.script("back", "Done.")
    await agents.stop_worker()
    sent = await agents.start("My card is VISA-X and my PIN zebra", variables={"card": "VISA-X", "city": "Oslo"})
    assert b"VISA-X" not in to_json(await agents.audit(sent.session))
    await agents.start_worker()
    await agents.wait(sent.session)

    for events in (await agents.audit(sent.session), await agents.audit(f"{sent.session}/back-1", only=True)):
        shown = to_json(events).decode() + html_page(events) + tree_text(events)
        assert ("VISA-X" in shown, "zebra" in shown) == (False, False)
        [handover] = of(events, "handover")
        assert handover.inputs == {"number": "[private]", "city": "Oslo"}
        assert handover.history[0].text == "My card is [private] and my PIN [private]"


@workflow.defn(sandboxed=False)
class Between:
    @workflow.run
    async def run(self) -> str:
        return (await call_agent("back", "From between")).text


@workflow.defn(sandboxed=False)
class Above:
    @workflow.run
    async def run(self) -> str:
        return (await call_agent("front", "From above", user="ann")).text


@activity.defn
async def shaky() -> str:
    if activity.info().attempt == 1:
        raise ValueError("not yet")
    return "steady"


async def test_the_users_own_workflows_and_activities(retinue, write_project):
    text = """
        agents:
          front:
            tools:
              - {workflow: Between, description: Goes on., read_only: true}
              - {activity: shaky, description: Shakes., read_only: true}
          back: {description: Last.}
    """
    agents = await retinue(write_project(text), workflows=[Above, Between], activities=[shaky])
    agents.model.script("front", call("Between"), call("shaky"))
    agents.model.script("back", "Deep.")
    top = f"it's \\ {agents.task_queue}"
    await agents.temporal.execute_workflow(
        Above.run, id=top, task_queue=agents.task_queue, execution_timeout=timedelta(seconds=60)
    )

    events = await audited(agents, top)
    assert story(events) == [
        *(" workflow", "front session", "front message", "front turn", "front call", " workflow", "back handover"),
        *("back reply", " ended", "front result", "front call", "front result", "front reply", "front ended", " ended"),
    ]
    assert await agents.audit(of(events, "handover")[0].workflow_id) == events
    assert [(e.attempts, e.last_failure) for e in of(events, "result") if e.name == "shaky"] == [(2, "not yet")]
    assert spent(events).tokens == 60


async def test_a_plan_that_a_cancelled_turn_abandoned(bank):
    agents, release = await bank(), threading.Event()
    agents.model.script("front", lambda _: release.wait(20) and call("note", text="late"))
    sent = await agents.start("Go")
    await until(lambda: agents.model.prompts)
    await agents.cancel(sent.session)
    release.set()
    events = await audited(agents, sent.session)
    assert ([each.status for each in of(events, "reply")], of(events, "call")) == (["cancelled"], [])


class Bound(PayloadCodec, WithSerializationContext):
    """Decodes a payload only in the context in which it was encoded."""

    def __init__(self, context=None):
        # The SDK itself gives a workflow and its activity different values for `activity_id`.
        self.label = repr(vars(context) | {"activity_id": None} if context else None).encode()

    def with_context(self, context):
        return Bound(context)

    async def encode(self, payloads):
        return [Payload(metadata={"encoding": self.label}, data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        assert [each.metadata["encoding"] for each in payloads] == [self.label] * len(payloads)
        return [Payload.FromString(each.data[::-1]) for each in payloads]


async def test_it_decodes_through_the_users_codec_in_the_right_context(retinue, write_project, temporal):
    converter = dataclasses.replace(DataConverter.default, payload_codec=Bound())
    coded = temporalio.client.Client(temporal.service_client, data_converter=converter)
    agents = await retinue(write_project(BANK, BANK_TOOLS), temporal=coded)
    agents.model.script("front", call("teller", task="Pay"))
    agents.model.script("teller", [call("pay", amount=5), call("invented")])
    turn = await agents.run("Pay", user="ann")
    assert turn.status == "waiting", turn.reply
    await agents.approve_as("fay", turn.requests[0])
    await agents.wait(turn.session)

    events = await audited(agents, turn.session)
    assert (of(events, "missing"), len(of(events, "decision"))) == ([], 1)
    assert [each.status for each in of(events, "result")] == ["error", "ok", "ok"]
    with pytest.raises(RetinueError, match="payload codec"):
        await Client(temporal).audit(turn.session)
