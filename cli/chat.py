"""`retinue chat`."""

import secrets
import sys
from typing import TYPE_CHECKING

from .common import Options, say
from .sessions import Agent, Permissions, Session, User, Variables, message_options

if TYPE_CHECKING:
    from ..client import Turn


async def chat(
    options: Options,
    session: Session = None,
    agent: Agent = None,
    user: User = None,
    var: Variables = None,
    permissions: Permissions = None,
) -> None:
    """Converse with an agent. An empty line looks again at a turn that waits; Ctrl-D leaves."""
    from ..client import Refused
    from ..core.errors import RetinueError
    from ..core.requests import consents
    from .printing import request_text, sources
    from .workspace import workspace

    if options.json:
        raise RetinueError("chat has no JSON form. Use `retinue run -o json` for each message.")
    session = session or f"s-{secrets.token_hex(5)}"
    async with workspace(options) as space:
        client = space.client
        sending = await message_options(space, session, agent, user, var, permissions)
        say(f"Session {session}. Ctrl-D leaves.", err=True, dim=True)
        turn: Turn | None = None
        while (text := await ask("you> " if options.interactive else "")) is not None:
            consent = next((each for each in turn.requests if each.kind == "consent"), None) if turn else None
            try:
                if consent and consents(text) is not None:
                    await client.answer(consent, text, user=user)
                    turn = await client.wait(session)
                elif text.strip():
                    turn = await client.run(text, **sending)
                    sending["variables"] = None
                elif turn and turn.requests:
                    turn = await client.wait(session)
                else:
                    continue
            except Refused as error:
                say(str(error), err=True, fg="red")
                continue
            if turn.reply is not None:
                say(turn.reply + sources(turn), fg=None if turn.status == "replied" else "red")
            for request in turn.requests:
                say(request.question or request_text(request, how=request.kind == "approval"))
                if request.kind == "consent":
                    say("Go ahead? yes or no")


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
