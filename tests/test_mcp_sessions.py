"""MCP tools in whole sessions: a real Temporal server, a real worker and real MCP servers."""

import json
import sys
from pathlib import Path

import pytest

from retinue.testing import call

SECRET = "tok-9f8e7d6c5b4a"
LONG = "x" * 69


@pytest.fixture
def start(retinue, write_project, monkeypatch):
    monkeypatch.setenv("MCP_TOKEN", SECRET)
    script = [sys.executable, "-S", str(Path(__file__).with_name("mcp_server.py")), "stdio"]
    servers = {name: {"command": [*script, name], "env": ["MCP_TOKEN"]} for name in ("shop", "wiki")}
    servers["down"] = {"command": ["no-such-program"]}

    def start(agents, **more):
        return retinue(write_project(json.dumps({"agents": agents, "mcp_servers": servers, **more})))

    return start


@pytest.fixture
def calls(tmp_path):
    """The calls that the servers have taken."""
    (tmp_path / "calls.txt").touch()
    return lambda: (tmp_path / "calls.txt").read_text().splitlines()


def allow(*choices):
    """Allows each `server/tool`. It is also the description, by which the model finds its mapped name."""
    servers = {}
    for choice, rules in (each if isinstance(each, tuple) else (each, {}) for each in choices):
        server, tool = choice.split("/")
        servers.setdefault(server, {})[tool] = {"description": choice, **rules}
    return servers


def use(*choices, **arguments):
    """A step that calls the choices by the names that the model was shown."""

    def step(prompt):
        names = {each["function"]["description"]: each["function"]["name"] for each in prompt.body["tools"]}
        return [call(names[choice], **arguments) for choice in choices]

    return step


def report(prompt):
    return "\n".join(prompt.results)


async def payloads(agents, session):
    return "".join(repr(event) for event in (await agents.temporal.get_workflow_handle(session).fetch_history()).events)


async def test_only_allowed_tools_are_offered_and_their_arguments_are_checked(start, calls):
    agents = await start({"desk": {"mcp": allow("shop/late", "shop/echo", "shop/absent", "down/search")}})
    steps = call("shop/die"), use("shop/echo", text=["no text"]), use("shop/late"), report
    agents.model.script("desk", *steps)
    turn = await agents.run("Go")
    assert turn.status == "replied" and "do not fit" in turn.reply and "late on shop" in turn.reply
    assert len([each for each in agents.model.prompts[0].tools if each != "ask_user"]) == 2
    assert calls() == ["late"]


async def test_names_that_collide_or_are_too_long_each_reach_their_own_tool(start):
    choices = ["shop/a.b", "shop/a_b", f"shop/{LONG}1", f"shop/{LONG}2", "shop/search", "wiki/search"]
    agents = await start({"desk": {"mcp": allow(*choices)}})
    agents.model.script("desk", use(*choices), report)
    turn = await agents.run("Go")
    assert turn.reply.splitlines() == [" on ".join(each.split("/")[::-1]) for each in choices]
    await agents.stop_worker()
    await agents.start_worker()
    await agents.run("Again")
    first, last = agents.model.prompts[0].tools, agents.model.prompts[-1].tools
    assert first == last and all(len(each) <= 64 and each.replace("_", "").isalnum() for each in first)


async def test_permissions_and_decisions_follow_the_server_and_the_original_name(start, calls):
    gated = {"permission": "shop.write"}
    tools = allow(("shop/a.b", gated), "shop/a_b", "shop/search", ("wiki/search", {"read_only": True}))
    agents = await start(
        {"desk": {"connected": {"clerk": None}}, "clerk": {"permissions": ["shop.write"], "mcp": tools}},
        approvals={"shop.write": {"by": ["ann"]}},
        approvers={"ann": {"key": "ann.pub"}},
    )
    agents.model.script("desk", call("clerk", task="Go"))
    agents.model.script("clerk", use("shop/a.b", "shop/a_b", "shop/search", "wiki/search"), report)
    turn = await agents.run("Go")
    [request] = turn.requests
    assert request.tool == "shop/a.b" and calls() == ["search"]
    await agents.approve_as("ann", request)
    reply = (await agents.wait(turn.session)).reply
    assert calls() == ["search", "a.b"]
    # The server marks every tool as read-only, which must not open it to the caller.
    assert "hold clerk.shop/a_b" in reply and "hold clerk.shop/search" in reply and "search on wiki" in reply


async def test_a_write_whose_server_dies_is_unknown_and_is_not_repeated(start, calls):
    agents = await start({"desk": {"mcp": allow("shop/die", "shop/echo")}})
    agents.model.script("desk", use("shop/die"), use("shop/die"), use("shop/echo", text="back"), report)
    turn = await agents.run("Go")
    assert [each.tool for each in turn.unknown] == ["shop/die"]
    assert "back" in turn.reply and calls() == ["die", "echo"]


async def test_a_write_that_hangs_is_unknown_and_its_server_is_replaced(start, calls):
    agents = await start({"desk": {"mcp": allow(("shop/sleep", {"timeout": "500ms"}), "shop/pid")}})
    agents.model.script("desk", use("shop/pid"), use("shop/sleep", text="60"), use("shop/pid"), report)
    turn = await agents.run("Go")
    before, _, after = agents.model.prompts[-1].results
    assert [each.tool for each in turn.unknown] == ["shop/sleep"]
    assert int(before) != int(after) and calls() == ["pid", "sleep", "pid"]


async def test_errors_and_structured_data_reach_the_model_and_history_but_no_secret_does(start):
    choices = ["shop/fail", "shop/structured", "shop/leak", "shop/refuse", "shop/crash"]
    tools = allow(*choices)
    tools["wiki"] = {"leak": None}  # Described by its server.
    agents = await start({"desk": {"mcp": tools}})
    agents.model.script("desk", use(*choices), "Done.")
    turn = await agents.run("Go")
    failed, structured, leaked, *_ = agents.model.prompts[-1].results
    assert "No such order" in failed and "error" in failed.lower()
    assert json.loads(structured) == {"total": 42} and leaked == "The token is [private]."
    assert [each.tool for each in turn.unknown] == ["shop/crash"]
    history = await payloads(agents, turn.session)
    assert any('"error' in line and "No such order" in line for line in history.replace("\\", "").splitlines())
    assert "Uses [private]." in agents.model.seen_by("desk") and "The token is [private]." in history
    assert SECRET not in history + agents.model.seen_by("desk")
