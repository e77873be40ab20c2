"""Links to an agent on the A2A SDK's own server."""

import asyncio

import pytest
from a2a.helpers import get_data_parts, get_message_text
from a2a_remote import remote_agent
from starlette.responses import RedirectResponse, Response
from support import edit, histories, until

from retinue.testing import call

TOKEN = "partner-token-4471"
AGENTS = """
    agents:
      front:
        permissions: [travel]
        private: [card, pin]
        connected:
          partner: {link}
    services:
      partner:
        a2a: {url}
        token_env: PARTNER_TOKEN
        timeout: {timeout}
        inputs:
          note: {{required: false}}
          card: {{required: false}}
          number: {{type: integer, required: false}}
"""


@pytest.fixture
async def remote(request, monkeypatch):
    monkeypatch.setenv("PARTNER_TOKEN", TOKEN)
    async with remote_agent(getattr(request, "param", "JSONRPC")) as running:
        yield running


@pytest.fixture
def linked(retinue, write_project, remote):
    async def start(link="{permission: travel}", timeout=20, url=None):
        agents = await retinue(write_project(AGENTS.format(link=link, url=url or remote.url, timeout=timeout)))
        agents.model.script("front", call("partner"))
        return agents

    return start


async def recorded(agents, session):
    """The last result of a call, as the audit shows it."""
    return [event for event in await agents.audit(session) if event.kind == "result"][-1]


@pytest.mark.parametrize("remote", ["JSONRPC", "HTTP+JSON"], indirect=True)
async def test_a_question_reaches_the_user_and_the_same_task_goes_on(linked, remote):
    agents = await linked()
    turn = await agents.run("ask for a flight", variables={"pin": "998877"})
    [request] = turn.requests
    assert (request.kind, request.question) == ("question", "Which day?")
    assert remote.tasks[0] in request.why

    turn = await agents.run("Monday, and my PIN is 998877", session=turn.session)
    assert turn.reply == 'Booked: Monday, and my PIN is [private]\nData: {"seat":12}'
    assert [each.task_id for each in remote.messages] == remote.tasks * 2
    result = await recorded(agents, turn.session)
    assert (result.status, result.data, result.remote_task) == ("ok", {"seat": 12}, remote.tasks[0])
    assert set(remote.authorizations) == {f"Bearer {TOKEN}"}


async def test_only_the_message_and_what_the_link_binds_cross(linked, remote):
    agents = await linked("{inputs: {card: '{{ card }}'}}")
    agents.model.script("front", "Noted.", when="earlier")
    agents.model.script("front", call("partner", task="earlier", note="pin 998877", number=2**60 + 1), when="book")
    first = await agents.run("earlier words", variables={"card": "4111-2222", "pin": "998877"})
    turn = await agents.run("book with 998877", session=first.session)

    [message] = remote.messages
    assert get_message_text(message) == "book with [private]"
    assert get_data_parts(message.parts) == [{"note": "pin [private]", "card": "4111-2222", "number": str(2**60 + 1)}]
    assert turn.status == "replied"


async def test_earlier_turns_cross_if_the_link_asks(linked, remote):
    agents = await linked("{history: 1, reply: direct}")
    agents.model.script("front", "Noted.", when="turn")
    session = (await agents.run("turn one", variables={"pin": "998877"})).session
    await agents.run("turn two 998877", session=session)
    assert (await agents.run("book", session=session)).reply == "Booked: book"
    history = [{"role": "user", "text": "turn two [private]"}, {"role": "agent", "text": "Noted."}]
    assert get_data_parts(remote.messages[0].parts) == [{"history": history}]


async def test_each_ending_has_its_status_and_names_the_task(linked, remote):
    agents = await linked()
    endings = {"reject": "error", "fail": "unknown", "stop": "unknown", "flood": "unknown", "book": "ok"}
    for word, status in endings.items():
        turn = await agents.run(word)
        result = await recorded(agents, turn.session)
        assert (result.status, result.remote_task) == (status, remote.tasks[-1]), word
        assert bool(turn.unknown) == (status == "unknown")
        events = [event for each in await histories(agents.temporal, turn.session) for event in each.events]
        assert not any(TOKEN.encode() in event.SerializeToString() for event in events)
        if word == "fail":
            assert "It broke, for Bearer [private]." in result.text
            await agents.run(word, session=turn.session)
            assert (await recorded(agents, turn.session)).status == "blocked"
    assert len(remote.messages) == len(endings)
    assert (await agents.run("chat")).reply == "Just a message."


async def test_a_call_that_cannot_have_arrived_is_an_error_and_any_other_is_unknown(linked, remote, monkeypatch):
    agents = await linked()

    async def outcome():
        result = await recorded(agents, (await agents.run("book")).session)
        return f"{result.status}: {result.text}"

    for code, status in [(401, "error"), (403, "error"), (502, "unknown")]:
        remote.intercept = lambda request, code=code: request.method == "POST" and Response(status_code=code)
        assert (text := await outcome()).startswith(status) and str(code) in text
    remote.intercept = lambda request: Response("<html>")
    assert (await outcome()).startswith("error: The A2A agent partner was not called: Failed to parse JSON")
    monkeypatch.setenv("PARTNER_TOKEN", "two\nlines")
    assert (text := await outcome()).startswith("error") and "Set PARTNER_TOKEN" in text and "lines" not in text
    monkeypatch.delenv("PARTNER_TOKEN")
    assert "Set PARTNER_TOKEN" in await outcome()
    assert not remote.messages


async def test_the_token_and_the_task_stay_at_the_configured_origin(linked, remote):
    agents = await linked()
    async with remote_agent() as other:
        remote.intercept = lambda request: RedirectResponse(other.url + request.url.path)
        assert "was not called" in (await agents.run("book")).reply
        remote.intercept = lambda request: None
        remote.card.supported_interfaces[0].url = other.url
        assert f"It names {other.url}" in (await agents.run("book")).reply
        assert other.authorizations == []
    edit(agents.project.file, remote.url, other.url)
    turn = await agents.run("book")
    assert "was not called" in turn.reply and not turn.unknown


async def test_the_gate_comes_first(linked, remote):
    agents = await linked("{permission: travel, confirm: true}")
    assert "Denied" in (await agents.run("book", permissions=[])).reply
    assert [each.kind for each in (await agents.run("book")).requests] == ["consent"]
    assert remote.authorizations == []


async def test_the_users_word_is_not_the_remotes_approval(linked, remote):
    agents = await linked()
    turn = await agents.run("approve this trip")
    assert "approval of its own" in turn.requests[0].question and "A manager must agree." in turn.requests[0].question
    turn = await agents.run("yes, approved", session=turn.session)
    assert turn.status == "waiting"
    remote.decided.set()
    turn = await agents.run("look again", session=turn.session)
    assert turn.reply.startswith("Booked: approve this trip")
    assert len(remote.messages) == 1


async def test_a_remote_that_never_stops_asking_is_given_up(linked, remote):
    agents = await linked()
    turn = await agents.run("ask")
    while turn.status == "waiting":
        turn = await agents.run("ask", session=turn.session)
    assert turn.unknown and "still waiting after 9 requests" in turn.reply and remote.tasks[0] in turn.reply


async def test_a_failed_look_is_tried_again(linked, remote):
    agents = await linked()
    running = asyncio.create_task(agents.run("hang"))
    await until(lambda: remote.tasks)
    failures = [Response(status_code=503)]
    remote.intercept = lambda request: failures and failures.pop()
    await until(lambda: not failures)
    remote.decided.set()
    assert (await running).reply.startswith("Booked")


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_task_that_is_left_is_unknown_and_is_asked_to_stop(linked, remote, how):
    agents = await linked(timeout=1 if how == "timeout" else 20)
    sent = await agents.start("hang")
    if how == "cancel":
        handle = agents.temporal.get_workflow_handle(sent.session)

        async def in_heartbeat():
            pending = (await handle.describe()).raw_description.pending_activities
            return remote.tasks and any(remote.tasks[0] in str(each.heartbeat_details) for each in pending)

        await until(in_heartbeat)
        await agents.cancel(sent.session)
    assert (await agents.wait(sent.session)).unknown
    result = await recorded(agents, sent.session)
    assert (result.status, [result.remote_task], remote.cancelled) == ("unknown", remote.tasks, remote.tasks)
    assert ("no answer in 1 s" if how == "timeout" else "cancelled") in result.text


@pytest.mark.parametrize("how", ["withdrawn", "gate", "moved", "token", "declined"])
async def test_once_the_task_has_begun_nothing_says_that_it_did_not_run(linked, remote, how, monkeypatch):
    agents = await linked()
    session = (await agents.run("ask")).session
    if how == "withdrawn":
        await agents.cancel(session)
    else:
        if how == "token":
            monkeypatch.delenv("PARTNER_TOKEN")
        else:
            changes = {
                "gate": ("[travel]", "[]"),
                "moved": (remote.url, f"{remote.url}/"),
                "declined": ("{permission: travel}", "{permission: travel, confirm: true}"),
            }
            edit(agents.project.file, *changes[how])
        for request in (await agents.run("Monday", session=session)).requests:
            await agents.answer(request, "no")
    assert (await agents.wait(session)).unknown
    result = await recorded(agents, session)
    assert (result.status, result.remote_task, len(remote.messages)) == ("unknown", remote.tasks[0], 1)
    assert remote.tasks[0] in result.text
