"""Commands that talk to a session, or about one."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from .common import WAITING, Options, say

if TYPE_CHECKING:
    from ..client.client import MessageOptions
    from .workspace import Workspace

Message = Annotated[str, typer.Argument(help="What the user says.")]
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="The session's ID.")]
Session = Annotated[str | None, typer.Option("--session", "-s", help="Go on with this session, or start it.")]
Agent = Annotated[str | None, typer.Option(help="An entry agent.", show_default="the first in the file")]
User = Annotated[str | None, typer.Option(help="The session's user.", show_default="your login")]
Variables = Annotated[list[str] | None, typer.Option("--var", metavar="K=V", help="Set a variable. Repeatable.")]
Permissions = Annotated[
    str | None, typer.Option(metavar="A,B", help="The user's permissions, which makes the user the first link.")
]
MessageId = Annotated[str | None, typer.Option(help="A message sent again with the same ID is handled once.")]
Limit = Annotated[int, typer.Option(ge=0, help="The most to list. 0 lists all.")]


async def message_options(
    space: "Workspace",
    session: str | None,
    agent: str | None,
    user: str | None,
    var: list[str] | None,
    permissions: str | None,
    serve: bool = True,
) -> "MessageOptions":
    from ..core.errors import RetinueError

    pairs = [each.partition("=") for each in var or []]
    if bad := [name for name, equals, _ in pairs if not (name and equals)]:
        raise RetinueError(f"--var takes NAME=VALUE, not {bad[0]!r}.")
    return {
        "session": session,
        "agent": await space.address(agent, session, serve),
        "user": user,
        "variables": {name: value for name, _, value in pairs},
        "permissions": None if permissions is None else permissions.replace(",", " ").split(),
    }


async def run(
    options: Options,
    message: Message,
    session: Session = None,
    agent: Agent = None,
    user: User = None,
    var: Variables = None,
    permissions: Permissions = None,
    message_id: MessageId = None,
) -> int:
    """Send a message, and wait for its turn. Exit 0: it replied. 3: it waits for a person. 1: it failed."""
    from .printing import show_turn
    from .workspace import workspace

    async with workspace(options) as space:
        sending = await message_options(space, session, agent, user, var, permissions)
        sending["message_id"] = message_id
        turn = await space.client.run(message, **sending)
        await space.until_listed(turn)
        return show_turn(options, turn)


async def start(
    options: Options,
    message: Message,
    session: Session = None,
    agent: Agent = None,
    user: User = None,
    var: Variables = None,
    permissions: Permissions = None,
    message_id: MessageId = None,
) -> None:
    """Send a message, and return at once."""
    from ..client.lookup import is_served
    from .workspace import workspace

    async with workspace(options) as space:
        sending = await message_options(space, session, agent, user, var, permissions, serve=False)
        sending["message_id"] = message_id
        sent = await space.client.start(message, **sending)
        options.show({"session": sent.session, "status": "started", "message_id": sent.message_id}, sent.session)
        if not space.server and not await is_served(space.client.temporal, space.client.task_queue):
            say(f"No worker is polling the task queue {space.client.task_queue}. The message is kept.", err=True)
        elif not options.json:
            say(f"Get the reply with: retinue wait {shlex.quote(sent.session)}", err=True, dim=True)


async def wait(options: Options, session: SessionId) -> int:
    """Wait for a session's latest turn, as `run` does."""
    from .printing import show_turn
    from .workspace import workspace

    async with workspace(options) as space:
        await space.serve_session(session)
        turn = await space.client.wait(session)
        await space.until_listed(turn)
        return show_turn(options, turn)


async def sessions(options: Options, limit: Limit = 100) -> None:
    """List this project's sessions. Outside a project, it lists all."""
    from .printing import table
    from .workspace import workspace

    async with workspace(options) as space:
        listed = await space.client.sessions(limit=limit or None, task_queues=space.task_queues)
    rows = [
        [each.session, each.agent, each.user, "open" if each.open else "closed", f"{each.started.astimezone():%F %R}"]
        for each in listed
    ]
    options.show(listed, table([["SESSION", "AGENT", "USER", "STATE", "STARTED"], *rows]) if rows else "No sessions.")
    if len(listed) == limit > 0:
        say(f"There may be more than these {limit}. --limit 0 lists all.", err=True)


async def status(options: Options, session: SessionId) -> None:
    """Say what a session is doing, or why it is stuck."""
    from .printing import request_text
    from .workspace import workspace

    async with workspace(options) as space:
        # This worker only answers questions about the session, and starts none of its work.
        await space.serve_session(session, no_remote_activities=True)
        found = await space.client.status(session)
        if space.serves and found.status == "working":
            found.details.append(f"It goes on while a worker is up: retinue wait {shlex.quote(session)}")
    unknown = [
        f"Unknown outcome of {each.tool}. Check it, then: retinue resolve {shlex.quote(each.id)} --done|--not-done"
        for each in found.unknown
    ]
    lines = [f"{session}: {found.status}", *found.details, *unknown, *map(request_text, found.requests)]
    options.show(found, "\n".join(lines))


async def cancel(options: Options, session: SessionId) -> int:
    """Stop a session's whole tree. A later message resumes the session."""
    from .workspace import workspace

    async with workspace(options) as space:
        stopped = await space.client.cancel(session, patience=0)
        if not stopped:
            await space.serve_session(session)
            stopped = await space.client.cancel(session)
    text = "is cancelled" if stopped else "is told to stop, and does so when a worker is up"
    options.show({"session": session, "status": "cancelled" if stopped else "delivered"}, f"{session} {text}.")
    return 0 if stopped else WAITING


async def resolve(
    options: Options,
    call: Annotated[str, typer.Argument(help="The call's ID, as `status` gives it.")],
    done: Annotated[bool, typer.Option("--done/--not-done", help="Whether the write took effect.")],
    note: Annotated[str, typer.Option(help="How you know, for the audit.")] = "",
    user: Annotated[str | None, typer.Option(help="Who checked.", show_default="your login")] = None,
) -> None:
    """Record what became of a write with an unknown outcome. The same call can then run again."""
    from .workspace import workspace

    async with workspace(options) as space:
        await space.serve_session(call.rpartition("#")[0].partition("/")[0] or call)
        await space.client.resolve(call, done=done, note=note, by=user)
    options.show({"call": call, "done": done}, f"Recorded: {call} {'took' if done else 'did not take'} effect.")
