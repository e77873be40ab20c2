"""With `RETINUE_ENCRYPTION_KEYS` set, nothing that a user or a model said is stored or logged in the clear."""

import asyncio
import base64
import contextlib
import gzip
import logging
import os
import threading
from dataclasses import replace
from datetime import timedelta

import pytest
import temporalio.client
from support import histories, until
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    PayloadCodec,
    WithSerializationContext,
)
from temporalio.worker import Replayer, Worker

from retinue.activities.archive_schedule import export_now
from retinue.activities.encryption import Encryption, configured_keys, encrypting
from retinue.activities.home import home
from retinue.activities.payloads import ENCRYPTED, KEYS, MissingKey, pack, unpack
from retinue.activities.registry import activities
from retinue.activities.resources import Resources
from retinue.client import Client
from retinue.client.inbox import read_request
from retinue.core import protocol
from retinue.core.errors import RetinueError
from retinue.core.protocol import Message, Note, Start
from retinue.core.requests import User
from retinue.testing import Raw, call
from retinue.worker import RetinuePlugin, serving

OLD, NEW, STRANGE = (base64.b64encode(bytes(range(start, start + 32))).decode() for start in (0, 32, 64))


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr("retinue.workflows.encrypted.PAUSE", 0.3)


def converter(*keys, base=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEYS, ",".join(keys))
        return encrypting(base)


@pytest.fixture
def holding(temporal_server):
    """A Temporal client with just these keys, whatever the setting is."""

    async def connect(*keys):
        chosen = converter(*keys) if keys else DataConverter.default
        return await temporalio.client.Client.connect(temporal_server.address, data_converter=chosen)

    return connect


async def use(agents, temporal):
    """Restarts the worker, and goes on with this client."""
    await agents.stop_worker()
    agents.temporal = temporal
    await agents.start_worker()


SECRETIVE = """
    agents:
      front:
        tools: [tools:look, tools:dump, tools:crash, tools:burn]
        connected: {teller: }
      teller:
        permissions: [pay]
        tools: [tools:pay]
        topics:
          check:
            description: Check who it is.
            steps: [{ask: "Is it HUSH-question?", into: said}, {say: "{{ said }}"}]
    approvals: {pay: {by: [fay]}}
    approvers: {fay: {key: fay.pub}}
"""

SECRETIVE_TOOLS = '''
    HUSH = "HUSH"

    @tool(read_only=True)
    def look(what: str) -> str:
        """Look."""
        return f"{HUSH}-result"

    @tool(read_only=True)
    def dump() -> str:
        """Dump."""
        return "x" * 40_000 + f"{HUSH}-large"

    @tool(read_only=True)
    def crash() -> str:
        """Crash."""
        if not (HERE / "crashed").exists():
            (HERE / "crashed").touch()
            raise ValueError(f"{HUSH}-read-fault")
        return "mended"

    @tool
    def burn() -> str:
        """Burn."""
        raise ValueError(f"{HUSH}-write-fault")

    @tool(permission="pay")
    def pay(to: str) -> str:
        """Pay."""
        return "paid"
'''

PLANTED = [
    *("message", "variable", "user", "argument", "result", "large", "read-fault", "write-fault"),
    *("task", "question", "answer", "payee", "reason", "reply", "model-fault"),
]


@pytest.mark.parametrize("on", [True, False])
async def test_planted_secrets_show_only_with_encryption_off(
    on, retinue, write_project, holding, monkeypatch, tmp_path, caplog, capfd
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "home"))
    if on:
        monkeypatch.setenv(KEYS, NEW)
    agents = await retinue(write_project(SECRETIVE, SECRETIVE_TOOLS), temporal=await holding())
    first = [call("look", what="HUSH-argument"), call("dump"), call("crash"), call("burn")]
    agents.model.script("front", first, call("teller", task="HUSH-task"), "HUSH-reply")
    agents.model.script("front", Raw(400, {"error": {"message": "HUSH-model-fault"}}), when="again")
    agents.model.script("teller", call("check"), call("pay", to="HUSH-payee"))

    turn = await agents.run("HUSH-message", user="HUSH-user", variables={"pin": "HUSH-variable"})
    assert "HUSH-question" in turn.requests[0].question
    turn = await agents.run("HUSH-answer", session=turn.session, user="HUSH-user")
    await agents.reject_as("fay", turn.requests[0], "HUSH-reason")
    assert (await agents.wait(turn.session)).reply.startswith("HUSH-reply")
    assert "HUSH-model-fault" in (await agents.run("again", session=turn.session, user="HUSH-user")).reply
    await agents.cancel(turn.session)

    async def archived():
        await export_now(agents.temporal, agents.project.current(), agents.archive)
        return [place for run in runs for place in (await agents.archive.runs(run.workflow_id)).values()]

    runs = await histories(agents.temporal, turn.session)
    while len(places := await archived()) < len(runs):
        await asyncio.sleep(0.1)
    history = b"".join(event.SerializeToString() for run in runs for event in run.events)
    history += b"".join(
        [(await agents.temporal.get_workflow_handle(run.workflow_id).describe()).raw_description.SerializeToString()
         for run in runs]
    )  # fmt: skip
    records = [path.read_bytes() for path in home("archive").rglob("chain/*")]
    archive = b"".join(seal + gzip.decompress(rest) for seal, _, rest in (each.split(b"\n", 2) for each in records))
    [result] = [path.read_bytes() for path in home("results").rglob("*") if path.is_file()]
    logs = "".join([caplog.text, *(repr(vars(each)) for each in caplog.records), *capfd.readouterr()])

    def found(data):
        return {name for name in PLANTED if f"HUSH-{name}".encode() in data}

    assert len(places) == 4
    assert "raised ValueError" in logs
    assert found(logs.encode()) == (set() if on else {"model-fault"})
    assert found(history) == found(archive) == (set() if on else set(PLANTED) - {"large"})
    assert found(result) == (set() if on else {"large"})
    told = "".join(event.model_dump_json() for event in await agents.audit(turn.session))
    assert found(told.encode()) >= set(PLANTED) - {"large", "read-fault"}


class Reversing(PayloadCodec, WithSerializationContext):
    """A user's own cipher, which opens a payload only for the workflow that it was made for."""

    def __init__(self, owner=""):
        self.owner = owner

    def with_context(self, context):
        return Reversing(context.workflow_id)

    async def encode(self, payloads):
        label = {"encoding": b"theirs", "owner": self.owner.encode()}
        return [Payload(metadata=label, data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        assert all(each.metadata["encoding"] == b"theirs" for each in payloads)
        return [Payload.FromString(each.data[::-1]) for each in payloads]


class TheirFailures(DefaultFailureConverter):
    def to_failure(self, exception, payload_converter, failure):
        super().to_failure(exception, payload_converter, failure)
        failure.source = "theirs"


@pytest.mark.parametrize("on", [True, False])
async def test_the_users_converter_and_codec_are_kept(on, bank, ledger, temporal_server, monkeypatch):
    if on:
        monkeypatch.setenv(KEYS, NEW)
    agents = await bank(call("pay", amount=5))
    await agents.stop_worker()
    theirs = replace(pydantic_data_converter, payload_codec=Reversing(), failure_converter_class=TheirFailures)
    plugin = RetinuePlugin(agents.project, archive=False)
    temporal = await temporalio.client.Client.connect(temporal_server.address, data_converter=theirs, plugins=[plugin])
    assert temporal.data_converter.payload_converter_class is theirs.payload_converter_class
    await temporal.data_converter.encode_failure(ValueError("why"), failure := Failure())
    assert (failure.source, failure.message) == ("theirs", "Encoded failure" if on else "why")

    client = Client(temporal, agents.task_queue)
    async with Worker(temporal, task_queue=agents.task_queue):
        turn = await client.run("Pay", user="ann")
        [request] = await until(lambda: client.inbox(task_queues=[agents.task_queue]))
        assert request.arguments == {"amount": 5}
        await client.approve(request, agents.key("fay"))
        assert ((await client.wait(turn.session)).reply, ledger()) == ("paid 5", ["pay 5"])
    events = await client.audit(turn.session)
    assert "paid 5" in [each.text for each in events if each.kind == "reply"]
    assert "missing" not in [each.kind for each in events]

    started = (await histories(temporal, turn.session))[0].events[0].workflow_execution_started_event_attributes
    [stored] = started.input.payloads
    assert stored.metadata["encoding"] == (ENCRYPTED if on else b"theirs")
    [inner] = await converter(NEW).payload_codec.decode([stored])
    assert dict(inner.metadata) == {"encoding": b"theirs", "owner": turn.session.encode()}


async def test_a_client_that_would_write_plain_text_is_refused(holding, temporal_server, monkeypatch):
    plain = await holding()
    monkeypatch.setenv(KEYS, NEW)
    with pytest.raises(RetinueError, match="would not encrypt"):
        Worker(plain, task_queue="any", plugins=[RetinuePlugin()])
    with pytest.raises(RetinueError, match="would not encrypt"):
        Client(plain)
    assert isinstance((await Client.connect(temporal_server.address)).temporal.data_converter.payload_codec, Encryption)


async def test_a_session_goes_on_when_encryption_is_turned_on_and_its_key_rotated(bank, holding):
    agents = await bank("Hello")
    session = (await agents.run("Hi", user="ann")).session
    for keys in ([OLD], [NEW, OLD]):
        await use(agents, await holding(*keys))
        assert (await agents.run("Hi", user="ann", session=session)).reply == "Hello"
    assert [each.kind for each in await agents.audit(session, only=True)].count("reply") == 3

    newest = (await agents.run("Hi", user="ann")).session
    assert (await Client(await holding(NEW), agents.task_queue).wait(newest)).reply == "Hello"
    for keys in ([], [OLD], [STRANGE]):
        lacking = Client(await holding(*keys), agents.task_queue)
        with pytest.raises(MissingKey, match=f"Add that key to {KEYS}"):
            await lacking.wait(newest)
        with pytest.raises(RetinueError, match=f"Add that key to {KEYS}"):
            await lacking.audit(newest)
        for send in (lacking.start, lacking.run):
            with pytest.raises(MissingKey):
                await send("Hi", user="ann", session=newest)


async def test_signals_that_cannot_be_decrypted_are_refused_and_stay_refused(bank, ledger, holding, monkeypatch):
    agents = await bank(call("pay", amount=5))
    await use(agents, await holding(NEW))
    turn = await agents.run("Pay", user="ann")
    [request] = turn.requests
    message = pack(Message(id="m", user=User(name="ann"), text="Never mind"))
    [ours], [strangers] = await converter(NEW).encode([message]), await converter(STRANGE).encode([message])
    garbage = [
        strangers,
        Payload(metadata=ours.metadata, data=os.urandom(80)),
        Payload(metadata=ours.metadata),
        Payload(metadata={"encoding": ENCRYPTED, "key": b"\xff \x1b"}, data=b"?"),
        Payload(metadata={"encoding": ENCRYPTED}),
    ]
    plain = await holding()
    names = {request.id: protocol.DECISION, turn.session: protocol.MESSAGE, f"{turn.session}/teller-1": protocol.ORDER}
    for workflow_id, name in names.items():
        for payload in garbage:
            await plain.get_workflow_handle(workflow_id).signal(name, RawValue(payload))
    assert (await agents.wait(turn.session)).status == "waiting"
    assert [each.counted for each in (await read_request(agents.temporal, request.id)).judgements] == [False] * 5

    # This worker can read the stranger's message, which would have withdrawn the request.
    await use(agents, await holding(NEW, STRANGE))
    await agents.approve_as("fay", request)
    assert ((await agents.wait(turn.session)).reply, ledger()) == ("paid 5", ["pay 5"])
    told = "".join(each.model_dump_json() for each in await agents.audit(turn.session))
    assert told.count("cannot be decrypted") == 5
    monkeypatch.setenv(KEYS, NEW)
    for history in await histories(plain, turn.session):
        await Replayer(workflows=[], plugins=[RetinuePlugin()]).replay_workflow(history)


async def failures(temporal, workflow_id, kind):
    events = (await temporal.get_workflow_handle(workflow_id).fetch_history()).events
    name = f"{kind}_task_failed_event_attributes"
    return [getattr(event, name).failure for event in events if event.HasField(name)]


async def impatient_session(agents):
    """Temporal lets a task that keeps failing time out, which by default takes 10 s."""
    options = {"id": f"s-{agents.task_queue}", "task_queue": agents.task_queue, "task_timeout": timedelta(seconds=1)}
    return (await agents.temporal.start_workflow(protocol.AGENT, pack(Start()), **options)).id


@contextlib.asynccontextmanager
async def split(agents, for_workflows, for_activities):
    """Two workers with their own keys. Local activities stay with the workflows."""
    resources = Resources(agents.project, agents.task_queue)
    async with (
        serving(for_workflows, agents.project, archive=False, no_remote_activities=True),
        Worker(for_activities, task_queue=agents.task_queue, activities=activities(resources)),
    ):
        yield
    await resources.close()


@pytest.mark.parametrize(("step", "lacking"), [("plan", []), ("call", []), ("call", [OLD])])
async def test_a_worker_without_the_key_fails_its_task_and_not_the_turn(step, lacking, bank, ledger, holding):
    """The session starts in the clear, so that the worker first meets the key in the middle of a turn."""
    agents = await bank()
    agents.model.script("front", call("note", text="once"))
    await agents.stop_worker()
    keyed, keyless = await holding(NEW, OLD), await holding(*lacking)
    session = await impatient_session(agents)
    await agents.start("Note", user="ann", session=session)

    class OnlyThatStep(Encryption):
        async def encode(self, payloads):
            secret = (b'"plan"' if step == "plan" else b"noted once") in payloads[0].data
            return await super().encode(payloads) if secret else list(payloads)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEYS, f"{NEW},{OLD}")
        choosy = replace(DataConverter.default, payload_codec=OnlyThatStep(configured_keys()))
    async with split(agents, keyless, temporalio.client.Client(keyed.service_client, data_converter=choosy)):
        [failure, *_] = await until(lambda: failures(keyed, session, "workflow"))
    assert f"Add that key to {KEYS}" in failure.message
    await use(agents, keyed)
    assert ((await agents.wait(session)).reply, ledger()) == ("noted once", ["note once"])


@pytest.mark.parametrize("lacking", [[], [OLD]])
async def test_a_write_that_reaches_a_worker_without_the_key_is_sent_again(lacking, bank, ledger, holding, caplog):
    agents = await bank()
    await agents.stop_worker()
    agents.temporal = keyed = await holding(NEW, OLD)
    asked, go = threading.Event(), threading.Event()
    agents.model.script("front", lambda _: asked.set() or (go.wait(30) and call("note", text="once")), "Done")
    resources = Resources(agents.project, agents.task_queue)
    options = {"task_queue": agents.task_queue, "activities": activities(resources)}

    async with serving(keyed, agents.project, archive=False, no_remote_activities=True):
        session = (await agents.start("Note", user="ann")).session
        async with Worker(keyed, graceful_shutdown_timeout=timedelta(seconds=30), **options) as planner:
            await until(asked.is_set)
            stopping = asyncio.create_task(planner.shutdown())
            await asyncio.sleep(0.3)
            go.set()
            await stopping
        async with Worker(await holding(*lacking), **options):
            await until(lambda: failures(keyed, session, "activity"))
        assert (f"Add that key to {KEYS}" in caplog.text, ledger()) == (True, [])
        async with Worker(keyed, **options):
            turn = await agents.wait(session)
    await resources.close()
    assert (turn.reply, turn.unknown, ledger()) == ("Done", [], ["note once"])


async def test_a_message_from_a_client_that_rotated_first_waits_for_the_workers(bank, holding, caplog):
    agents = await bank("Hello")
    await use(agents, behind := await holding(OLD))
    session = (await agents.run("Hi", user="ann", session=await impatient_session(agents))).session
    ahead = await holding(NEW, OLD)
    sent = await Client(ahead, agents.task_queue).start("Hi", user="ann", session=session)
    await until(lambda: failures(behind, session, "workflow"))
    assert f"Add that key to {KEYS}" in caplog.text
    await use(agents, ahead)
    assert (await agents.wait(session, sent.message_id)).reply == "Hello"


async def test_a_worker_that_cannot_read_a_signal_that_another_took_does_not_go_on(bank, holding):
    agents = await bank("Hello")
    await use(agents, both := await holding(OLD, STRANGE))
    session = (await agents.run("Hi", user="ann", session=await impatient_session(agents))).session
    news = pack(protocol.Progress(workflow_id="other", call="none"))
    await (await holding(STRANGE)).get_workflow_handle(session).signal(protocol.PROGRESS, news)
    await agents.wait(session)
    await use(agents, await holding(OLD))
    sent = await agents.start("Hi", user="ann", session=session)
    await until(lambda: failures(both, session, "workflow"))
    assert len(agents.model.prompts) == 3
    await use(agents, both)
    assert (await agents.wait(session, sent.message_id)).reply == "Hello"


async def test_a_session_that_was_terminated_just_after_a_stray_signal_resumes(bank):
    agents = await bank("Hello")
    session = (await agents.run("Hi", user="ann")).session
    await agents.stop_worker()
    handle = agents.temporal.get_workflow_handle(session)
    await handle.signal(protocol.MESSAGE, RawValue(Payload(metadata={"encoding": ENCRYPTED})))
    await handle.terminate()
    await agents.start_worker()
    assert (await agents.run("Hi", user="ann", session=session)).reply == "Hello"


async def test_what_the_first_format_encrypted_still_decrypts():
    stored = Payload(
        metadata={"encoding": b"binary/retinue-aes-gcm", "key": b"13a9334a"},
        data=bytes.fromhex(
            "9f647b463d544e361107038fdfda6151ab8209579ce76e0adfbbc7a9813eefe6"
            "c482f95ab92955d765f47defc5adba6e236922a3810cd9"
        ),
    )
    assert await converter("A" * 43 + "=").decode([stored]) == [7]


async def test_failure_messages_are_hidden_all_the_way_down():
    error = ValueError("HUSH outer")
    error.__cause__ = KeyError("HUSH inner")
    await converter(NEW).encode_failure(error, failure := Failure())
    assert b"HUSH" not in failure.SerializeToString()
    read = await converter(OLD, NEW).decode_failure(failure)
    assert (read.message, read.__cause__.message) == ("HUSH outer", "'HUSH inner'")


async def test_equal_payloads_encrypt_differently_and_a_changed_one_is_refused():
    keyed, note = converter(NEW), Note(refused="x")
    first, second = await keyed.encode([pack(note), pack(note)])
    assert first.data != second.data
    second.data = second.data[:20] + bytes([second.data[20] ^ 1]) + second.data[21:]
    sound, changed = await keyed.decode([first, second], [RawValue, RawValue])
    assert unpack(Note, sound) == note
    with pytest.raises(MissingKey):
        unpack(Note, changed)


@pytest.mark.parametrize("text", [f"{NEW},{OLD}", f" {NEW}, {OLD},\n", f"{NEW}\r\n{OLD}\r\n"])
def test_keys_are_separated_by_commas_or_space(text, monkeypatch):
    monkeypatch.setenv(KEYS, f"{NEW} {OLD}")
    expected = [key.id for key in configured_keys()]
    monkeypatch.setenv(KEYS, text)
    assert [key.id for key in configured_keys()] == expected


@pytest.mark.parametrize(("text", "why"), [("", "holds no key"), (f"{NEW},{OLD[:-4]}", "Key 2"), ("hunter2", "Key 1")])
def test_a_bad_setting_is_an_error_that_repeats_no_key(text, why, monkeypatch):
    monkeypatch.setenv(KEYS, text)
    with pytest.raises(RetinueError, match=why) as raised:
        encrypting(None)
    assert not any(part in str(raised.value) for part in (NEW[:8], OLD[:8], "hunter2"))
