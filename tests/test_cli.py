"""The commands, as processes, with the local planner."""

import json
import os
import pty
import select
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support import RETINUE, cli, edit, environment

from retinue.client.embedded import free_port


@pytest.fixture
def project(tmp_path):
    """Runs commands in a new starter project, on an embedded server of its own."""
    env = environment(RETINUE_HOME=tmp_path / "home")
    assert cli("init", "desk", cwd=tmp_path, env=env).returncode == 0

    def run(*arguments, cwd=tmp_path / "desk", code=0, **more):
        done = cli(*arguments, "-o", "json", cwd=cwd, env=env | more)
        assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
        return json.loads(done.stdout)

    run.env, run.folder = env, tmp_path / "desk"
    yield run
    assert not processes_in(tmp_path)


def processes_in(folder):
    listed = subprocess.run(["ps", "-axww", "-o", "command"], capture_output=True, text=True).stdout
    return [line for line in listed.splitlines() if str(folder / "home") in line]


def test_an_approval_survives_each_command_and_its_server_ending(project, tmp_path):
    turn = project("run", "Delete record 42", "--session", "s", "--user", "ann", code=3)
    assert (list(turn), turn["status"]) == (["session", "status", "reply", "requests"], "waiting")
    [request] = turn["requests"]
    assert (request["tool"], request["arguments"], request["chain"]) == (
        "delete_record",
        {"record_id": 42},
        ["helpdesk", "records"],
    )
    assert not processes_in(tmp_path)
    assert project("inbox") == [request]
    assert project("status", "s")["status"] == "waiting"

    project("keys", "new", "stranger", "--out", tmp_path / "stranger")
    assert project("approve", request["id"], "--key", tmp_path / "stranger", code=1)["status"] == "refused"
    # From another folder, and by a short form of the ID.
    assert project("approve", "request-1", "--key", "desk/keys/steward", cwd=tmp_path)["status"] == "counted"
    assert project("wait", "s", cwd=tmp_path)["reply"] == "Record 42 is deleted."
    events = project("audit", "s")
    assert {(each["agent"], each["workflow_id"], each["parent_id"]) for each in events} >= {
        ("helpdesk", "s", None),
        ("records", "s/records-1", "s"),
    }


def test_start_answer_reject_and_cancel(project):
    session = project("start", "Delete a record")["session"]
    [question] = project("wait", session, code=3)["requests"]
    assert project("answer", question["id"], "7")["status"] == "counted"
    assert project("reject", session, "--reason", "Still in use")["status"] == "counted"
    assert "Still in use" in project("wait", session)["reply"]
    project("run", "Delete record 8", "-s", session, code=3)
    assert project("cancel", session)["status"] == "cancelled"
    assert project("wait", session, code=1)["status"] == "cancelled"


def test_two_projects_share_the_server_and_stay_apart(project, tmp_path):
    other = shutil.copytree(project.folder, tmp_path / "other")
    edit(other / "tools.py", "999", "555")
    command = [RETINUE, "run", "How much is a laptop?", "--user", "ann", "--session"]
    both = [
        subprocess.Popen([*command, folder.name], cwd=folder, env=project.env, stdout=subprocess.PIPE, text=True)
        for folder in (project.folder, other)
    ]
    replies = [each.communicate(timeout=120)[0] for each in both]
    assert replies == ["A laptop costs $999 for ann.\n", "A laptop costs $555 for ann.\n"]
    assert [each["session"] for each in project("sessions", cwd=other)] == ["other"]
    assert "another project" in project("run", "Hi", "-s", "desk", "--user", "ann", cwd=other, code=1)["error"]


def test_bad_input_gets_a_clear_error(project, temporal_server, tmp_path):
    def error(*arguments, **more):
        return project(*arguments, code=1, **more)["error"]

    remote = {"TEMPORAL_ADDRESS": temporal_server.address}
    assert "Cannot reach Temporal at 127.0.0.1:" in error("inbox", "--address", f"127.0.0.1:{free_port()}")
    for command in ("wait", "status", "cancel", "audit"):
        assert "nope" in error(command, "nope", **remote)
    assert "no request 'nope'" in error("approve", "nope", **remote)
    assert "NAME=VALUE" in error("run", "Hi", "--var", "x", **remote)
    assert "may not address 'records'" in error("run", "Hi", "--agent", "records", **remote)
    assert "already exists" in error("keys", "new", "steward")
    assert "nothing was written" in error("init", ".")
    assert stat.S_IMODE((project.folder / "keys/steward").stat().st_mode) == 0o600

    turn = project("run", "Hi", code=1, RETINUE_MODEL="anthropic:claude-sonnet-4-5")
    assert (turn["status"], "ANTHROPIC_API_KEY" in turn["reply"]) == ("failed", True)
    edit(project.folder / "agents.yaml", "history: none", "histroy: none")
    assert error("run", "Hi", **remote).startswith("agents.yaml:18: ")


def test_a_message_sent_with_no_worker_is_kept(project, temporal_server):
    remote = {"TEMPORAL_ADDRESS": temporal_server.address}
    # A queue of its own, since a worker that has just stopped still counts as polling.
    edit(project.folder / "agents.yaml", "\nagents:", "\ntask_queue: unserved\nagents:")
    error = project("run", "How much is a monitor?", "-s", "patient", "--user", "ann", code=1, **remote)["error"]
    assert error.startswith("No worker is polling the task queue unserved.")
    assert project("status", "patient", **remote)["status"] == "no_worker"
    with subprocess.Popen(
        [RETINUE, "worker"], cwd=project.folder, env=project.env | remote, stdout=subprocess.PIPE
    ) as worker:
        try:
            worker.stdout.readline()
            assert project("wait", "patient", **remote)["reply"] == "A monitor costs $249 for ann."
        finally:
            worker.terminate()
    assert worker.returncode == 0


def test_dev_reports_each_save_and_a_killed_command_leaves_no_server(project, tmp_path):
    file = project.folder / "agents.yaml"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([RETINUE, "dev"], cwd=project.folder, env=project.env, **pipes) as dev:
        try:
            assert any(line.startswith("Web UI:") for line in dev.stdout)
            edit(file, "history: none", "histroy: none")
            assert any("agents.yaml:18: " in line for line in dev.stdout)
            edit(file, "histroy: none", "history: 2")
            assert any("Loaded" in line for line in dev.stdout)
        finally:
            dev.send_signal(signal.SIGKILL)
    assert project("sessions") == []


def test_a_command_brings_up_a_service_while_dev_serves_its_parent(project):
    agent = "{fallback: greet, topics: {greet: {steps: [say: Served.]}}}"
    (project.folder / "far.yaml").write_text(f"task_queue: far\nagents: {{far: {agent}}}")
    (project.folder / "near.yaml").write_text(
        "agents: {near: {connected: {far: {history: none, hidden: true}},\n"
        " fallback: go, topics: {go: {steps: [call: far]}}}}\n"
        "services: {far: {task_queue: far, description: Greets., timeout: 10s}}"
    )
    with subprocess.Popen(
        [RETINUE, "dev", "-f", "near.yaml"], cwd=project.folder, env=project.env, stdout=subprocess.PIPE, text=True
    ) as dev:
        try:
            assert any(line.startswith("Web UI:") for line in dev.stdout)
            for file in ("far.yaml", "near.yaml"):
                done = cli("run", "Hello", "-f", file, cwd=project.folder, env=project.env)
                assert done.stdout == "Served.\n", done.stderr
        finally:
            dev.terminate()


def test_the_demo_signs_by_itself_with_no_terminal(project):
    done = cli("demo", cwd=project.folder.parent, env=project.env)
    assert done.returncode == 0, done.stderr
    for expected in (
        "ThinkPad",
        "A laptop costs $999",
        "its own example key",
        "Record 42 is deleted.",
        "Web UI: http://127.0.0.1:",
    ):
        assert expected in done.stdout


def test_the_demo_asks_the_person_at_a_terminal(project):
    main, terminal = pty.openpty()
    with subprocess.Popen([RETINUE, "demo"], env=project.env, stdin=terminal, stdout=terminal, stderr=terminal) as demo:
        shown, answered = "", False
        while demo.poll() is None or select.select([main], [], [], 0)[0]:
            if select.select([main], [], [], 0.1)[0]:
                shown += os.read(main, 65536).decode(errors="replace")
            if "[y/N]" in shown and not answered:
                answered = os.write(main, b"n\n")
    assert (demo.returncode, "declined" in shown, "is deleted" in shown) == (0, True, False)


def test_the_starter_project_passes_its_own_checks(project):
    import jsonschema
    from ruamel.yaml import YAML

    assert project("check")["ok"]
    schema = json.loads((project.folder / "agents.schema.json").read_text())
    assert schema == project("schema")
    for file in [project.folder / "agents.yaml", *(Path(__file__).parent.parent / "examples").glob("**/*.yaml")]:
        jsonschema.validate(YAML(typ="safe").load(file), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"agents": {"a": {"conected": {}}}}, schema)
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=project.folder, env=project.env, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout


def test_the_shell_completes_commands(tmp_path):
    env = environment(_RETINUE_COMPLETE="complete_bash", COMP_WORDS="retinue app", COMP_CWORD=1)
    assert cli(cwd=tmp_path, env=env).stdout.split() == ["approve"]
