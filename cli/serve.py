"""Commands that offer the entry agents over A2A."""

from pathlib import Path
from typing import Annotated

import typer

from .common import Options, say

TokensFile = Annotated[
    Path | None,
    typer.Option(envvar="RETINUE_TOKENS", help="The tokens file.", show_default="tokens.jsonl beside the agents file"),
]


async def serve(
    options: Options,
    host: Annotated[str, typer.Option(help="Beyond loopback, put a TLS proxy in front.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(ge=0, le=65535, help="0 picks a free one.")] = 8700,
    tokens: TokensFile = None,
    url: Annotated[
        str | None, typer.Option(help="The address that agent cards name.", show_default="the one the caller used")
    ] = None,
    origins: Annotated[
        list[str] | None, typer.Option("--allow-origin", help="A web origin whose pages may call it. Repeatable.")
    ] = None,
) -> None:
    """Offer the entry agents over A2A. That is also the HTTP API for front ends."""
    import asyncio
    import logging
    import signal
    from urllib.parse import quote

    from ..client import Client
    from ..client.a2a_server import Entry, application, listening
    from ..client.a2a_tokens import Tokens
    from ..core.errors import RetinueError
    from .workspace import workspace

    if url is not None and not url.startswith(("http://", "https://")):
        raise RetinueError(f"--url must start with https:// or http://, and {url!r} does not.")
    holders = Tokens(_tokens_file(options, tokens))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%T")
    stop = asyncio.Event()
    async with workspace(options) as space:
        entries: dict[str, Entry] = {}
        for name in space.definitions.entries:
            await space.address(name, None, serve=True)
            entries[name] = Entry(space.definitions.agents[name], Client(space.client.temporal, space.queue_of(name)))
        async with listening(application(entries, holders, url, origins or []), host, port) as base:
            for each in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(each, stop.set)
            agents = {name: f"{base}/agents/{quote(name, safe='')}" for name in entries}
            lines = [f"Serving {name} at {address}" for name, address in agents.items()]
            options.show({"url": base, "agents": agents}, "\n".join(lines))
            await stop.wait()


def new_token(
    options: Options,
    user: Annotated[str, typer.Argument(help="The user whom the token stands for.")],
    permissions: Annotated[
        str | None,
        typer.Option(help="The user's permissions, with commas between. '' is none.", show_default="the agent's own"),
    ] = None,
    tokens: TokensFile = None,
) -> None:
    """Print a new bearer token for `retinue serve`. Its digest is added to the tokens file."""
    from ..client.a2a_tokens import add_token

    file = _tokens_file(options, tokens)
    token = add_token(file, user, None if permissions is None else permissions.replace(",", " ").split())
    options.show({"user": user, "token": token, "file": str(file)}, token)
    say(f"It cannot be shown again. To revoke it, delete its line in {file}.", err=True, dim=True)


def _tokens_file(options: Options, given: Path | None) -> Path:
    return given or options.agents_file.with_name("tokens.jsonl")
