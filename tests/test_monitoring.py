"""Metrics, logs and traces of one turn, which crosses two workers, waits for approval and outlives both."""

import asyncio
import json
import logging
import socket
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
import temporalio.client
from aiohttp import web
from monitoring import SECRET, Scrape, worker, write_bank
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry
from support import BANK, histories, until
from temporalio import activity
from temporalio.worker import Replayer

from retinue.activities.logs import JsonFormatter, TextFormatter
from retinue.activities.metrics import Metrics
from retinue.activities.observations import Observer
from retinue.activities.tracing import Tracing
from retinue.client import Client
from retinue.core.errors import RetinueError
from retinue.testing import Raw, ScriptedModel, call
from retinue.worker import RetinuePlugin


@pytest.fixture(scope="module")
async def collector():
    """An OTLP/HTTP receiver."""
    received = SimpleNamespace(spans=[], services=set(), raw=b"")

    async def receive(request):
        received.raw += (body := await request.read())
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            received.services.add(attributes(batch.resource)["service.name"])
            received.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")

    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    received.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield received
    await runner.cleanup()


def attributes(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


@pytest.fixture(scope="module")
async def watched(temporal_server, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    env = {"TEMPORAL_ADDRESS": temporal_server.address, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    flags = ("worker", "--metrics", "0", "--log-format", "json")
    with ScriptedModel() as model:
        queue = write_bank(folder, model)
        client = Client(await temporalio.client.Client.connect(temporal_server.address), queue)
        async with (
            worker(folder, *flags, "--task-queue", queue, **env) as front,
            worker(folder, *flags, "--task-queue", f"{queue}-teller", **env, OTEL_SERVICE_NAME="tellers") as teller,
        ):
            turn = await client.run(f"Pay {SECRET}", session=queue)
            assert turn.status == "waiting", turn
            await until(lambda: teller.scrape().total("retinue_denials_total"))
            before = Scrape(front.scrape().text + teller.scrape().text)
            await asyncio.gather(asyncio.to_thread(front.stop), asyncio.to_thread(teller.stop))
        async with worker(folder, "worker", **env, RETINUE_METRICS="0", RETINUE_LOG_FORMAT="json") as both:
            await client.approve(turn.requests[0], folder / "fay")
            assert (await client.wait(queue)).status == "replied"
            after = both.scrape()
            await client.run(f"Balance {SECRET}", session=queue)
            await asyncio.to_thread(both.stop)
    lines = front.lines + teller.lines + both.lines
    return SimpleNamespace(session=queue, before=before, after=after, lines=lines, url=both.url)


def counted(scrape, name, *labels):
    found = [each for each in scrape.samples if each.name == f"retinue_{name}" and each.value]
    totals = Counter()
    for sample in found:
        totals[" ".join(sample.labels[label] for label in labels)] += sample.value
    return totals


def test_a_restart_and_its_replay_count_nothing_twice(watched):
    def both(*arguments):
        return counted(watched.before, *arguments), counted(watched.after, *arguments)

    assert both("calls_total", "agent", "kind", "name", "status") == (
        {
            "front topic polish ok": 1,
            "front topic routine ok": 1,
            "front tool look ok": 1,
            "front builtin prompt_model ok": 1,
            "front (unknown) (unknown) error": 1,
            "front tool break_down unknown": 1,
            "teller tool wipe denied": 1,
        },
        {"teller tool pay ok": 1, "front agent teller ok": 1},
    )
    assert both("turns_total", "agent", "status") == ({}, {"front ok": 1})
    assert both("delegations_total", "parent", "child", "status") == ({}, {"front teller ok": 1})
    assert both("denials_total", "agent") == ({"teller": 1}, {})
    assert both("unknown_outcomes_total", "agent") == ({"front": 1}, {})
    assert both("escalations_total", "agent", "permission") == ({"teller pay": 1}, {})
    assert both("requests_opened_total", "agent", "kind") == ({"teller approval": 1}, {})
    assert both("requests_closed_total", "agent", "status") == ({}, {"teller approved": 1})
    assert both("request_seconds_count", "kind") == ({}, {"approval": 1})
    assert both("tokens_total", "model", "type") == (
        {
            "openai-chat:front input": 40,
            "openai-chat:front output": 20,
            "openai-chat:teller input": 10,
            "openai-chat:teller output": 5,
        },
        {
            "openai-chat:front input": 10,
            "openai-chat:front output": 5,
            "openai-chat:teller input": 10,
            "openai-chat:teller output": 5,
        },
    )
    assert both("cost_dollars_total", "agent") == ({"front": pytest.approx(0.08)}, {"front": pytest.approx(0.02)})
    assert watched.after.total("temporal_workflow_task_replay_latency_seconds_count", workflow_type="retinue.agent")


def test_latency_leaves_out_whatever_waited_for_a_person(watched):
    assert counted(watched.before, "call_seconds_count", "kind")["topic"] == 2
    assert counted(watched.after, "call_seconds_count", "kind") == {}
    assert counted(watched.after, "turn_seconds_count", "agent") == {}


def test_one_endpoint_on_loopback_has_the_sdks_metrics_too(watched):
    assert watched.url.startswith("http://127.0.0.1:")
    assert watched.after.total("temporal_activity_execution_latency_seconds_count", activity_type="retinue.plan") == 2
    assert watched.after.total("temporal_workflow_completed_total", workflow_type="retinue.request") == 1
    assert watched.after.total("temporal_worker_task_slots_available") > 0


def test_log_lines_carry_ids(watched):
    session, teller = watched.session, f"{watched.session}/teller-1"
    events = [line for line in watched.lines if "event" in line and line["turn"] == 1]
    assert Counter(line["event"] for line in events) == {
        "turn": 2,
        "call": 8,
        "delegation": 1,
        "request_opened": 1,
        "request": 1,
    }
    assert {(line["session"], line["workflow_id"], line.get("parent_id")) for line in events} == {
        (session, session, None),
        (session, teller, session),
        (session, f"{teller}/request-1", teller),
    }
    [own] = [line for line in watched.lines if line["logger"] == "bank"]
    assert (own["session"], own["workflow_id"], own["parent_id"], own["call"]) == (session, teller, session, "c1")


def test_nothing_that_was_said_is_in_logs_metrics_or_traces(watched, collector):
    assert any("ConnectionError" in line["message"] for line in watched.lines)
    assert SECRET not in json.dumps(watched.lines) + watched.before.text + watched.after.text
    assert b"invoke_agent" in collector.raw
    assert SECRET.encode() not in collector.raw


def test_each_turn_is_one_trace_across_workers(watched, collector):
    spans = {span.span_id: span for span in collector.spans}
    assert len(spans) == len(collector.spans)
    assert collector.services == {"retinue", "tellers"}

    def path(span):
        if not span.parent_span_id:
            return span.name
        parent = spans[span.parent_span_id]
        assert parent.trace_id == span.trace_id
        assert parent.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= parent.end_time_unix_nano
        return f"{path(parent)} > {span.name}"

    first = [span for span in spans.values() if attributes(span)["retinue.turn"] == 1]
    root = "invoke_agent front"
    teller = f"{root} > execute_tool teller > invoke_agent teller"
    assert Counter(map(path, first)) == {
        root: 1,
        f"{root} > chat front": 3,
        f"{root} > execute_tool polish": 1,
        f"{root} > execute_tool polish > chat front": 1,
        f"{root} > execute_tool routine": 1,
        f"{root} > execute_tool routine > execute_tool look": 1,
        f"{root} > execute_tool routine > execute_tool prompt_model": 1,
        f"{root} > execute_tool routine > execute_tool prompt_model > chat front": 1,
        f"{root} > execute_tool (unknown)": 1,
        f"{root} > execute_tool break_down": 1,
        f"{root} > execute_tool teller": 1,
        teller: 1,
        f"{teller} > chat teller": 2,
        f"{teller} > execute_tool wipe": 1,
        f"{teller} > execute_tool pay": 1,
        f"{teller} > execute_tool pay > approval pay": 1,
    }
    assert len({span.trace_id for span in spans.values()}) == 2

    named = {span.name: span for span in first}
    assert attributes(named["execute_tool wipe"])["error.type"] == "denied"
    assert attributes(named["chat teller"]).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "openai"),
        ("gen_ai.request.model", "teller"),
        ("gen_ai.conversation.id", watched.session),
        ("gen_ai.usage.input_tokens", 10),
    }
    [own], paid = [line for line in watched.lines if line["logger"] == "bank"], named["execute_tool pay"]
    assert (own["trace_id"], own["message"]) == (paid.trace_id.hex(), f"Paying under span {paid.span_id.hex()}")


@pytest.fixture
def metrics():
    with Metrics(0, registry=CollectorRegistry()) as served:
        served.scrape = lambda: Scrape(httpx.get(served.url, trust_env=False).text)
        yield served


async def test_in_your_own_worker_a_made_up_agent_makes_no_series(metrics, temporal_server, retinue, write_project):
    temporal = await temporalio.client.Client.connect(temporal_server.address, runtime=metrics.runtime)
    agents = await retinue(write_project("agents: {front: {}}"), temporal=temporal)
    agents.model.script("front", Raw(401, {"error": {"message": "No."}}))
    for agent in ("made-up-1", "made-up-2", None):
        assert (await agents.run("Hello", agent=agent)).status == "failed"
    scrape = metrics.scrape()
    assert counted(scrape, "turns_total", "agent", "status") == {"(unknown) denied": 2, "front error": 1}
    assert counted(scrape, "model_calls_total", "agent", "status") == {"front error": 1}
    assert scrape.total("temporal_activity_execution_latency_seconds_count") == 3
    assert "made-up" not in scrape.text


async def test_approval_within_authority_is_no_escalation_and_a_replayer_counts_nothing(metrics, bank):
    rules = BANK.replace("[notes.write]", "[notes.write, pay]").replace(
        "[finance]}\n", '[finance], also_when: "true"}\n', 1
    )
    agents = await bank(call("pay", amount=1), agents=rules)
    turn = await agents.run("Pay")
    await agents.reject_as("fay", turn.requests[0])
    await agents.wait(turn.session)
    for history in await histories(agents.temporal, turn.session):
        await Replayer(workflows=[], plugins=[RetinuePlugin()]).replay_workflow(history)
    scrape = metrics.scrape()
    assert counted(scrape, "requests_closed_total", "kind", "status") == {"approval rejected": 1}
    assert counted(scrape, "turns_total", "status") == {"ok": 1}
    assert counted(scrape, "escalations_total", "agent") == {}


async def test_watching_adds_no_history_and_a_broken_observer_harms_no_turn(bank, caplog):
    class Broken(Observer):
        def observe(self, seen):
            raise RuntimeError("out of order")

    async def commands():
        turn = await agents.run("Note it")
        assert turn.reply == "noted it"
        events = [event for history in await histories(agents.temporal, turn.session) for event in history.events]
        kinds = Counter(event.WhichOneof("attributes") for event in events)
        return {kind: count for kind, count in kinds.items() if not kind.startswith("workflow_task")}

    agents = await bank(call("note", text="it"))
    unwatched = await commands()
    with Broken(), Tracing(spans := InMemorySpanExporter()):
        assert await commands() == unwatched
    assert "out of order" in caplog.text
    assert len(spans.get_finished_spans()) == 8


async def test_a_sampler_keeps_or_drops_whole_traces(bank, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    agents = await bank("Done")
    for ratio, expected in (("0", 0), ("1", 6)):
        monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", ratio)
        with Tracing(spans := InMemorySpanExporter()):
            await agents.run("Hello")
        assert len(spans.get_finished_spans()) == expected


async def test_text_lines_name_the_session_and_stay_text(bank, caplog):
    caplog.set_level(logging.INFO, "retinue")
    caplog.handler.setFormatter(TextFormatter())
    session = (await (await bank("Done")).run("Hello")).session
    logging.getLogger("bank").warning("\x1b[2J")
    teller, front, _, escape = caplog.text.splitlines()[-4:]
    assert " INFO teller took a turn: ok in " in teller
    assert teller.endswith(f"[session={session} turn=1 workflow_id={session}/teller-1 parent_id={session}]")
    assert " INFO front delegated to teller: ok in " in front
    assert escape.endswith(r"WARNING \x1b[2J")


async def test_lines_of_your_own_activity_carry_ids(retinue, write_project, caplog):
    @activity.defn
    async def ship() -> None:
        logging.getLogger("depot").warning("Shipping")

    caplog.handler.setFormatter(JsonFormatter())
    file = write_project("agents: {front: {tools: [{activity: ship, description: Ship it.}]}}")
    agents = await retinue(file, activities=[ship])
    agents.model.script("front", call("ship"))
    session = (await agents.run("Ship")).session
    [line] = [json.loads(each) for each in caplog.text.splitlines() if "Shipping" in each]
    assert (line["session"], line["workflow_id"]) == (session, session)


@pytest.mark.parametrize("listen", ["", "localhost", "70000", "127.0.0.1:", "-1", "²"])
def test_a_malformed_address_is_explained(listen):
    with pytest.raises(RetinueError, match="Give PORT or HOST:PORT"):
        Metrics(listen, registry=CollectorRegistry())


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RetinueError, match=r"in use.*Choose another"):
        Metrics(taken.getsockname()[1], registry=CollectorRegistry())
