"""A worker's MCP servers: one live connection to each, opened when it is first needed."""

import asyncio
import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.definitions import McpServer
from ..core.errors import ToolError
from ..core.wire import Values

if TYPE_CHECKING:
    from .mcp_connection import Connection


@dataclass(frozen=True)
class Described:
    """What a server says about one of its tools."""

    description: str
    parameters: Values


class McpServers:
    """Safe to use from many tasks of one event loop.

    Args:
        folder: Where stdio servers run.
        connect_timeout: Seconds in which a server must start and list its tools.
        pause: Seconds for which a server that could not be reached is not tried again.
    """

    def __init__(self, folder: Path, connect_timeout: float = 30, pause: float = 3) -> None:
        self._folder, self._connect_timeout, self._pause = folder, connect_timeout, pause
        self._current: dict[str, Connection] = {}
        self._running: set[Connection] = set()

    async def describe(self, name: str, server: McpServer) -> dict[str, Described]:
        """Each tool by the server's own name for it. Raises ToolError if the server cannot be reached."""
        connection = await self._connection(name, server)
        with connection.in_use():
            return {tool: Described(*said) for tool, said in (await connection.tools()).items()}

    async def call(self, name: str, server: McpServer, tool: str, arguments: Values, timeout: float) -> Any:
        """Sends the call once, and returns the structured result or else the text.

        `timeout` covers connecting too. ToolError means that nothing was done, or that the tool itself
        reported a failure. After any other exception the call may have taken effect.
        """
        # Just ahead of a caller's own timer, which could not tell whether the call had been sent.
        deadline = asyncio.get_running_loop().time() + timeout - min(timeout / 10, 0.25)
        for _ in range(2):
            connection = await self._connection(name, server)
            with connection.in_use():
                # A call to a server that died while idle would be in doubt. A probe finds out harmlessly.
                if await connection.answers(deadline):
                    return await connection.call(tool, arguments, deadline)
        raise ToolError(f"The MCP server {name} keeps dropping its connection, so the call was not sent.")

    async def close(self) -> None:
        """Ends every connection and every program that was started."""
        self._current.clear()
        await asyncio.gather(*(connection.close() for connection in self._running))

    async def _connection(self, name: str, server: McpServer) -> "Connection":
        variables = _variables(name, server)
        if not self._current:
            # Importing the SDK takes long enough to hold up every other activity.
            await asyncio.to_thread(importlib.import_module, ".mcp_connection", __package__)
        from .mcp_connection import Connection

        if old := self._current.get(name):
            if (old.server, old.variables) == (server, variables) and not old.spent(self._pause):
                return old
            old.retire()
        new = self._current[name] = Connection(name, server, variables, self._folder, self._connect_timeout)
        self._running = {each for each in self._running if not each.ended} | {new}
        return new


def _variables(name: str, server: McpServer) -> dict[str, str]:
    wanted = server.env if server.command else list(server.headers.values())
    if missing := [variable for variable in wanted if variable not in os.environ]:
        raise ToolError(f"The MCP server {name} needs {', '.join(missing)} in the worker's environment.")
    return {variable: os.environ[variable] for variable in wanted}
