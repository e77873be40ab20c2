"""One connection to an MCP server, through the official SDK. Import this only when a server is needed."""

import asyncio
import logging
import os
import shutil
import sys
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context, ContextVar
from pathlib import Path
from typing import Any, cast

import httpx2
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.stdio import DEFAULT_INHERITED_ENV_VARS
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from ..core.definitions import McpServer
from ..core.errors import RetinueError, ToolError
from ..core.expressions import map_items
from ..core.privacy import Mask
from ..core.wire import Values, as_text

PAGES = 200
EVENT_BYTES = 64 << 20
SHORTEST_SECRET = 6
"""Masking a setting such as `1` or `true` would garble every result."""

# INVALID_REQUEST is absent: the SDK also uses it for a reply that it cannot read, when the tool may have run.
_REFUSING_CODES = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH)
_REFUSING_STATUSES = (307, 308, 401, 403, 404, 405, 413, 429)

_statuses: ContextVar[list[int]] = ContextVar("statuses")
"""The HTTP statuses that answered this task's requests. The SDK's errors leave them out."""

log = logging.getLogger("retinue")


class Connection:
    """Starts to connect at once, in a task of its own: the SDK must be closed by the task that opened it."""

    def __init__(self, name: str, server: McpServer, variables: dict[str, str], folder: Path, timeout: float) -> None:
        self.name, self.server, self.variables = name, server, variables
        self._mask = _mask(server, variables)
        self._session: ClientSession | None = None
        self._tools: dict[str, tuple[str, Values]] = {}
        self._failure = "the connection was closed"
        self._failed_at: float | None = None
        self._users = 0
        self._retired = False
        self._settled, self._unwanted = asyncio.Event(), asyncio.Event()
        self._limit = asyncio.timeout(timeout)
        self._task = asyncio.create_task(self._hold(folder, timeout), context=Context())

    @property
    def ended(self) -> bool:
        return self._task.done()

    def spent(self, pause: float) -> bool:
        """Whether to connect afresh. A failure to connect stands for `pause` seconds."""
        if self._failed_at is not None:
            return time.monotonic() - self._failed_at >= pause
        return self._retired or self.ended

    @contextmanager
    def in_use(self) -> Generator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._retired:
                self.retire()

    def retire(self) -> None:
        """Closes once the calls under way have ended, so that none of them is put in doubt."""
        self._retired = True
        if not self._users:
            self._unwanted.set()

    async def close(self) -> None:
        self._unwanted.set()
        await asyncio.sleep(0)  # Lets a task that has only just been made enter its time limit.
        if not self._settled.is_set() and not self._limit.expired():
            self._limit.reschedule(0)
        await asyncio.wait([self._task])

    async def tools(self) -> dict[str, tuple[str, Values]]:
        """Each tool's description and parameters. Raises ToolError if connecting fails."""
        await self._connected()
        return self._tools

    async def answers(self, deadline: float) -> bool:
        """Whether the server is still there. Raises ToolError if connecting fails or time runs out."""
        try:
            async with asyncio.timeout_at(deadline):
                alive = await _probe(await self._connected())
        except TimeoutError:
            if self._session:  # One that is still starting may yet serve the next call.
                self.retire()
            raise ToolError(f"The MCP server {self.name} did not answer in time, so the call was not sent.") from None
        if not alive:
            self.retire()
        return alive

    async def call(self, tool: str, arguments: Values, deadline: float) -> Any:
        session = await self._connected()
        statuses: list[int] = []
        token = _statuses.set(statuses)
        try:
            async with asyncio.timeout_at(deadline):
                # Not Client.call_tool, which can send a call a second time.
                result = await session.call_tool(tool, arguments)
        except TimeoutError:
            self.retire()
            raise TimeoutError(f"The MCP server {self.name} did not finish {tool} in time.") from None
        except Exception as error:
            why = self._explain(error, statuses)
            if _did_nothing(error, statuses):
                raise ToolError(f"The MCP server {self.name} did not take the call: {why}.") from None
            raise RetinueError(f"The MCP server {self.name} failed during {tool}: {why}.") from None
        finally:
            _statuses.reset(token)
        value = self._hide(_value(result))
        if result.is_error:
            raise ToolError(as_text(value) or f"{tool} failed and gave no reason.")
        return value

    async def _connected(self) -> ClientSession:
        await self._settled.wait()
        if self._session is None:
            raise ToolError(f"Cannot reach the MCP server {self.name}: {self._failure}.")
        return self._session

    async def _hold(self, folder: Path, timeout: float) -> None:
        statuses: list[int] = []
        _statuses.set(statuses)
        try:
            transport = self._stdio(folder) if self.server.command else self._http()
            # Checking a result against its schema could only turn a finished write into a failure.
            async with self._limit, Client(transport, cache=None, validate_tool_results=False) as client:
                self._tools = {
                    tool.name: (self._hide(tool.description or ""), self._hide(tool.input_schema))
                    for tool in await _listing(client.session)
                }
                self._limit.reschedule(None)
                self._session = client.session
                self._settled.set()
                await self._unwanted.wait()
        except Exception as error:
            late = self._limit.expired()
            self._failure = f"no answer in {timeout:g} s" if late else self._explain(error, statuses)
            if self._session is None:
                self._failed_at = time.monotonic()
            log.warning("The connection to the MCP server %s failed: %s.", self.name, self._failure)
        finally:
            self._settled.set()

    def _stdio(self, folder: Path) -> Any:
        command = self.server.command or []
        program = command[0]
        if not shutil.which(folder / program if os.path.dirname(program) else program):
            raise RetinueError(f"there is no program {program!r}. Install it, or mend `command`")
        if os.name == "posix":
            if "=" in program:
                raise RetinueError(f"the program's name {program!r} must not contain '='")
            # The SDK adds HOME, USER and more, and has no option to leave them out.
            unnamed = set(DEFAULT_INHERITED_ENV_VARS) - {"PATH", *self.variables}
            command = ["/usr/bin/env", *(f"-u{variable}" for variable in unnamed), "--", *command]
        start = StdioServerParameters(command=command[0], args=command[1:], env=self.variables, cwd=folder)
        return stdio_client(start, errlog=sys.__stderr__ or sys.stderr)

    @asynccontextmanager
    async def _http(self) -> AsyncGenerator[Any]:
        headers = {key: self.variables[variable].strip() for key, variable in self.server.headers.items()}
        async with (
            # Each call has its own deadline, and must not queue behind others for a socket.
            httpx2.AsyncClient(
                headers=headers,
                timeout=httpx2.Timeout(None, connect=10),
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [_note_status]},
            ) as http,
            # The SDK follows a redirect only within the origin, so the headers go nowhere else.
            streamable_http_client(
                self.server.url or "",
                http_client=http,
                max_sse_event_size=EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def _explain(self, error: BaseException, statuses: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = cast("BaseExceptionGroup[BaseException]", error).exceptions[0]
        why = str(error) if isinstance(error, MCPError | RetinueError) else type(error).__name__
        if isinstance(error, ConnectionClosedError) and self.server.command:
            why = "its program ended. What it printed is in the worker's log"
        status = f" (HTTP {statuses[-1]})" if statuses and statuses[-1] >= 300 else ""
        return self._mask.text(why)[:1000].rstrip(".") + status

    def _hide(self, value: Any) -> Any:
        """Masks secrets in a JSON value, in its keys too."""
        items: Any = value
        if isinstance(value, dict):
            return {self._mask.text(key): self._hide(item) for key, item in items.items()}
        return map_items(value, self._hide) if isinstance(value, list) else self._mask.value(value)


def _mask(server: McpServer, variables: dict[str, str]) -> Mask:
    secrets = [value.strip() for name, value in variables.items() if name not in DEFAULT_INHERITED_ENV_VARS]
    if server.url:
        secrets += [value.partition(" ")[2].strip() for value in secrets]  # The token after `Bearer`.
    return Mask(["secrets"], [{"secrets": [each for each in secrets if len(each) >= SHORTEST_SECRET]}])


async def _note_status(response: httpx2.Response) -> None:
    if response.request.method == "POST" and (statuses := _statuses.get(None)) is not None:
        statuses[:] = [response.status_code]


async def _listing(session: ClientSession) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursors: list[str | None] = [None]
    while len(cursors) <= PAGES:
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursors[-1]))
        tools += page.tools
        if page.next_cursor in cursors:
            break
        cursors.append(page.next_cursor)
    return tools


async def _probe(session: ClientSession) -> bool:
    try:
        if session.discover_result and session.protocol_version:  # Newer protocol versions have no ping.
            await session.send_discover(session.protocol_version)
        else:
            await session.send_ping()
    except Exception as error:
        return type(error) is MCPError and error.code == types.METHOD_NOT_FOUND
    return True


def _did_nothing(error: Exception, statuses: list[int]) -> bool:
    if isinstance(error, ConnectionClosedError):
        return not statuses and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    return isinstance(error, MCPError) and (
        error.code in _REFUSING_CODES or any(status in _REFUSING_STATUSES for status in statuses)
    )


def _value(result: types.CallToolResult) -> Any:
    text = "\n".join(map(_text, result.content))
    # The Python SDK repeats a tool's plain text as {"result": text}.
    if result.structured_content in (None, {"result": text}) or (text and result.is_error):
        return text
    return result.structured_content


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} is not text and was left out]"
        case _:
            return f"[{block.mime_type} is not text and was left out]"
