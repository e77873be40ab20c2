"""The manual's Python and console blocks, run against a real server."""

import ast
import inspect
import json
import subprocess
import sys
import textwrap

import pytest
from manual import ROOT, Reader, blocks
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from retinue.activities.keyfiles import write_key
from retinue.client.embedded import embedded_server, free_port
from retinue.testing import ScriptedModel, call


def code_of(page, swaps):
    """A page's Python, in order. `swaps` points it at what the test has set up."""
    code = "\n".join(each.text for each in blocks("python", page=f"docs/{page}.md"))
    for old, new in swaps.items():
        assert old in code
        code = code.replace(old, str(new))
    return code


async def run_page(page, swaps=None, **names):
    """Returns the names that the page leaves. `names` are those that it assumes."""
    names["__name__"] = __name__
    outcome = eval(compile(code_of(page, swaps or {}), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(outcome):
        await outcome
    return names


@pytest.fixture(autouse=True)
def no_model(monkeypatch):
    monkeypatch.delenv("RETINUE_MODEL", raising=False)


@pytest.fixture
def starter(tmp_path):
    reader = Reader(tmp_path)
    reader.type("retinue init desk")
    reader.type("cd desk")
    return reader


def test_every_page_with_python_has_a_test_here():
    pages = {(ROOT / each.page).stem.lower().replace("-", "_") for each in blocks("python")}
    assert not [page for page in pages if f"test_the_{page}_page" not in globals()]


async def test_the_tutorial_page(tmp_path):
    reader = Reader(tmp_path)
    (reader.home / "server").mkdir(parents=True)
    # Held up only to save each command from starting it.
    async with embedded_server(reader.home / "server"):
        for block in blocks("console", "yaml", "python", page="docs/tutorial.md"):
            reader.follow(block)


def test_the_check_page(starter):
    [block] = blocks("console", page="docs/check.md")
    starter.follow(block)


def test_the_testing_page(starter):
    (starter.folder / "test_page.py").write_text(code_of("testing", {}))
    assert "2 passed" in starter.type("pytest test_page.py")


async def test_the_python_page(temporal_server, capsys):
    page = await run_page("python", {"localhost:7233": temporal_server.address})
    assert capsys.readouterr().out == "replied Ordered 1 for ann.\n"

    temporal, onboarding = page["temporal"], page["Onboarding"]
    # The sandbox would import the workflow's module, and a page is none.
    async with Worker(temporal, task_queue="shop", workflows=[onboarding], workflow_runner=UnsandboxedWorkflowRunner()):
        await page["show"](page["client"], "Order a monitor")
        assert "Ordered 1 for ann." in capsys.readouterr().out
        reply = await temporal.execute_workflow(onboarding.run, "bob", id="onboarding", task_queue="shop")
        assert reply == "Ordered 1 for bob."


async def test_the_audit_page(bank):
    agents = await bank(call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    await agents.approve_as("fay", turn.requests[0])
    await agents.wait(turn.session)
    events = {each.kind: each for each in await agents.audit(turn.session)}
    await run_page("audit", decision=events["decision"], request=events["request"])


async def test_the_archive_page(bank, temporal_server, tmp_path, monkeypatch):
    agents = await bank("Paid.")
    await agents.run("Pay", user="ann", session="s-1a2b3c4d5e")
    write_key(tmp_path / "keys/archive", "archive")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", "/dev/null")
    page = await run_page("archive", {"s3://audit-bucket/helpdesk": tmp_path / "bucket"})
    assert {each.agent for each in page["events"]} == {"front", "teller"}


MONITORED = """
import asyncio, types, urllib.request
from temporalio.client import Client
from temporalio.worker import Worker
import retinue.client
from retinue.worker import RetinuePlugin

async def main():
    async def one_turn():
        async with Worker(client, task_queue="monitored"):
            await retinue.client.Client(client, "monitored").run("Hello", user="ann")
    worker = types.SimpleNamespace(run=one_turn)
{page}
    print(urllib.request.urlopen("http://127.0.0.1:{port}/metrics").read().decode())

asyncio.run(main())
"""


def test_the_monitoring_page(temporal_server, tmp_path):
    """In a process of its own, since it sets up logging and metrics for the whole process."""
    port = free_port()
    page = textwrap.indent(code_of("monitoring", {"9464": port, "localhost:7233": temporal_server.address}), "    ")
    with ScriptedModel() as model:
        model.script("desk", "Hello.")
        agents = {"model": {"name": "openai-chat:desk", "base_url": model.url}, "agents": {"desk": {}}}
        (tmp_path / "agents.yaml").write_text(json.dumps(agents))
        env = Reader(tmp_path).env | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
        env["OTEL_TRACES_SAMPLER"] = "always_off"  # Nothing receives them. test_monitoring.py reads real spans.
        command = [sys.executable, "-c", MONITORED.format(page=page, port=port)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=150)
    assert 'retinue_turns_total{agent="desk",status="ok"} 1' in done.stdout, done.stderr
    assert any(json.loads(line).get("event") == "turn" for line in done.stderr.splitlines() if line.startswith("{"))
