"""Real worker and server processes die or are told to stop, and the work goes on."""

import asyncio
import contextlib
import itertools
import secrets
import signal
import sys
import threading
import time

import psutil
import pytest
from chaos.processes import Process, Server, Worker
from support import cli, histories, until

from retinue.client import Client, embedded
from retinue.testing import ScriptedModel, call

AGENTS = """
    task_queue: {queue}
    agents:
      front:
        model: {{name: "openai-chat:front", base_url: "{url}"}}
        permissions: [look]
        tools: [tools:pay, tools:hold, tools:look, tools:glance]
        connected: {{back: {{confirm: true}}}}
      back:
        model: {{name: "openai-chat:back", base_url: "{url}"}}
"""

TOOLS = """
    def stay(name):
        effect(name)
        while not (HERE / "go").exists():
            time.sleep(0.02)
        return name

    @tool
    def pay(ref: str) -> str:
        effect(ref)
        time.sleep(0.02)
        return "paid"

    @tool
    def hold() -> str:
        return stay("hold")

    @tool(read_only=True, permission="look")
    def look() -> str:
        return stay("look")

    @tool(read_only=True)
    def glance(slow: bool) -> str:
        return stay("glance") if slow else "quick"
"""

SHORT_GRACE = """
import datetime, retinue.worker as worker
worker.GRACE = datetime.timedelta(seconds=1)
worker._SETTINGS["graceful_shutdown_timeout"] = (datetime.timedelta(), worker.GRACE)
"""


@pytest.fixture
def model():
    with ScriptedModel() as model:
        model.script("front", "Hello.")
        model.script("front", call("hold"), when="hold")
        model.script("front", lambda p: p.results[0] if p.step else call("pay", ref=p.message), when="pay")
        yield model


@pytest.fixture
def client(temporal, model, write_project):
    queue = f"recovery-{secrets.token_hex(4)}"
    write_project(AGENTS.format(queue=queue, url=model.url), TOOLS)
    return Client(temporal, queue)


@pytest.fixture
def worker(client, temporal_server, tmp_path):
    """`await worker()` starts one more."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as running:

        async def start(patch="", address=temporal_server.address):
            started = running.enter_context(Worker(f"worker-{next(numbers)}", tmp_path, address, patch))
            await started.ready()
            return started

        yield start


async def test_a_second_worker_takes_over_whatever_the_dead_one_held(client, worker, model, ledger, tmp_path):
    released = threading.Event()
    model.script("front", lambda _: released.wait(120) and "Thought.", when="think")
    model.script("front", [call("look"), call("pay", ref="before")], when="look")
    # A read that has been quick becomes a local activity, which keeps its workflow task open.
    model.script("front", lambda p: "Seen." if p.step > 5 else call("glance", slow=p.step == 5), when="glance")
    first = await worker("import retinue.activities.call as call; call.QUICK_AT_MOST = 120")
    await client.run("Hello", session=f"{client.task_queue}-idle")
    sessions = {"idle": f"{client.task_queue}-idle"}
    for text in ("think", "look", "hold", "glance"):
        sessions[text] = (await client.start(text)).session
    await until(lambda: len(ledger()) == 4 and any(each.message == "think" for each in model.prompts))
    assert not (
        await client.temporal.get_workflow_handle(sessions["glance"]).describe()
    ).raw_description.pending_activities
    second = await worker()

    first.kill()
    died = time.time()
    released.set()
    (tmp_path / "go").touch()
    await client.start("Hello", session=sessions["idle"])
    turns = dict(zip(sessions, await asyncio.gather(*map(client.wait, sessions.values())), strict=True))

    replies = [turns[each].reply for each in ("idle", "think", "look", "glance")]
    assert replies == ["Hello.", "Thought.", "look\npaid", "Seen."]
    assert sorted(ledger()) == ["before", "glance", "glance", "hold", "look", "look"]
    taken_up = {}
    for held, session in sessions.items():
        [history] = await histories(client.temporal, session)
        by_second = (e for e in history.events if _worker_of(e) == str(second.popen.pid))
        taken_up[held] = round(next(by_second).event_time.ToNanoseconds() / 1e9 - died, 1)
    print("Seconds until the second worker went on:", taken_up)
    assert max(taken_up.values()) < 15

    # The write had committed. It is not repeated, and a person settles it.
    [unknown] = turns["hold"].unknown
    assert "must resolve" in (await client.run("hold", session=sessions["hold"])).reply
    assert ledger().count("hold") == 1
    command = ["resolve", unknown.id, "--done", "--user", "olga", "--note", "It is on the statement."]
    resolved = await asyncio.to_thread(cli, *command, cwd=tmp_path, env=second.environment)
    assert resolved.returncode == 0, resolved.stderr

    async def recorded():
        return [each for each in await client.audit(sessions["hold"]) if each.kind == "resolution"]

    [noted] = await until(recorded)
    assert (noted.caller, noted.by, noted.done, noted.note) == (unknown.id, "olga", True, "It is on the statement.")
    assert (await client.status(sessions["hold"])).unknown == []


def _worker_of(event):
    """The process that moved the workflow on by a step."""
    return event.workflow_task_completed_event_attributes.identity.partition("@")[0]


async def test_sigterm_leaves_no_write_unknown_under_a_steady_stream(client, worker, ledger, tmp_path):
    workers = [await worker()]
    held = await client.start("hold")
    await until(ledger)
    workers += await asyncio.gather(worker(), worker(), worker())
    turns, numbers = [], itertools.count()

    async def pay():
        while not workers[-2].ended:
            turns.append(await client.run(f"pay-{next(numbers)}"))

    async with asyncio.TaskGroup() as users:
        for _ in range(8):
            users.create_task(pay())
        for each in workers[:-1]:
            enough = len(turns) + 10
            await until(lambda enough=enough: len(turns) >= enough)
            each.popen.terminate()
            await until(lambda each=each: "Stopping" in each.said)
            (tmp_path / "go").touch()
            await until(lambda each=each: each.ended)

    assert [each.popen.returncode for each in workers[:-1]] == [0, 0, 0]
    assert (await client.wait(held.session)).reply == "hold"
    assert {each.reply for each in turns} == {"paid"}
    assert sorted(ledger()) == sorted(["hold", *(f"pay-{number}" for number in range(len(turns)))])


FREEZE = """
import os, signal, retinue.activities.call as call
prepare = call.action_for
call.action_for = lambda *args: os.kill(os.getpid(), signal.SIGSTOP) or prepare(*args)
"""


async def test_a_write_that_was_taken_and_never_begun_is_sent_again_and_runs_once(client, worker, ledger):
    frozen = await worker(FREEZE)
    sent = await client.start("pay-1")
    await until(lambda: psutil.Process(frozen.popen.pid).status() == psutil.STATUS_STOPPED)
    await worker()
    assert (await client.wait(sent.session)).reply == "paid"
    frozen.popen.send_signal(signal.SIGCONT)
    frozen.popen.terminate()
    await until(lambda: frozen.ended)
    assert (frozen.popen.returncode, ledger()) == (0, ["pay-1"])
    assert [each.status for each in await client.audit(sent.session) if each.kind == "result"] == ["ok"]


async def test_a_tool_that_hangs_does_not_keep_its_worker_beyond_the_grace_period(client, worker, ledger):
    hung = await worker(SHORT_GRACE)
    await client.start("hold")
    await until(ledger)
    hung.popen.terminate()
    await until(lambda: hung.ended)
    assert hung.popen.returncode == 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
async def test_a_second_signal_ends_a_worker_that_is_draining(client, worker, ledger, how):
    hung = await worker()
    await client.start("hold")
    await until(ledger)
    hung.popen.send_signal(how)
    await until(lambda: "Stopping" in hung.said)
    assert not hung.ended
    hung.popen.send_signal(how)
    await until(lambda: hung.ended)
    assert hung.popen.returncode == 128 + how


async def test_run_and_wait_outlast_a_restart_of_the_server(client, worker, ledger, tmp_path):
    with Server(await embedded.temporal_binary(), tmp_path) as server:
        client = Client(await server.ready(), client.task_queue)
        await worker(address=server.address)
        running = asyncio.create_task(client.run("hold", session="s"))
        await until(ledger)
        server.kill()
        waiting = asyncio.create_task(client.wait("s"))
        (tmp_path / "go").touch()
        await asyncio.sleep(13)  # Temporal's client retries for 10 s by itself.
        server.start()
        ran, waited = await asyncio.gather(running, waiting)
    assert (ran.status, ran.reply, ledger()) == ("replied", waited.reply, ["hold"])


WATCH = """
import sys
from pydantic._internal import _model_construction as building
from temporalio import workflow

def note(what):
    if workflow.in_workflow():
        print("Late:", what, flush=True)

sys.addaudithook(lambda event, args: event == "import" and note(args[0]))
build = building.complete_model_class
building.complete_model_class = lambda cls, *args, **more: note(cls) or build(cls, *args, **more)
"""


async def test_a_cold_worker_on_a_busy_cpu_imports_and_builds_nothing_in_workflow_code(client, worker, model, tmp_path):
    model.script("front", call("back", task="Go"))
    model.script("back", "Done.")
    spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 20: pass"]
    with Process("busy-1", spin, tmp_path), Process("busy-2", spin, tmp_path):
        sent = await client.start("Go")
        cold = await worker(WATCH)
        await client.answer((await client.wait(sent.session)).requests[0], "yes")
        assert (await client.wait(sent.session)).reply == "Done."
        assert await client.cancel(sent.session)
    assert [line for line in cold.said.splitlines() if "Late:" in line or "deadlock" in line] == []
    events = [event for history in await histories(client.temporal, sent.session) for event in history.events]
    assert not any(each.HasField("workflow_task_failed_event_attributes") for each in events)
