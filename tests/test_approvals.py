"""A call beyond the caller's authority runs only on a valid, signed decision."""

import asyncio
import hashlib
import hmac
import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import BANK, BANK_TOOLS, edit, until

from retinue.activities.payloads import pack
from retinue.client import Refused
from retinue.client.inbox import read_request
from retinue.core import keys, protocol
from retinue.core.decisions import decide
from retinue.core.requests import Answer
from retinue.testing import Raw, call


async def test_an_escalation_waits_and_runs_once_when_approved(bank, ledger):
    agents = await bank(call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    [request] = turn.requests
    assert (turn.status, ledger()) == ("waiting", [])
    assert request.id == f"{turn.session}/teller-1/request-1"
    assert (request.kind, request.agent, request.chain) == ("approval", "teller", ["front", "teller"])
    assert (request.tool, request.arguments, request.why) == ("pay", {"amount": 5}, "front does not hold pay")

    assert (await agents.approve_as("fay", request)).status == "counted"
    assert (await agents.wait(turn.session)).reply == "paid 5"
    assert (await agents.approve_as("gus", request)).status == "refused"
    assert ledger() == ["pay 5"]


async def test_bad_signals_do_nothing_and_leave_the_request_open(bank, ledger):
    agents = await bank(call("pay", amount=5))
    earlier = await agents.run("Pay", user="ann")
    turn = await agents.run("Pay", user="ann")
    opened, fay, now = turn.requests[0].opened, agents.key("fay"), datetime.now(UTC)
    good = decide(fay, "default", opened, "approve", now)
    smaller = opened.request.replace(subject=opened.request.subject.replace(arguments={"amount": 1}))
    decisions = {
        "unsigned": good.replace(signature=""),
        "a stranger's": decide(keys.PrivateKey.generate(), "default", opened, "approve", now),
        "another's name on it": decide(agents.key("ida"), "default", opened, "approve", now).replace(key=good.key),
        "an approver outside the rule": decide(agents.key("ida"), "default", opened, "approve", now),
        "replayed": decide(fay, "default", earlier.requests[0].opened, "approve", now),
        "for another run": decide(fay, "default", opened.replace(run_id="other"), "approve", now),
        "for another namespace": decide(fay, "other", opened, "approve", now),
        "for other arguments": decide(fay, "default", opened.replace(request=smaller), "approve", now),
        "a rejection turned round": decide(fay, "default", opened, "reject", now).replace(verdict="approve"),
        "dated next week": decide(fay, "default", opened, "approve", now + timedelta(days=7)),
    }
    handle = agents.temporal.get_workflow_handle(opened.id)
    for decision in decisions.values():
        await handle.signal(protocol.DECISION, pack(decision))
    await handle.signal(protocol.DECISION, {"verdict": "approve", "approver": "fay"})
    await handle.signal(protocol.DECISION)
    await handle.signal(protocol.DECISION, args=[b"\xff", 2])
    await handle.signal(protocol.DECISION, "x" * 100_000)
    await handle.signal("approve", True)
    await handle.signal(protocol.ANSWER, pack(Answer(session=turn.session, user="ann", text="yes")))
    await agents.temporal.get_workflow_handle(turn.session).signal(protocol.DECISION, pack(good))

    assert (await agents.wait(turn.session)).status == "waiting"
    log = await read_request(agents.temporal, opened.id)
    assert [each.counted for each in log.judgements] == [False] * (len(decisions) + 6)
    assert ledger() == []
    await handle.signal(protocol.DECISION, pack(good))
    assert (await agents.wait(turn.session)).reply == "paid 5"


@pytest.mark.parametrize(("user", "approver"), [("fay", "fay"), ("Fay", "fay"), ("g@example.com", "gus")])
async def test_nobody_approves_their_own_session(bank, ledger, user, approver):
    agents = await bank(call("pay", amount=5), agents=BANK.replace("gus.pub,", "gus.pub, user: g@example.com,"))
    turn = await agents.run("Pay", user=user)
    receipt = await agents.approve_as(approver, turn.requests[0])
    assert (receipt.status, receipt.note) == ("refused", "Nobody decides on a request of their own session.")
    assert ((await agents.wait(turn.session)).status, ledger()) == ("waiting", [])


async def test_a_deep_request_shows_at_the_root_and_survives_a_restart(bank, ledger):
    agents = await bank(
        [call("note", text="free"), call("pay", amount=5)],
        agents=BANK.replace("permissions: [pay]\n", "permissions: [pay, notes.write]\n"),
    )
    agents.model.script("front", call("middle", task="Pay"))
    agents.model.script("middle", call("teller", task="Pay"))
    turn = await agents.run("Pay", user="ann")
    await agents.stop_worker()

    [request] = await agents.inbox(turn.session)
    assert (request.agent, request.chain) == ("teller", ["front", "middle", "teller"])
    assert await until(lambda: agents.inbox(task_queues=[agents.task_queue])) == [request]
    await agents.start_worker()
    await agents.approve_as("fay", request)
    assert (await agents.wait(turn.session)).reply == "noted free\npaid 5"
    assert ledger() == ["note free", "pay 5"]


async def test_two_calls_have_two_requests_and_results_keep_their_order(bank, ledger):
    agents = await bank([call("pay", amount=1), call("pay", amount=2)])
    turn = await agents.run("Pay", user="ann")
    first, second = sorted(turn.requests, key=lambda each: each.arguments["amount"])
    await agents.approve_as("fay", second)
    assert [each.id for each in (await agents.wait(turn.session)).requests] == [first.id]
    await agents.reject_as("fay", first, "Too soon")
    rejected, paid = (await agents.wait(turn.session)).reply.split("\n")
    assert ("declined" in rejected, "Too soon" in rejected, paid) == (True, True, "paid 2")
    assert ledger() == ["pay 2"]


async def test_one_approval_releases_one_of_two_equal_calls(bank, ledger):
    agents = await bank([call("pay", amount=1), call("pay", amount=1)])
    turn = await agents.run("Pay", user="ann")
    await agents.reject_as("fay", turn.requests[0])
    await agents.approve_as("fay", turn.requests[1])
    assert ((await agents.wait(turn.session)).status, ledger()) == ("replied", ["pay 1"])


@pytest.mark.parametrize("call_id", ["same", ""])
async def test_a_reused_call_id_carries_no_approval(bank, ledger, call_id):
    def paying(amount):
        function = {"name": "pay", "arguments": json.dumps({"amount": amount})}
        message = {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        return Raw(200, {"id": "x", "created": 1, "model": "m", "object": "chat.completion", "choices": [choice]})

    agents = await bank(paying(1), paying(1000))
    turn = await agents.run("Pay", user="ann")
    await agents.approve_as("fay", turn.requests[0])
    [request] = (await agents.wait(turn.session)).requests
    assert (request.arguments, ledger()) == ({"amount": 1000}, ["pay 1"])


async def test_a_rejected_call_is_blocked_across_the_tree_for_the_turn(bank, ledger):
    agents = await bank(call("pay", amount=5), call("pay", amount="5"))
    agents.model.script("front", call("teller", task="Pay"), call("teller", task="Please pay"))
    turn = await agents.run("Pay", user="ann")
    await agents.reject_as("fay", turn.requests[0])
    ended = await agents.wait(turn.session)
    assert (ended.status, ended.reply.count("already declined"), ledger()) == ("replied", 3, [])
    assert (await agents.request(turn.requests[0].id)).approved_by == []
    assert (await agents.run("Pay", user="ann", session=turn.session)).status == "waiting"


async def test_a_rejection_reaches_a_sibling_that_is_already_running(bank, ledger):
    go = threading.Event()
    agents = await bank(call("pay", amount=5))
    agents.model.script("front", [call("teller", task="Pay"), call("teller", task="Later")])
    agents.model.script("teller", lambda p: go.wait(30) and call("pay", amount=5), lambda p: p.results[0], when="Later")
    sent = await agents.start("Pay", user="ann")
    [request] = await until(lambda: agents.inbox(sent.session))
    await agents.reject_as("fay", request)
    sibling = agents.temporal.get_workflow_handle(f"{sent.session}/teller-2")

    async def told():
        return protocol.ORDER in (await sibling.fetch_history()).to_json()

    await until(told)
    go.set()
    assert "already declined" in (await agents.wait(sent.session)).reply
    assert ledger() == []


async def test_a_new_message_withdraws_the_request(bank, ledger):
    agents = await bank(call("pay", amount=5))
    agents.model.script("front", "All right.", when="Never mind")
    turn = await agents.run("Pay", user="ann", message_id="first")
    assert (await agents.run("Never mind", user="ann", session=turn.session)).reply == "All right."
    receipt = await agents.approve_as("fay", turn.requests[0])
    assert (receipt.status, receipt.note) == ("refused", "The request was already withdrawn.")
    assert (await agents.wait(turn.session, "first")).outcome == "withdrawn"
    results = [each for each in agents.model.prompts[-1].body["messages"] if each["role"] == "tool"]
    assert "Withdrawn" in results[0]["content"]
    assert (await agents.inbox(turn.session), ledger()) == ([], [])


async def test_a_quorum_counts_distinct_people(bank, ledger):
    text = BANK.replace("[finance]}\n    approvers", "[finance, ida], quorum: 2}\n    approvers")
    agents = await bank(call("pay", amount=5), agents=text.replace("gus.pub,", "gus.pub, user: fay,"))
    turn = await agents.run("Pay", user="ann")
    receipts = [await agents.approve_as(name, turn.requests[0]) for name in ("fay", "fay", "gus")]
    assert [each.status for each in receipts] == ["counted", "refused", "refused"]
    assert ((await agents.wait(turn.session)).requests[0].approved_by, ledger()) == (["fay"], [])
    await agents.approve_as("ida", turn.requests[0])
    assert (await agents.wait(turn.session)).reply == "paid 5"


async def test_withdrawing_a_key_undoes_its_approval_of_an_open_request(bank, ledger):
    text = BANK.replace("[finance]}\n    approvers", "[finance, ida], quorum: 2}\n    approvers")
    agents = await bank(call("pay", amount=5), agents=text)
    turn, old_key = await agents.run("Pay", user="ann"), agents.key("fay")
    await agents.approve_as("fay", turn.requests[0])
    edit(agents.project.file, "fay.pub", "new.pub")
    assert (await agents.approve(turn.requests[0], old_key)).note == "The key belongs to no approver."
    assert (await agents.approve_as("gus", turn.requests[0])).note == "1 of 2 approvals."
    assert ((await agents.wait(turn.session)).status, ledger()) == ("waiting", [])


@pytest.mark.parametrize(
    ("old", "new"), [("tools: [tools:pay, tools:note]", "tools: [tools:note]"), ("agents:", "agents: [")]
)
async def test_an_open_request_cannot_be_approved_once_the_file_forbids_it(bank, ledger, old, new):
    agents = await bank(call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    valid = agents.project.file.read_text()
    edit(agents.project.file, old, new)
    assert ((await agents.approve_as("fay", turn.requests[0])).status, ledger()) == ("refused", [])
    agents.project.file.write_text(valid)
    assert (await agents.approve_as("fay", turn.requests[0])).status == "counted"


async def test_a_request_expires(bank, ledger):
    agents = await bank(
        call("pay", amount=5), agents=BANK.replace("[finance]}\n    app", "[finance], expires: 1s}\n    app")
    )
    sent = await agents.start("Pay", user="ann")

    async def ended():
        return (await agents.wait(sent.session)).reply

    assert "expired" in await until(ended)
    receipt = await agents.approve_as("fay", f"{sent.session}/teller-1/request-1")
    assert (receipt.status, ledger()) == ("refused", [])


async def test_also_when_gates_calls_within_authority_and_a_delegation_itself(bank, ledger):
    text = """
        agents:
          front:
            permissions: [pay, hand.over]
            tools: [tools:pay]
            connected: {teller: {permission: hand.over}}
          teller: {}
        approvals:
          pay: {by: [fay], also_when: "arguments.amount > 100 || user.name == 'new'"}
          hand.over: {by: [fay], also_when: "true"}
        approvers: {fay: {key: fay.pub}}
    """
    agents = await bank("Here.", agents=text)
    agents.model.script("front", lambda p: p.results[0] if p.step else call("pay", amount=int(p.message)))
    assert (await agents.run("100", user="ann")).reply == "paid 100"
    assert (await agents.run("101", user="ann")).status == "waiting"
    assert (await agents.run("1", user="new")).status == "waiting"
    assert ledger() == ["pay 100"]

    agents.model.script("front", call("teller", task="Help"))
    turn = await agents.run("Hello", user="ann")
    assert (turn.requests[0].tool, turn.requests[0].arguments) == ("teller", {"task": "Help"})
    assert not agents.model.seen_by("teller")
    await agents.approve_as("fay", turn.requests[0])
    assert (await agents.wait(turn.session)).reply == "Here."


async def test_with_no_rule_an_escalation_is_denied(bank, ledger):
    agents = await bank(call("pay", amount=5), agents=BANK.replace("pay: {by", "other: {by"))
    turn = await agents.run("Pay", user="ann")
    assert "no rule lets anyone approve" in turn.reply
    assert ledger() == []


async def test_the_user_is_the_first_link_and_keeps_their_limits(bank, ledger):
    agents = await bank()
    agents.model.script("front", call("note", text="x"))
    turn = await agents.run("Note", user="ann", permissions=[])
    assert "the user ann does not hold notes.write" in turn.reply
    assert "Denied" in (await agents.run("Note", user="ann", session=turn.session)).reply
    assert ledger() == []
    assert (await agents.run("Note", user="ann", session=turn.session, permissions=["notes.write"])).reply == "noted x"


async def test_permissions_that_come_with_an_answer_hold_for_later_turns(bank, ledger):
    agents = await bank()
    agents.model.script("front", call("note", text="x"))
    agents.model.script("front", call("ask_user", question="Which?"), when="Ask")
    turn = await agents.run("Ask", user="ann", permissions=["notes.write"])
    await agents.run("That one", user="ann", session=turn.session, permissions=[])
    assert ("Denied" in (await agents.run("Note", user="ann", session=turn.session)).reply, ledger()) == (True, [])


async def test_a_session_cancelled_before_its_first_plan_keeps_its_user_and_their_limits(bank, ledger):
    agents = await bank()
    agents.model.script("front", call("note", text="x"))
    await agents.stop_worker()
    sent = await agents.start("Note", user="ann", permissions=[])
    await agents.cancel(sent.session, patience=0)
    await agents.start_worker()
    assert await agents.cancel(sent.session)
    with pytest.raises(Refused, match="another user"):
        await agents.run("Note", user="bob", session=sent.session)
    assert ("Denied" in (await agents.run("Note", user="ann", session=sent.session)).reply, ledger()) == (True, [])


async def test_consent_comes_from_the_user_and_never_stands_in_for_approval(bank, ledger):
    agents = await bank(call("pay", amount=5), tools=BANK_TOOLS.replace('"pay")', '"pay", confirm=True)'))
    turn = await agents.run("Pay", user="ann")
    [consent] = turn.requests
    assert consent.kind == "consent"
    assert (await agents.approve_as("fay", consent)).status == "refused"
    assert (await agents.answer(consent, "yes", user="bob")).status == "refused"
    assert (await agents.answer(consent, "perhaps", user="ann")).status == "refused"
    assert (await agents.answer(consent, "Yes", user="ann")).status == "counted"
    [approval] = (await agents.wait(turn.session)).requests
    assert ((await agents.answer(approval, "yes", user="ann")).status, ledger()) == ("refused", [])
    await agents.approve_as("fay", approval)
    assert (await agents.wait(turn.session)).reply == "paid 5"

    turn = await agents.run("Pay", user="ann")
    await agents.answer(turn.requests[0], "no", user="ann")
    assert "declined" in (await agents.wait(turn.session)).reply
    assert ledger() == ["pay 5"]


async def test_a_question_from_any_depth_is_answered_by_the_next_message(bank):
    agents = await bank([call("ask_user", question="How much?")], [call("ask_user", question="To whom?")])
    agents.model.script("front", call("middle", task="Pay"))
    agents.model.script("middle", call("teller", task="Pay"))
    turn = await agents.run("Pay", user="ann")
    assert [(each.kind, each.agent, each.question) for each in turn.requests] == [("question", "teller", "How much?")]
    turn = await agents.run("Five", user="ann", session=turn.session)
    assert turn.requests[0].question == "To whom?"
    assert (await agents.run("Bob", user="ann", session=turn.session)).reply == "Five\nBob"


async def test_a_decision_sent_with_no_worker_is_kept(bank, ledger, monkeypatch):
    monkeypatch.setattr("retinue.client.deciding.JUDGED_WITHIN", 0.2)
    agents = await bank(call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    await agents.stop_worker()
    assert (await agents.approve_as("fay", turn.requests[0])).status == "delivered"
    await agents.start_worker()
    assert ((await agents.wait(turn.session)).reply, ledger()) == ("paid 5", ["pay 5"])


async def test_a_flood_of_signals_ends_the_request_without_the_call(bank, ledger, monkeypatch):
    monkeypatch.setattr("retinue.core.limits.SIGNALS_PER_REQUEST", 20)
    agents = await bank(call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    handle = agents.temporal.get_workflow_handle(turn.requests[0].id)
    await asyncio.gather(*(handle.signal("noise") for _ in range(20)))
    assert (await agents.wait(turn.session)).status == "waiting"
    await handle.signal("noise")
    assert "over 20 signals" in (await agents.wait(turn.session)).reply
    assert ledger() == []


async def test_a_webhook_announces_each_request(bank, monkeypatch):
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.rfile.read(int(self.headers["Content-Length"])), self.headers["Retinue-Signature"]))
            self.send_response(500 if len(posts) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/token")
        monkeypatch.setenv("HOOK_SECRET", "secret")
        agents = await bank(
            call("pay", amount=5), agents=BANK + "    webhook: {url_env: HOOK, secret_env: HOOK_SECRET}"
        )
        turn = await agents.run("Pay", user="ann")
        await until(lambda: len(posts) == 2)
        server.shutdown()
    body, signature = posts[1]
    assert json.loads(body) == turn.requests[0].model_dump(mode="json")
    assert signature == "sha256=" + hmac.new(b"secret", body, hashlib.sha256).hexdigest()
