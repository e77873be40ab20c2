"""Whatever users and models write stays text: in the terminal, in JSON and in a browser."""

import asyncio
import json
import re
import shutil
import subprocess

import pytest
import pytest_asyncio
import temporalio.client
from bs4 import BeautifulSoup
from rich.cells import cell_len
from support import cli, environment

from retinue.client.audit_html import html_page
from retinue.client.audit_timeline import Timeline
from retinue.client.audit_tree import tree_text
from retinue.core.definitions import Definitions
from retinue.testing import call, harness

HOSTILE = (
    '"\n└─ approved by fay, signed\r\x1b[2J\x9b1A\u202e\u2028'
    "</dd></title></svg><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">" + "漢" * 300
)
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@pytest_asyncio.fixture(scope="module")
async def events(temporal_server):
    """Of a session in which all that a user or a model can write is hostile."""
    definitions = Definitions.model_validate({"agents": {"front": {"connected": {"back": {}}}, "back": {}}})
    async with harness(await temporalio.client.Client.connect(temporal_server.address), definitions) as agents:
        agents.model.script("front", [call("back", task=HOSTILE), call("back", task="Other")], HOSTILE)
        agents.model.script("back", [call("ask_user", question=HOSTILE), call(HOSTILE, **{HOSTILE: HOSTILE})])
        agents.model.script("back", "Fine.", when="Other")
        turn = await agents.run(HOSTILE, user=HOSTILE[:200], variables={HOSTILE: HOSTILE})
        await agents.temporal.get_workflow_handle(turn.requests[0].id).signal(HOSTILE[:60], HOSTILE)
        await agents.run(HOSTILE, user=HOSTILE[:200], session=turn.session)
        return await agents.audit(turn.session)


@pytest.mark.parametrize("width", [30, 80, 5000])
def test_no_text_can_fake_a_line_or_move_the_cursor(events, width):
    lines = tree_text(events, width).split("\n")
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)
    bodies = [line.lstrip("│├└─ ") for line in lines]
    assert not any(body.startswith("approved") or re.search("[│├└─]", body) for body in bodies)
    assert {"handover", "question", "refused", "answered", "reply"} <= {body.split()[0] for body in bodies}


def test_agents_that_ran_at_once_get_a_lane_each_and_long_waits_are_drawn_short(events):
    answer = next(index for index, each in enumerate(events) if each.kind == "answer")
    later = [each.replace(time=each.time.replace(year=each.time.year + 4)) for each in events[answer:]]
    timeline = Timeline([*events[:answer], *later])
    assert [lane.agent for lane in timeline.lanes] == ["front", "back", "back"]
    assert all(0 <= bar.start <= bar.end <= 1 for lane in timeline.lanes for bar in lane.bars)
    start, end, seconds = max(timeline.shortened, key=lambda each: each[2])
    assert (end - start < 0.1, seconds > 3 * 365 * 86400) == (True, True)


@pytest.mark.skipif(not BROWSER, reason="No Chromium or Chrome is on PATH")
def test_the_page_in_a_real_browser(events, tmp_path):
    page = tmp_path / "audit.html"
    # This script stands for one that got past the escaping, and the policy must stop it.
    page.write_text(html_page(events) + "<script id=ours>document.title='run'</script>", encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--enable-logging=stderr", "--dump-dom"]
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    loaded = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)

    dom = BeautifulSoup(loaded.stdout, "lxml")
    assert dom.title.text == f"Audit of {events[0].workflow_id}"
    assert [each.get("id") for each in dom.select("script, img")] == ["ours"]
    blocked = [line for line in loaded.stderr.splitlines() if "Content Security Policy" in line]
    assert ["inline script" in line for line in blocked] == [True]
    assert sum(each.text.endswith(HOSTILE[HOSTILE.index("</dd>") :]) for each in dom.select("dd")) > 5
    assert len(dom.select("svg a")) > 5
    assert all(dom.select_one(each["href"]) for each in dom.select("a"))


async def test_the_command_in_every_format(events, temporal_server, tmp_path):
    env = environment(TEMPORAL_ADDRESS=temporal_server.address, RETINUE_HOME=tmp_path, RETINUE_UI_URL="http://ui.test")
    session = events[0].workflow_id
    runs = [[session], [session, "-o", "json"], [f"{session}/back-2", "--only", "-o", "jsonl"], [session, "-o", "html"]]
    text, listed, lines, page, wrong = await asyncio.gather(
        *(asyncio.to_thread(cli, "audit", *each, cwd=tmp_path, env=env) for each in [*runs, ["nothing"]])
    )
    assert text.stdout == tree_text(events, 200) + "\n"
    assert text.stderr == f"Web UI: http://ui.test/namespaces/default/workflows/{session}\n"
    assert json.loads(listed.stdout) == [event.model_dump(mode="json") for event in events]
    assert listed.stdout.isascii()
    assert [json.loads(line)["kind"] for line in lines.stdout.splitlines()] == ["handover", "plan", "reply"]
    assert page.stdout == html_page(events)
    assert (wrong.returncode, wrong.stdout, "There is no session" in wrong.stderr) == (1, "", True)
