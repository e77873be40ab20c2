"""`retinue eval`."""

import json
from pathlib import Path

import pytest
from support import cli, environment

from retinue.activities.project import Project
from retinue.client.evaluation import Case, evaluate, read_cases
from retinue.core.errors import RetinueError
from retinue.testing import ScriptedModel, call

AGENTS = """
    agents:
      desk:
        tools: [tools:delete_record]
        connected: {sales: , rain_a: , rain_b: }
      sales: {description: Quotes prices., examples: ["How much is a laptop?"]}
      rain_a: {description: Gives the weather forecast., examples: ["Will it snow?"]}
      rain_b: {description: Gives the weather forecast., examples: ["Will it snow?"]}
"""

TOOLS = '''
    @tool
    def delete_record(record_id: int) -> str:
        """Delete a customer record."""
        effect(record_id)
'''

CASES = """message,expected
Delete record 4,delete_record
Delete a record,delete_record
How much is a laptop?,sales
Will it snow?,rain_a
Who painted the Mona Lisa?,sales
Who wrote Hamlet?,
How much is a phone?,
"""


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RETINUE_MODEL", raising=False)

    def read(content):
        Path("cases.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cases(Path("cases.csv"))

    return read


@pytest.mark.parametrize(
    "content",
    [
        'message,expected\n"Hi, så; då",a\nBye,\n',
        '\ufeffMessage ; EXPECTED\r\n"Hi, så; då"; a \r\n;\r\n\r\nBye;',
        "id\texpected\tmessage\n1\ta\tHi, så; då\n2\t\tBye\n",
        'sep=,\rMy cases,,\r\rmessage,expected,\r"Hi, så; då",a,,\rmessage,expected\rBye\r',
    ],
)
def test_csv_as_spreadsheets_save_it(cases, content):
    assert [(case.message, case.expected) for case in cases(content)] == [("Hi, så; då", "a"), ("Bye", "")]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "needs a header row"),
        ("text,label\nHi,a\n", "needs a header row"),
        ("message,expected\n", "has no cases"),
        ("message,expected,Expected\n", "cases.csv:1: Two columns"),
        ('message,expected\n"two\nlines",a\nHi, you,a\n', "cases.csv:4: .*more cells"),
        ('message,expected\nHi,a\n"open,a\nBye,\n', "cases.csv:3: .*quotation marks"),
        ("message,expected\n,a\n", "cases.csv:2: .*no message"),
        ("message,expected\nså,a\n".encode("cp1252"), "cases.csv:2: This is not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(cases, content, why):
    with pytest.raises(RetinueError, match=why):
        cases(content)


async def test_unknown_names_are_errors(cases, write_project):
    project = Project(write_project(AGENTS, TOOLS))
    with pytest.raises(RetinueError, match=r"cases\.csv:3: .*'sale'\. Did you mean 'sales'\?"):
        await evaluate(project, cases("message,expected\nHi,\nHi,sale\n"))
    with pytest.raises(RetinueError, match="no agent 'dsk'"):
        await evaluate(project, cases(CASES), "dsk")


async def test_a_language_model_takes_one_step_and_nothing_runs(cases, write_project, ledger):
    with ScriptedModel() as model:
        model.script("desk", call("delete_record", record_id=4), when="record")
        model.script("desk", "I do not know.", when="Hamlet")
        project = Project(write_project(AGENTS, TOOLS), stand_in=model.for_agent)
        labelled = [("Drop record 4", "delete_record"), ("A record price?", "sales"), ("Hamlet?", "")]
        scores = await evaluate(project, [Case("", *each) for each in labelled])
    assert (scores.accuracy, scores.out_of_scope_recall, ledger()) == (0.5, 1, [])


def test_the_command_scores_and_gates(cases, write_project, ledger, tmp_path):
    write_project(AGENTS, TOOLS)
    cases(CASES)
    place = {"cwd": tmp_path, "env": environment(RETINUE_HOME=tmp_path / "home")}
    passed = cli("eval", "cases.csv", "-o", "json", "--min-accuracy", "0.6", **place)
    assert passed.returncode == 0, passed.stderr
    scores = json.loads(passed.stdout)
    assert (scores["accuracy"], scores["out_of_scope_recall"], scores["shortlist_recall"]) == (0.6, 0.5, 1)
    assert {(each["expected"], " ".join(sorted(each["chosen"].split()))) for each in scores["confused"]} == {
        ("rain_a", "or rain_a rain_b"),
        ("sales", "(nothing)"),
        ("(nothing)", "sales"),
    }
    failed = cli("eval", "cases.csv", "--min-accuracy", "0.61", **place)
    assert (failed.returncode, "sales → (nothing)" in failed.stdout, ledger()) == (1, True, [])
