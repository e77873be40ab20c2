"""What any earlier format version stored still replays, resumes, verifies and reads."""

import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from retinue.activities.archive import Records
from retinue.activities.encryption import with_encryption
from retinue.activities.keyfiles import read_key
from retinue.activities.payloads import KEYS, pack, unpack
from retinue.client import Client
from retinue.client.archive_verify import verify
from retinue.core import Agent, Definitions, keys, protocol
from retinue.core.definitions import Archive
from retinue.core.protocol import Start, State
from retinue.worker import RetinuePlugin

VERSIONS = sorted(each for each in (Path(__file__).parent / "formats").iterdir() if each.name.isdigit())


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request, monkeypatch):
    monkeypatch.setenv(KEYS, (request.param / "throwaway-encryption-key").read_text())
    return request.param


def recorded(folder):
    for file in sorted(folder.glob("histories/*.json")):
        document = json.loads(file.read_text())
        yield WorkflowHistory.from_json(document.pop("workflow_id"), document)


def test_the_current_format_has_been_recorded():
    assert VERSIONS[-1].name == str(Start().format)


async def test_every_history_replays(stored):
    replayer, histories = Replayer(workflows=[], plugins=[RetinuePlugin()]), list(recorded(stored))
    assert len(histories) > 15
    for history in histories:
        await replayer.replay_workflow(history)


async def test_a_closed_session_resumes(stored, retinue):
    closed = next(recorded(stored)).events[-1].workflow_execution_completed_event_attributes.result.payloads[0]
    agents, session = await retinue(Definitions(agents={"front": Agent(private=["pin"])})), f"resumed-{stored.name}"
    agents.model.script("front", "Welcome back.")
    start = pack(Start(state=unpack(State, closed)))
    await agents.temporal.start_workflow(protocol.AGENT, start, id=session, task_queue=agents.task_queue)
    assert (await agents.run("Hello", session=session, user="ann")).reply == "Welcome back."
    assert ("paid 5" in agents.model.seen_by("front"), "pin-4711" in agents.model.seen_by("front")) == (True, False)


async def test_the_archive_verifies_and_the_audit_reads_it(stored, temporal):
    public = keys.public_line((stored / "throwaway-key.pub").read_text().strip())
    assert keys.public_line(read_key(stored / "throwaway-key")) == public
    archive = Archive(location=str(stored / "archive"), key=str(stored / "throwaway-key"))
    verified = await verify(Records.of(temporal, archive, stored))
    assert (verified.problems, verified.runs > 12) == ([], True)

    client = Client(with_encryption(temporal), archive=archive)
    events = await client.audit("plain")
    assert [each.status for each in events if each.kind == "result" and each.name == "pay"] == [
        *("ok", "rejected", "unknown", "withdrawn", "cancelled")
    ]
    proofs = [each.proof for each in events if each.kind == "decision"]
    assert [keys.verifies(each.key, each.signature, each.signed.encode()) for each in proofs] == [True] * 3
    assert [each.text for each in await client.audit("encrypted") if each.kind == "message"] == ["A secret"]
