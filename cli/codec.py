"""Commands for encryption."""

from typing import TYPE_CHECKING, Annotated

import typer

from .common import Options

if TYPE_CHECKING:
    from contextlib import AsyncExitStack

    from ..client.embedded import Server


def encryption_key(options: Options) -> None:
    """Print a new key for RETINUE_ENCRYPTION_KEYS."""
    from ..activities.encryption import new_key

    key = new_key()
    options.show({"key": key}, key)


async def codec(
    options: Options,
    ui: Annotated[str, typer.Option(metavar="URL", envvar="RETINUE_UI_URL", help="The Web UI that may call it.")],
    port: Annotated[int, typer.Option(ge=0, le=65535, help="0 picks a free one.")] = 8081,
    host: Annotated[str, typer.Option(help="Any but loopback needs RETINUE_CODEC_TOKEN.")] = "127.0.0.1",
) -> None:
    """Serve the endpoint that lets Temporal's Web UI decrypt."""
    import asyncio
    import os
    import signal

    from ..client.codec_server import TOKEN, codec_server

    stop = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    async with codec_server(ui, port, host, os.environ.get(TOKEN)) as url:
        options.show({"url": url}, f"Set the codec endpoint of the Web UI at {ui} to {url}")
        await stop.wait()


async def codec_for_ui(server: "Server", running: "AsyncExitStack") -> list[str]:
    """Serves the embedded Web UI's endpoint if encryption is on, and returns what to say about that."""
    from ..activities.encryption import configured_keys
    from ..core.errors import RetinueError

    if not configured_keys():
        return []
    if not server.codec_port:
        return ["The Web UI cannot decrypt, because its server was started with encryption off."]
    from ..client.codec_server import codec_server

    try:
        url = await running.enter_async_context(codec_server(server.ui, server.codec_port))
    except RetinueError as error:
        return [f"{error} Another worker may be serving it."]
    return [f"Codec:    {url}"]
