"""Knowledge through the gate, and citations on their way to the user."""

import json

import pytest
from support import cli, edit, environment

from retinue.testing import call

AGENTS = """
    agents:
      front:
        connected: {middle: }
      middle:
        description: Answers questions about leave, holidays and parking.
        connected: {library: }
      library:
        description: Knows the handbook, with its rules on leave, holidays and parking.
        permissions: [handbook.read]
        grants: {handbook.read: [front, middle]}
        knowledge:
          handbook: {folder: handbook, permission: handbook.read}
"""
PASSAGE = "Every employee gets 28 days of paid holiday a year."


@pytest.fixture
def file(write_project, tmp_path):
    (tmp_path / "handbook").mkdir()
    (tmp_path / "handbook/leave.md").write_text(f"# Holidays\n\n{PASSAGE}\n")
    (tmp_path / "handbook/parking.txt").write_text("Visitors park in the north garage.\n")
    return write_project(AGENTS)


async def test_citations_climb_as_data_and_a_source_can_need_a_permission(retinue, file):
    agents = await retinue(file)
    agents.model.script("front", call("middle", task="Look"), "Plenty.")
    agents.model.script("middle", call("library", task="Look"), "Enough.")
    agents.model.script("library", call("handbook", query="How many days of holiday?"), "Found.")
    turn = await agents.run("Holidays?")
    cited = turn.citations[0]
    assert (turn.reply, cited.knowledge, cited.source, cited.location) == (
        "Plenty.",
        "handbook",
        "leave.md",
        "Holidays",
    )
    assert PASSAGE in cited.text

    edit(file, "[front, middle]", "[middle]")
    agents.model.prompts.clear()
    assert (await agents.run("Holidays?")).citations == []
    assert ("Denied" in agents.model.seen_by("library"), PASSAGE in agents.model.seen_by("library")) == (True, False)


async def test_the_local_planner_answers_with_the_cited_passage(retinue, file):
    turn = await (await retinue(file, scripted=False)).run("How many days of holiday do I get?")
    assert (PASSAGE in turn.reply, turn.citations[0].source) == (True, "leave.md")


def test_index_reads_only_what_changed_and_names_what_it_skipped(file, tmp_path):
    env = environment(RETINUE_HOME=tmp_path / "home")
    (tmp_path / "handbook/broken.pdf").write_text("This is no PDF.")
    first = cli("index", cwd=tmp_path, env=env)
    assert ("2 added" in first.stdout, "Skipped handbook/broken.pdf" in first.stderr) == (True, True)
    edit(tmp_path / "handbook/leave.md", "28", "30")
    second = json.loads(cli("index", "-o", "json", cwd=tmp_path, env=env).stdout)["handbook"]
    assert (second["added"], second["changed"], second["unchanged"]) == (0, 1, 1)
