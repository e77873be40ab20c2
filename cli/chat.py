"""`retinue chat`."""

import logging
import sys

from .common import Options, say
from .sessions import Agent, Permissions, Session, User, Variables, message_options


async def chat(
    options: Options,
    session: Session = None,
    agent: Agent = None,
    user: User = None,
    var: Variables = None,
    permissions: Permissions = None,
) -> None:
    """Converse with an agent. Its steps and reply show as they come. Ctrl-C stops a turn; Ctrl-D leaves."""
    from ..client.client import new_session_id
    from ..core.errors import RetinueError
    from .conversation import Conversation
    from .workspace import workspace

    if options.json:
        raise RetinueError("chat has no JSON form. Use `retinue run -o json` for each message.")
    # A worker in this process would log each failed attempt over the reply. The steps tell of them.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    session = session or new_session_id()
    async with workspace(options) as space:
        sending = await message_options(space, session, agent, user, var, permissions)
        say(f"Session {session}. Ctrl-C stops a turn, and Ctrl-D leaves.", err=True, dim=True)
        await Conversation(space, session, sending).run()


async def ask(prompt: str) -> str | None:
    """A line of input, or None at its end. A worker in this process keeps going meanwhile."""
    import asyncio
    import threading

    loop = asyncio.get_running_loop()
    line: asyncio.Future[str] = loop.create_future()
    print(prompt, end="", flush=True)

    def read() -> None:
        # Unbuffered, and in a daemon thread, so that Ctrl-C can end the program while this waits.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            text = stdin.readline().decode(errors="replace")
        loop.call_soon_threadsafe(lambda: line.done() or line.set_result(text))

    threading.Thread(target=read, daemon=True).start()
    return (await line).rstrip("\r\n") if await line else None
