"""What can be checked of docker/ with no Docker engine."""

import asyncio
import contextlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
from monitoring import worker, write_bank
from ruamel.yaml import YAML
from support import edit, environment, until

from retinue.client import Client
from retinue.client.embedded import temporal_binary
from retinue.testing import Raw, ScriptedModel
from retinue.worker import GRACE

ROOT = Path(__file__).parent.parent
DOCKER = ROOT / "docker"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH. docs/deployment.md says where to get it.")


def instructions(keyword):
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def read(name):
    return YAML(typ="safe").load(DOCKER / name)


def compose(**variables):
    command = [program("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, cwd=DOCKER, env=variables, capture_output=True, text=True)


def test_compose_pins_versions_keeps_to_loopback_and_lets_workers_drain(tmp_path):
    done = compose(POSTGRES_PASSWORD="p", GRAFANA_PASSWORD="g", RETINUE_PROJECT=str(tmp_path), WORKERS="3")
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    images = [each["image"] for each in services.values() if "image" in each] + instructions("FROM")
    assert all(re.search(r":v?\d+\.\d+", image) for image in images)
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    mounts = [mount for each in services.values() for mount in each.get("volumes", []) if mount["type"] == "bind"]
    assert all(Path(mount["source"]).is_dir() and mount["read_only"] for mount in mounts)

    served, image = services["worker"], dict(each.split("=", 1) for each in instructions("ENV"))
    assert served["deploy"]["replicas"] == 3
    assert int(served["stop_grace_period"].removesuffix("s")) > GRACE.total_seconds()
    assert [each["target"] for each in served["volumes"] if each["type"] == "volume"] == [image["RETINUE_HOME"]]
    assert image["TEMPORAL_ADDRESS"] == services["namespace"]["environment"]["TEMPORAL_ADDRESS"]
    [found] = read("prometheus/prometheus.yml")["scrape_configs"][0]["dns_sd_configs"]
    assert (found["names"], f"0.0.0.0:{found['port']}") == (["worker"], image["RETINUE_METRICS"])
    assert instructions("USER") == ["10001:10001"]


def test_compose_has_no_default_password(tmp_path):
    assert "Set POSTGRES_PASSWORD" in compose(GRAFANA_PASSWORD="g", RETINUE_PROJECT=str(tmp_path)).stderr
    assert "Set GRAFANA_PASSWORD" in compose(POSTGRES_PASSWORD="p", RETINUE_PROJECT=str(tmp_path)).stderr


def test_promtool_accepts_the_configuration_and_its_rules():
    command = [program("promtool"), "check", "config", DOCKER / "prometheus" / "prometheus.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{len(alerts())} rules found" in done.stdout


async def test_the_namespace_script_can_run_at_every_start(temporal_server):
    binary = await temporal_binary()
    env = environment(TEMPORAL_ADDRESS=temporal_server.address, TEMPORAL_NAMESPACE="composed", RETENTION="30d")
    env["PATH"] = f"{Path(binary).parent}:{env['PATH']}"
    for _ in range(2):
        subprocess.run(["sh", DOCKER / "temporal" / "namespace.sh"], env=env, check=True)
    described = subprocess.check_output([binary, "operator", "namespace", "describe", "-o", "json"], env=env)
    assert json.loads(described)["config"]["workflowExecutionRetentionTtl"] == f"{30 * 86400}s"


def context_files():
    return [line[1:] for line in (DOCKER / "Dockerfile.dockerignore").read_text().splitlines() if line.startswith("!")]


def test_the_build_context_has_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {name.split(".")[1] for name in packages if "." in name} <= set(context_files())


@pytest.mark.skipif(
    not os.environ.get("RETINUE_TEST_IMAGE"), reason="It installs everything. Set RETINUE_TEST_IMAGE=1."
)
@pytest.mark.timeout(900)
def test_the_images_install_commands_give_a_worker(tmp_path):
    (source := tmp_path / "src").mkdir()
    for name in context_files():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    for line in instructions("RUN")[:2]:
        moved = line.replace("/opt/retinue", f"{tmp_path}/venv").replace("/src", str(source))
        subprocess.run(re.sub("^python", sys.executable, moved), shell=True, check=True)
    shutil.rmtree(source)
    subprocess.run([tmp_path / "venv/bin/retinue", "init", "project"], cwd=tmp_path, check=True)
    code = "import retinue.worker, retinue.activities.metrics, retinue.activities.tracing"
    subprocess.run([tmp_path / "venv/bin/python", "-c", code], cwd=tmp_path, check=True)


def alerts():
    return {rule["alert"]: rule["expr"] for rule in read("prometheus/alerts.yml")["groups"][0]["rules"]}


@contextlib.asynccontextmanager
async def prometheus(folder):
    """With the shipped configuration, but quick, and on loopback. Gives a query function and the target."""
    config = read("prometheus/prometheus.yml")
    config |= {"global": {"scrape_interval": "250ms"}, "rule_files": [str(DOCKER / "prometheus" / "alerts.yml")]}
    del config["scrape_configs"][0]["dns_sd_configs"]
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        address, target = (f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other))
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = subprocess.Popen([program("prometheus"), *flags], cwd=folder)

    async def query(expression):
        assert process.poll() is None
        with contextlib.suppress(httpx.ConnectError):
            response = await http.get("/api/v1/query", params={"query": expression})
            if response.status_code != 503:
                assert response.is_success, f"{expression}: {response.text}"
                values = [float(each["value"][1]) for each in response.json()["data"]["result"]]
                return [value for value in values if math.isfinite(value)]

    try:
        async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as http:
            yield query, target
    finally:
        process.kill()
        process.wait()


async def test_every_panel_and_alert_gets_data_from_a_real_worker(temporal_server, temporal, tmp_path):
    async def work():
        turn = await client.run("Pay")
        await client.approve(turn.requests[0], tmp_path / "fay")
        await client.wait(turn.session)
        await client.run("Balance")
        await client.run("Fail")
        stuck = await temporal.start_workflow("unserved", id=f"{turn.session}-stuck", task_queue=client.task_queue)
        await until(lambda: failed(stuck))
        await stuck.terminate()

    async def failed(handle):
        events = (await handle.fetch_history()).events
        return any(each.HasField("workflow_task_failed_event_attributes") for each in events)

    image = {name: value for name, value in (each.split("=", 1) for each in instructions("ENV")) if name != "PATH"}
    start = json.loads(instructions("ENTRYPOINT")[0]) + json.loads(instructions("CMD")[0])
    assert start[0] == "retinue"
    with ScriptedModel() as model:
        client = Client(temporal, write_bank(tmp_path, model))
        model.script("front", Raw(400, {"error": {"message": "No."}}), when="Fail")
        async with prometheus(tmp_path) as (query, target):
            here = {
                "RETINUE_HOME": str(tmp_path),
                "RETINUE_METRICS": target,
                "TEMPORAL_ADDRESS": temporal_server.address,
            }
            async with worker(tmp_path, *start[1:], **image | here) as running:
                # A rate needs a scrape of each series before it rises.
                await work()
                await until(lambda: query("temporal_workflow_task_execution_failed_total"))
                await work()
                edit(tmp_path / "agents.yaml", "agents:", "agnets:")
                await until(lambda: query(alerts()["RetinueDefinitionsInvalid"]))

                panels = json.loads((DOCKER / "grafana/dashboards/retinue.json").read_text())["panels"]
                for expression in (each["expr"] for panel in panels for each in panel["targets"]):
                    values = await query(re.sub(r"\$__(rate_interval|range)", "5m", expression))
                    assert values and (any(values) or "slots" in expression), expression
                for name, expression in alerts().items():
                    assert name == "RetinueNoWorker" or await query(expression.rpartition(" > ")[0]), name
                assert {name for name, expression in alerts().items() if await query(expression)} == {
                    "RetinueDefinitionsInvalid",
                    "RetinueTurnsFailing",
                    "RetinueUnknownOutcome",
                    "RetinueWorkflowTasksFailing",
                }
                await asyncio.to_thread(running.stop)
            assert "turn" in [line.get("event") for line in running.lines]
            await until(lambda: query(alerts()["RetinueNoWorker"]))
