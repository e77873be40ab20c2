"""Closed runs reach the archive once each, and the audit reads them there when Temporal no longer can."""

import asyncio
import logging
import os
import shutil
import stat
from datetime import timedelta
from pathlib import Path

import pytest
import temporalio.client
from support import BANK, BANK_TOOLS, edit, histories, until
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from retinue.activities import archive_export
from retinue.activities.archive import Records, record_path
from retinue.activities.archive_schedule import export_now, keep_scheduled, schedule_id
from retinue.activities.encryption import new_key
from retinue.activities.home import home
from retinue.activities.keyfiles import write_key
from retinue.activities.payloads import KEYS
from retinue.activities.resources import Resources
from retinue.client import NotFound, embedded
from retinue.client.archive_verify import verify
from retinue.client.audit_sources import TemporalSource
from retinue.core.errors import RetinueError
from retinue.core.seals import Damaged
from retinue.testing import call


@pytest.fixture(autouse=True)
def own_home(temporal_server, tmp_path, monkeypatch):
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "home"))


@pytest.fixture
async def deleting(own_home, monkeypatch):
    """A server of its own. By default, Temporal puts off deleting a run that has just closed for half a minute."""
    monkeypatch.setitem(embedded.SETTINGS, "history.transferProcessorEnsureCloseBeforeDelete", "false")
    async with embedded.embedded_server(home("server")) as server:
        yield await temporalio.client.Client.connect(server.address)


async def export(agents, records=None, **options):
    settings = agents.project.current().definitions.archive
    records = records or Records.of(agents.temporal, settings, agents.project.folder)
    return await export_now(agents.temporal, agents.project.current(), records, **options)


async def listed(agents, count):
    """Waits until visibility shows so many closed runs."""
    query = f"TaskQueue = '{agents.task_queue}' AND ExecutionStatus != 'Running' AND WorkflowType != 'retinue.archive'"

    async def enough():
        return (await agents.temporal.count_workflows(query)).count == count

    await until(enough)


async def close_runs(agents, count, total=None):
    """Runs that close at once, with no worker needed."""

    async def one():
        name = f"run-{os.urandom(6).hex()}"
        await (await agents.temporal.start_workflow("theirs", id=name, task_queue=agents.task_queue)).terminate()
        return name

    names = await asyncio.gather(*(one() for _ in range(count)))
    await listed(agents, total or count)
    return names


async def sealed_ids(records):
    numbers = range(1, (await verify(records)).head.number + 1)
    return sorted([run.workflow_id for number in numbers for run in (await records.existing(number)).seal.runs])


@pytest.fixture
async def idle(bank):
    agents = await bank()
    await agents.stop_worker()
    return agents


async def paid_session(agents):
    """A closed session of two runs, with a child and a request in the first."""
    agents.model.script("front", call("teller", task="Pay"))
    agents.model.script("teller", call("pay", amount=5))
    turn = await agents.run("Pay", user="ann")
    await agents.approve_as("fay", turn.requests[0])
    await agents.wait(turn.session)
    await agents.cancel(turn.session)
    first = await histories(agents.temporal, turn.session)
    agents.model.script("front", "Bye")
    await agents.run("Thanks", user="ann", session=turn.session)
    await agents.cancel(turn.session)
    await listed(agents, 4)
    return [*first, *await histories(agents.temporal, turn.session)]


async def delete(agents, runs):
    for run in runs:
        execution = WorkflowExecution(workflow_id=run.workflow_id, run_id=run.run_id)
        request = DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=execution)
        await agents.temporal.workflow_service.delete_workflow_execution(request)

    async def gone():
        return not any([await TemporalSource(agents.temporal).history(run.workflow_id, run.run_id) for run in runs])

    await until(gone, timeout=100)


async def test_the_audit_is_the_same_after_temporal_deletes_some_runs_and_then_all(
    deleting, retinue, write_project, monkeypatch
):
    monkeypatch.setenv(KEYS, new_key())
    agents = await retinue(write_project(BANK, BANK_TOOLS), temporal=deleting)
    root, teller, request, resumed = runs = await paid_session(agents)
    before = await agents.audit(root.workflow_id)
    assert {"decision", "reply"} <= {each.kind for each in before}
    assert (await export(agents)).runs == 4
    [place] = (await agents.archive.runs(teller.workflow_id)).values()
    assert list((await agents.archive.history(place)).events) == teller.events

    for gone in ([teller, resumed], [root, request]):
        await delete(agents, gone)
        for run in runs:
            assert await agents.audit(run.workflow_id) == before

    [record] = Path(agents.archive.location).glob("chain/*")
    sound = record.read_bytes()
    for damaged in (sound[:-30] + bytes(30), sound[:-30], sound.replace(b'"number":1', b'"number":1 ', 1)):
        record.write_bytes(damaged)
        with pytest.raises(Damaged):
            await agents.audit(root.workflow_id)
    record.unlink()
    with pytest.raises(Damaged, match="is missing"):
        await agents.audit(root.workflow_id)
    shutil.rmtree(agents.archive.location)
    with pytest.raises(NotFound):
        await agents.audit(root.workflow_id)


async def test_exporters_at_once_store_each_run_once(idle, monkeypatch):
    monkeypatch.setattr(archive_export, "RUNS_PER_RECORD", 5)
    names = await close_runs(idle, 17)
    exports = await asyncio.gather(*(export(idle) for _ in range(3)))
    assert sum(each.runs for each in exports) == 17
    assert await sealed_ids(idle.archive) == sorted(names)
    again = await export(idle, everything=True)
    assert (again.runs, again.head) == (0, (await verify(idle.archive)).head)
    assert stat.S_IMODE((home("keys") / "archive").stat().st_mode) == 0o600
    assert {stat.S_IMODE(each.stat().st_mode) for each in (home(), home("keys"), home("archive"))} == {0o700}


async def test_an_export_that_dies_at_any_write_loses_and_repeats_nothing(idle, monkeypatch):
    monkeypatch.setattr(archive_export, "RUNS_PER_RECORD", 2)
    monkeypatch.setattr(archive_export, "AT_ONCE", 2)
    names = await close_runs(idle, 3)
    catalog = idle.project.current()

    class Dying:
        def __init__(self, store, writes):
            self.store, self.writes = store, writes

        def __getattr__(self, name):
            return getattr(self.store, name)

        async def put_async(self, *args, **options):
            self.writes -= 1
            if self.writes < 0:
                raise OSError("The disk is full")
            await self.store.put_async(*args, **options)

    for writes in range(7):
        settings = catalog.definitions.archive.replace(location=f"died-{writes}")
        dying, fresh = (Records.of(idle.temporal, settings, idle.project.folder) for _ in range(2))
        dying.store = Dying(dying.store, writes)
        with pytest.raises(RetinueError, match="The disk is full"):
            await archive_export.export(idle.temporal, catalog, dying)
        await archive_export.export(idle.temporal, catalog, fresh)
        assert await sealed_ids(fresh) == sorted(names)
        assert [len(await fresh.runs(name)) for name in names] == [1, 1, 1]


async def test_a_run_that_visibility_lists_late_is_not_missed(idle, monkeypatch):
    [late] = await close_runs(idle, 1)
    prompt = await close_runs(idle, 2, total=3)
    truthful = idle.temporal.list_workflows
    with monkeypatch.context() as lagging:
        lagging.setattr(idle.temporal, "list_workflows", lambda query: truthful(f"{query} AND WorkflowId != '{late}'"))
        assert (await export(idle)).runs == 2
    assert (await export(idle)).runs == 1
    assert await sealed_ids(idle.archive) == sorted([late, *prompt])


async def test_an_export_reads_only_the_end_of_a_long_archive(idle, monkeypatch):
    monkeypatch.setattr(archive_export, "LAG", timedelta())
    for total in range(1, 9):
        await close_runs(idle, 1, total)
        assert (await export(idle)).runs == 1
    await close_runs(idle, 1, 9)
    read, seal = set(), Records.seal
    monkeypatch.setattr(Records, "seal", lambda self, number: read.add(number) or seal(self, number))
    monkeypatch.setattr(Records, "paths", None)
    assert (await export(idle)).runs == 1
    assert min(read) >= 7


async def test_another_host_cannot_fork_the_chain_or_sign_with_its_own_key(idle, tmp_path, monkeypatch):
    await close_runs(idle, 1)
    first = await export(idle)
    await close_runs(idle, 1, 2)
    settings, key = idle.project.current().definitions.archive, str(home("keys") / "archive")
    shared = idle.archive.location
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "other-host"))
    for changes, why in [({}, "another key"), ({"location": shared}, "another key"), ({"key": key}, "is not in")]:
        records = Records.of(idle.temporal, settings.replace(**changes), tmp_path)
        with pytest.raises(RetinueError, match=why):
            await export(idle, records)
    assert not list(home("archive").rglob("chain/*"))
    with pytest.raises(Damaged, match="not signed with this key"):
        await export(idle, Records.of(idle.temporal, settings.replace(location=shared), tmp_path), adopt=True)

    same = await export(idle, Records.of(idle.temporal, settings.replace(location=shared, key=key), tmp_path))
    assert (same.runs, same.head.number, same.head.key) == (1, 2, first.head.key)
    assert (await export(idle, adopt=True)).runs == 2
    assert (await export(idle)).runs == 0


async def test_an_export_does_not_go_on_from_a_shortened_archive(idle):
    for total in (1, 2):
        await close_runs(idle, 1, total)
        await export(idle)
    folder = Path(idle.archive.location)
    (folder / record_path(2)).unlink()
    (folder / "last").write_text("1")
    with pytest.raises(RetinueError, match="ended in record 2"):
        await export(idle)


@workflow.defn(name="theirs", sandboxed=False)
class Theirs:
    @workflow.run
    async def run(self) -> str:
        return "done"


async def test_of_a_tools_own_queue_only_the_runs_that_agents_called_are_copied(retinue, write_project):
    queue = f"theirs-{os.urandom(4).hex()}"
    tool = f"{{workflow: theirs, description: Do it., task_queue: {queue}}}"
    agents = await retinue(write_project(f"agents: {{front: {{tools: [{tool}]}}}}"))
    agents.model.script("front", call("theirs"))
    async with Worker(agents.temporal, task_queue=queue, workflows=[Theirs]):
        await agents.temporal.execute_workflow("theirs", id=f"unrelated-{queue}", task_queue=queue)
        turn = await agents.run("Go")

    async def added():
        return (await export(agents)).runs

    await until(added)
    assert await sealed_ids(agents.archive) == [f"{turn.session}/theirs-1"]


async def test_the_schedule_exports_and_follows_the_agents_file(retinue, write_project):
    agents = await retinue(write_project("agents: {front: {}}\narchive: {every: 1s, enabled: true}"), archive=True)
    agents.model.script("front", "Hello")
    session = (await agents.run("Hi")).session
    await agents.cancel(session)
    await until(lambda: agents.archive.runs(session))
    await agents.stop_worker()
    handle = agents.temporal.get_schedule_handle(schedule_id(agents.project.current()))

    async def after_a_start(old, new):
        edit(agents.project.file, old, new)
        await keep_scheduled(agents.temporal, Resources(agents.project, agents.task_queue), agents.task_queue)
        schedule = (await handle.describe()).schedule
        return schedule.spec.intervals[0].every.total_seconds(), schedule.state.paused

    assert await after_a_start("1s", "2h") == (7200, False)
    assert await after_a_start("true", "false") == (7200, True)
    assert await after_a_start("false", "true") == (7200, False)
    await handle.pause(note="An operator's choice")
    assert await after_a_start("2h", "3h") == (10800, True)
    assert len((await handle.describe()).info.running_actions) <= 1
    assert await sealed_ids(agents.archive) == [session]


async def test_a_worker_that_stops_does_not_wait_for_an_export(bank, monkeypatch):
    began = asyncio.Event()

    async def endless(*_):
        began.set()
        await asyncio.Event().wait()

    monkeypatch.setattr("retinue.activities.archive_schedule.export", endless)
    agents = await bank()
    handle = await agents.temporal.start_workflow("retinue.archive", id=agents.task_queue, task_queue=agents.task_queue)
    await began.wait()
    await agents.stop_worker()
    [pending] = (await handle.describe()).raw_description.pending_activities
    assert pending.last_failure.message == "The worker stopped."


async def test_an_archive_out_of_reach_does_not_stop_the_audit_of_a_live_session(bank, caplog):
    agents = await bank("Hello", agents=BANK + "    archive: {location: ledger/archive}")
    session = (await agents.run("Hi")).session
    assert "reply" in [each.kind for each in await agents.audit(session)]
    assert caplog.text.count("shows only what Temporal still has") == 1
    with pytest.raises(RetinueError, match="Cannot use the archive in ledger/archive"):
        await agents.audit("long-gone")


async def test_no_schedule_is_made_by_the_harness_or_when_disabled(retinue, write_project):
    agents = await retinue(write_project("agents: {front: {}}\narchive: {enabled: true}"))
    agents.model.script("front", "Hello")
    await agents.run("Hi")
    edit(agents.project.file, "true", "false")
    await keep_scheduled(agents.temporal, Resources(agents.project, agents.task_queue), agents.task_queue)
    with pytest.raises(RPCError) as raised:
        await agents.temporal.get_schedule_handle(schedule_id(agents.project.current())).describe()
    assert raised.value.status == RPCStatusCode.NOT_FOUND


async def test_a_worker_without_rights_to_schedules_warns_and_serves(retinue, write_project, temporal, caplog):
    class Refusing(temporalio.client.Interceptor):
        def intercept_client(self, next):
            class Outbound(temporalio.client.OutboundInterceptor):
                async def create_schedule(self, input):
                    raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

            return Outbound(next)

    limited = temporalio.client.Client(temporal.service_client, interceptors=[Refusing()])
    agents = await retinue(write_project("agents: {front: {}}"), temporal=limited, archive=True)
    agents.model.script("front", "Hello")
    assert (await agents.run("Hi")).reply == "Hello"
    assert "schedule could not be set" in caplog.text
    assert "on this machine's disk" not in caplog.text

    caplog.set_level(logging.WARNING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limited.service_client.config, "target_host", "temporal.invalid:7233")
        await keep_scheduled(limited, Resources(agents.project, agents.task_queue), agents.task_queue)
    assert "on this machine's disk" in caplog.text


@pytest.mark.skipif(not os.environ.get("RETINUE_TEST_S3"), reason="RETINUE_TEST_S3 names no bucket's URL")
async def test_an_object_store(deleting, retinue, write_project, tmp_path, monkeypatch):
    """Set AWS_ENDPOINT and the credentials too."""
    assert all(os.environ.get(f"AWS_{name}") for name in ("ENDPOINT", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
    monkeypatch.setattr(archive_export, "RUNS_PER_RECORD", 5)
    write_key(tmp_path / "seal", "seal")
    where = f"    archive: {{location: '{os.environ['RETINUE_TEST_S3']}/{os.urandom(4).hex()}', key: seal}}"
    agents = await retinue(write_project(BANK + where, BANK_TOOLS), temporal=deleting)
    runs = await paid_session(agents)
    before = await agents.audit(runs[0].workflow_id)
    await agents.stop_worker()
    names = await close_runs(agents, 20, total=24)
    assert sum(each.runs for each in await asyncio.gather(*(export(agents) for _ in range(3)))) == 24
    assert await sealed_ids(agents.archive) == sorted(names + [run.workflow_id for run in runs])
    await delete(agents, runs)
    assert await agents.audit(runs[2].workflow_id) == before
    await agents.archive.store.delete_async(record_path(2))
    assert (await verify(agents.archive)).problems == ["Record 2 of the archive is missing."]
