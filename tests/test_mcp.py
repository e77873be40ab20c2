"""MCP servers as real processes, on stdio and HTTP."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from support import until

from retinue.activities.mcp_servers import McpServers
from retinue.core import McpServer, RetinueError, ToolError

SCRIPT = [sys.executable, "-S", str(Path(__file__).with_name("mcp_server.py"))]
SECRET = 'tok-"9f8e7d6c5b4a'


def stdio(*more, env=("MCP_TOKEN",)):
    return McpServer(command=[*SCRIPT, "stdio", *more], env=list(env))


def http(port, path="/mcp"):
    return McpServer(url=f"http://127.0.0.1:{port}{path}", headers={"Authorization": "MCP_HEADER"})


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("MCP_TOKEN", SECRET)
    monkeypatch.setenv("MCP_HEADER", f"Bearer {SECRET}\n")


@pytest.fixture
async def servers(tmp_path):
    servers = McpServers(tmp_path)
    yield servers
    await servers.close()


@pytest.fixture
def listen(tmp_path):
    """Starts an HTTP server and gives its port. On a port that it has used, it replaces that server."""
    started = {}

    def start(port=0):
        if port:
            stop(port)
        process = subprocess.Popen([*SCRIPT, str(port)], cwd=tmp_path, stdout=subprocess.PIPE)
        port = int(process.stdout.readline())
        started[port] = process
        return port

    def stop(port):
        with started.pop(port) as process:
            process.kill()

    start.stop = stop
    yield start
    for port in list(started):
        stop(port)


@pytest.fixture(params=["stdio", "http"])
def server(request, listen):
    return stdio() if request.param == "stdio" else http(listen())


@pytest.fixture
def call(servers, server):
    return lambda tool, text="", timeout=20: servers.call("shop", server, tool, {"text": text}, timeout)


def revive(server, listen):
    """Nobody but its operator restarts an HTTP server."""
    if server.url:
        listen(int(server.url.split(":")[2].removesuffix("/mcp")))


def test_the_sdk_is_not_imported_until_a_server_is_needed():
    code = "import sys, retinue.activities.mcp_servers; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_a_tool_on_page_two_is_found(servers, server):
    late = (await servers.describe("shop", server))["late"]
    assert late.description == "The late tool."
    assert late.parameters["properties"] == {"text": {"type": "string"}}


@pytest.mark.parametrize("fault", ["stuck", "endless"])
async def test_a_listing_that_never_ends_stops(servers, fault):
    assert "echo" in await servers.describe("shop", stdio(fault))


async def test_results_are_text_or_structured_data(call):
    assert await call("echo", "blåbær") == "blåbær"
    assert await call("structured") == {"total": 42}
    assert await call("picture") == "[image/png is not text and was left out]"


async def test_only_a_refusal_or_the_tools_own_error_counts_as_nothing_done(call):
    with pytest.raises(ToolError, match="No such order"):
        await call("fail")
    with pytest.raises(ToolError, match="Bad arguments"):
        await call("refuse")
    with pytest.raises(RetinueError, match="Broke halfway"):
        await call("crash")


@pytest.mark.parametrize(
    ("status", "raised"), [(403, ToolError), (429, ToolError), (202, RetinueError), (502, RetinueError)]
)
async def test_an_http_status_is_a_refusal_or_leaves_the_call_in_doubt(servers, listen, status, raised):
    with pytest.raises(raised, match=str(status)):
        await servers.call("shop", http(listen()), "status", {"text": status}, 20)


async def test_a_death_in_mid_call_is_in_doubt_and_the_next_call_reconnects(call, server, listen, tmp_path):
    with pytest.raises(RetinueError, match="failed during die"):
        await call("die")
    revive(server, listen)
    assert await call("echo", "back") == "back"
    assert lines(tmp_path / "calls.txt") == ["die", "echo"]


async def test_a_death_while_idle_puts_no_call_in_doubt(call, server, listen, tmp_path):
    os.kill(int(await call("pid")), signal.SIGKILL)
    revive(server, listen)
    assert await asyncio.gather(call("echo", "a"), call("echo", "b")) == ["a", "b"]
    assert lines(tmp_path / "calls.txt") == ["pid", "echo", "echo"]


async def test_an_http_server_that_stays_down_did_nothing(servers, listen):
    port = listen()
    await servers.describe("shop", http(port))
    listen.stop(port)
    with pytest.raises(ToolError, match=r"Cannot reach the MCP server shop: .*ConnectError"):
        await servers.call("shop", http(port), "echo", {}, 20)


async def test_a_call_that_hangs_ends_at_its_deadline_and_spares_the_others(call, tmp_path):
    await call("echo")
    hung, slow = await asyncio.gather(call("sleep", "60", 0.4), call("sleep", "0.6"), return_exceptions=True)
    assert isinstance(hung, TimeoutError) and slow == "woke"
    assert await call("echo", "next") == "next"
    assert lines(tmp_path / "calls.txt").count("sleep") == 2


async def test_a_frozen_server_is_sent_no_call_and_is_replaced(servers, tmp_path):
    pid = int(await servers.call("shop", stdio(), "pid", {}, 20))
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(ToolError, match="not sent"):
        await servers.call("shop", stdio(), "echo", {}, 0.1)
    os.kill(pid, signal.SIGCONT)
    assert int(await servers.call("shop", stdio(), "pid", {}, 20)) != pid
    assert lines(tmp_path / "calls.txt") == ["pid", "pid"]


async def test_calls_at_once_share_one_server_and_survive_a_cancelled_one(call):
    first = asyncio.create_task(call("sleep", "60"))
    others = asyncio.gather(*(call("echo", str(n)) for n in range(20)), call("pid"), call("pid"))
    await asyncio.sleep(0.01)
    first.cancel()
    *echoes, one, two = await others
    assert echoes == [str(n) for n in range(20)] and one == two


async def test_a_changed_definition_gets_a_new_server_after_running_calls_end(servers, tmp_path):
    old = int(await servers.call("shop", stdio("old"), "pid", {}, 20))
    running = asyncio.create_task(servers.call("shop", stdio("old"), "sleep", {"text": "0.3"}, 20))
    await until(lambda: "sleep" in lines(tmp_path / "calls.txt"))
    assert await servers.call("shop", stdio("new"), "search", {}, 20) == "search on new"
    assert await running == "woke"
    await until(lambda: gone(old))


async def test_close_ends_the_programs(servers):
    pid = int(await servers.call("shop", stdio(), "pid", {}, 20))
    await servers.close()
    assert gone(pid)


async def test_close_does_not_wait_for_a_server_that_is_still_starting(tmp_path):
    servers = McpServers(tmp_path, connect_timeout=3600)
    mute = McpServer(command=["sh", "-c", "echo $$ > pid; cat > /dev/null"])
    with pytest.raises(ToolError, match="not sent"):
        await servers.call("shop", mute, "echo", {}, 0.05)
    await until(lambda: lines(tmp_path / "pid"))
    await servers.close()
    assert gone(int(lines(tmp_path / "pid")[0]))


async def test_a_program_gets_only_path_and_the_variables_named_for_it(servers, monkeypatch):
    for name in ("HOME", "USER", "SHELL", "OTHER_SECRET"):
        monkeypatch.setenv(name, "/somewhere")
    for named in (["MCP_TOKEN"], ["HOME"]):
        seen = await servers.call("shop", stdio(env=named), "environment", {}, 20)
        # Python and macOS set these in the program itself.
        assert set(seen.split()) - {"LC_CTYPE", "__CF_USER_TEXT_ENCODING"} == {"PATH", *named}


async def test_secrets_are_masked_in_everything_that_comes_back(servers, server, call):
    assert await call("leak") == "The token is [private]."
    assert await call("leak", "data") == {"[private]": [{"token": "[private]"}]}
    assert (await servers.describe("shop", server))["leak"].description == "Uses [private]."
    for tool in ("fail", "refuse", "crash"):
        with pytest.raises((ToolError, RetinueError), match=r"\[private\]") as raised:
            await call(tool)
        assert SECRET not in "".join(traceback.format_exception(raised.value))


async def test_a_short_setting_is_not_masked(servers, monkeypatch):
    monkeypatch.setenv("MCP_DEBUG", "1")
    assert await servers.call("shop", stdio(env=["MCP_DEBUG"]), "echo", {"text": "1 left"}, 20) == "1 left"


async def test_a_header_does_not_follow_a_redirect_to_another_origin(servers, listen, tmp_path):
    first, second = listen(), listen()
    with pytest.raises(ToolError, match="not followed"):
        await servers.call("shop", http(first, f"/to/{second}"), "echo", {}, 20)
    assert set(lines(tmp_path / "tokens.txt")) == {f"{first} {SECRET}"}


@pytest.mark.parametrize(
    ("broken", "says"),
    [
        (McpServer(command=["no-such-program"]), "no program 'no-such-program'"),
        (McpServer(command=["false"]), "its program ended"),
        (stdio(env=["MCP_UNSET"]), "needs MCP_UNSET"),
        (McpServer(url="shop/mcp"), "UnsupportedProtocol"),
    ],
)
async def test_a_server_that_cannot_be_reached_is_a_clear_error(servers, broken, says):
    with pytest.raises(ToolError, match=says):
        await servers.describe("shop", broken)
    with pytest.raises(ToolError, match=says):
        await servers.call("shop", broken, "echo", {}, 20)


async def test_a_refused_token_names_the_status(servers, listen):
    with pytest.raises(ToolError, match="HTTP 401"):
        await servers.describe("shop", http(listen(), "/locked"))


async def test_a_mute_server_is_given_up_on_and_left_alone_for_a_while(tmp_path):
    servers = McpServers(tmp_path, connect_timeout=0.3, pause=0.5)
    mute = McpServer(command=["sh", "-c", "echo started >> starts; cat > /dev/null"])
    for wait, starts in ((0, 1), (0, 1), (0.5, 2)):
        await asyncio.sleep(wait)
        with pytest.raises(ToolError, match=r"no answer in 0\.3 s"):
            await servers.describe("shop", mute)
        assert len(lines(tmp_path / "starts")) == starts
    await servers.close()


async def test_a_server_made_with_the_sdk_speaks_the_newest_protocol(servers):
    import uvicorn
    from mcp.server import MCPServer

    made = MCPServer("shop", log_level="WARNING")

    @made.tool()
    def repeat(text: str, times: int) -> str:
        return text * times

    with socket.create_server(("127.0.0.1", 0)) as listening:
        web = uvicorn.Server(uvicorn.Config(made.streamable_http_app(), log_config=None))
        serving = asyncio.create_task(web.serve([listening]))
        server = http(listening.getsockname()[1])
        try:
            assert (await servers.describe("shop", server))["repeat"].parameters["required"] == [
                "text",
                "times",
            ]
            big = await servers.call("shop", server, "repeat", {"text": "ab", "times": 1_500_000}, 20)
            assert big == "ab" * 1_500_000
            with pytest.raises(ToolError, match="times"):
                await servers.call("shop", server, "repeat", {"text": "ab"}, 20)
        finally:
            await servers.close()
            web.should_exit = True
            await serving


@pytest.mark.skipif("MCP_EVERYTHING" not in os.environ, reason="Opt-in: see docs/mcp.md")
async def test_the_reference_server(servers):
    server = McpServer(command=[os.environ["MCP_EVERYTHING"], "stdio"], env=["MCP_TOKEN"])

    def call(tool, **arguments):
        return servers.call("everything", server, tool, arguments, 30)

    assert (await servers.describe("everything", server))["get-sum"].parameters["required"] == ["a", "b"]
    assert await call("echo", message="hei") == "Echo: hei"
    assert "temperature" in await call("get-structured-content", location="Chicago")
    assert "image/png is not text" in await call("get-tiny-image")
    environment = await call("get-env")
    assert '"MCP_TOKEN": "[private]"' in environment and '"HOME"' not in environment
    with pytest.raises(ToolError):
        await call("get-sum", a="one")
