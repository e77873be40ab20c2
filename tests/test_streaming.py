"""A turn's text and steps arrive as they happen, add up to the reply, and add no history."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import BANK, BANK_TOOLS, RETINUE, environment, histories, until
from temporalio.workflow import Info

from retinue.client import Client, Refused
from retinue.testing import call

WAIT, BREAK = object(), object()


class Drip(BaseHTTPRequestHandler):
    """Sends each request the next list of pieces. WAIT holds on until the test lets go, and BREAK hangs up."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in self.server.replies.pop(0):
            if piece is BREAK:
                self.close_connection = True
                return
            if piece is WAIT:
                self.server.go.acquire(timeout=60)
            else:
                self.chunk({"content": piece} if isinstance(piece, str) else {"tool_calls": [piece]})
        self.chunk({}, "stop")
        self.wfile.write(b"0\r\n\r\n")

    def chunk(self, delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        chunk = {"id": "1", "created": 1, "model": "drip", "object": "chat.completion.chunk", "choices": [choice]}
        data = f"data: {json.dumps(chunk)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


def calling(name, **arguments):
    return {"index": 0, "id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.fixture
def drip(write_project):
    with ThreadingHTTPServer(("127.0.0.1", 0), Drip) as server:
        server.replies, server.go, server.handle_error = [], threading.Semaphore(0), lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        text = f"""
            model: {{name: "openai-chat:drip", base_url: "http://127.0.0.1:{server.server_port}/v1"}}
            task_queue: drip-{server.server_port}
            agents: {{front: {{permissions: [pay, notes.write], tools: [tools:pay, tools:note, tools:wipe]}}}}
            approvals: {{pay: {{by: [fay], also_when: "true"}}}}
            approvers: {{fay: {{key: fay.pub}}}}
        """
        wipe = """
    @tool(confirm=True)
    def wipe() -> str:
        return "wiped"
"""
        server.file = write_project(text, BANK_TOOLS + wipe)
        yield server
        server.go.release(10)
        server.shutdown()


def kinds(items):
    return [getattr(item, "kind", "Turn") for item in items]


async def shown(agents, drip):
    """Each piece of text, and None for a discard. The model goes on only once a piece has arrived."""
    pieces = []
    async for item in agents.stream("Go"):
        if kinds([item]) in (["text"], ["discard"]):
            pieces.append(getattr(item, "text", None))
        if kinds([item]) == ["text"]:
            drip.go.release()
    return pieces, item


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([["One ", WAIT, "two ", WAIT, "three"]], ["One ", "two ", "three"]),
        ([["One two ", WAIT, BREAK], ["One ", "two ", "three"]], ["One two ", "three"]),
        ([["One two ", WAIT, BREAK], ["Other", WAIT, " words"]], ["One two ", None, "Other", " words"]),
        ([["One two ", WAIT, BREAK], ["One"]], ["One two ", None, "One"]),
        ([["Let me see", WAIT, calling("note", text="x")], ["Noted"]], ["Let me see", None, "Noted"]),
    ],
    ids=["slow", "retried the same", "retried otherwise", "retried shorter", "before a call"],
)
async def test_the_pieces_add_up_to_the_reply(retinue, drip, replies, expected):
    drip.replies += replies
    pieces, turn = await shown(await retinue(drip.file, scripted=False), drip)
    assert pieces == expected
    assert "".join(pieces[pieces.index(None) + 1 :] if None in pieces else pieces) == turn.reply


async def test_steps_are_the_audits_and_add_no_history(bank):
    agents = await bank(call("note", text="x"))
    plain = await agents.run("Go")
    *items, turn = [item async for item in agents.stream("Go")]
    assert "".join(item.text for item in items if item.kind == "text") == turn.reply == "noted x"
    assert [item for item in items if item.kind != "text"][1:] == (await agents.audit(turn.session))[3:]

    async def recorded(session):
        events = [event for each in await histories(agents.temporal, session) for event in each.events]
        return [event.event_type for event in events if "workflow_task" not in event.WhichOneof("attributes")]

    assert await recorded(turn.session) == await recorded(plain.session)


async def test_it_can_go_on_past_an_approval_from_elsewhere(bank):
    agents, items = await bank(call("pay", amount=5)), []
    async for item in agents.stream("Pay", user="ann", until_reply=True):
        items.append(item)
        if getattr(item, "requests", None):
            await agents.approve_as("fay", item.requests[0])
    assert [kind for kind in kinds(items) if kind not in ("plan", "text")] == [
        *("turn", "call", "handover", "call", "request", "Turn"),
        *("decision", "settled", "result", "reply", "result", "reply", "Turn"),
    ]
    assert items[-1].reply == "paid 5"


async def test_an_answer_streams_the_rest_of_its_turn(bank):
    agents = await bank(call("note", text="before"), call("ask_user", question="Which?"))
    *_, turn = [item async for item in agents.stream("Go")]
    assert turn.requests[0].question == "Which?"
    items = [item async for item in agents.stream("That one", session=turn.session)]
    steps = [kind for kind in kinds(items) if kind not in ("plan", "text")]
    assert steps == ["answer", "settled", "result", "reply", "result", "reply", "Turn"]


async def test_each_stream_has_only_its_own_turn_through_new_and_resumed_runs(bank, monkeypatch):
    monkeypatch.setattr(Info, "is_continue_as_new_suggested", lambda info: info.get_current_history_length() > 12)
    agents = await bank()
    agents.model.script("front", lambda prompt: prompt.message.upper())
    session = (await agents.run("first", user="ann")).session

    async def texts(text):
        *items, _ = [item async for item in agents.stream(text, session=session, user="ann")]
        return [item.text for item in items if item.kind in ("plan", "reply", "text")]

    assert await asyncio.gather(*map(texts, "abcd")) == [[text] * 3 for text in "ABCD"]
    await agents.cancel(session)
    assert await texts("e") == ["E"] * 3
    with pytest.raises(Refused, match="another user"):
        await anext(agents.stream("Hello", session=session, user="eve"))


async def test_private_values_are_masked_and_leaving_early_stops_no_work(bank):
    text = BANK.replace("      middle:", "        private: [card]\n      middle:")
    agents = await bank(call("note", text="VISA-X"), agents=text)
    items = agents.stream("Go", session=agents.task_queue, variables={"card": "VISA-X"})
    async for item in items:
        if item.kind == "call" and item.name == "note":
            break
    await items.aclose()
    assert item.arguments == {"text": "[private]"}
    assert (await agents.wait(agents.task_queue)).status == "replied"


async def test_chat_at_a_terminal_with_the_worker_in_another_process(retinue, drip, temporal_server, ledger):
    agents = await retinue(drip.file, scripted=False)
    ours, theirs = pty.openpty()
    env = environment(TEMPORAL_ADDRESS=temporal_server.address, RETINUE_HOME=drip.file.parent, TERM="xterm")
    command = [RETINUE, "chat", "--user", "ann", "--session", agents.task_queue]
    chat = subprocess.Popen(command, cwd=drip.file.parent, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()
    asyncio.get_running_loop().add_reader(ours, lambda: screen.extend(os.read(ours, 65536)))

    async def sees(*texts):
        for text in texts:
            await until(lambda text=text: text.encode() in screen)
            del screen[: screen.index(text.encode()) + len(text)]

    async def says(text, *replies):
        await sees("you> ")
        drip.replies += replies
        os.write(ours, f"{text}\n".encode())

    try:
        await says("Hello", ["Slowly\x1b[2J ", WAIT, "does it"])
        await sees("Slowly\\x1b[2J")
        drip.go.release()
        await sees("does it")

        await says("Go", [calling("ask_user", question="How much?")], [calling("wipe")], [calling("pay", amount=5)])
        await sees("How much?")
        await says("5")
        await sees("Go ahead?")
        await says("yes", ["All done"])
        await sees('ok "wiped"', "tool pay(amount=5)", "retinue approve")
        [request] = await Client(agents.temporal).inbox(agents.task_queue)
        await agents.approve_as("fay", request)
        await sees("approved by fay", "All done")

        await says("Pay again", [calling("pay", amount=6)])
        await sees("retinue approve")
        await says("Never mind", ["On and on", WAIT])
        await sees("On and on")
        chat.send_signal(signal.SIGINT)
        await sees("Cancelled.")
        await says("Still there?", ["Here"])
        await sees("Here", "you> ")
        os.write(ours, b"\x04")
        await until(lambda: chat.poll() is not None)
        assert (chat.returncode, ledger()) == (0, ["pay 5"])
    finally:
        print(screen.decode(errors="replace"))
        asyncio.get_running_loop().remove_reader(ours)
        chat.kill()
        chat.wait()
        os.close(ours)
        os.close(theirs)
