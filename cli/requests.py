"""Commands for the people whom agents wait on."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .common import FAILED, WAITING, Options, say
from .sessions import Limit

if TYPE_CHECKING:
    from ..client import OpenRequest, Receipt
    from .workspace import Workspace

RequestId = Annotated[
    str, typer.Argument(metavar="ID", help="The request's ID, or a start or end of it that only one request has.")
]
Key = Annotated[
    Path | None, typer.Option(envvar="RETINUE_KEY", help="Your private key.", show_default="the only one in keys/")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="At a terminal, do not ask before signing.")]
User = Annotated[str | None, typer.Option(help="Who answers a question or a consent.", show_default="your login")]


async def inbox(
    options: Options,
    session: Annotated[str | None, typer.Option("--session", "-s", help="Only this session's tree.")] = None,
    limit: Limit = 100,
) -> None:
    """List open requests, from agents at any depth."""
    from .printing import request_text
    from .workspace import workspace

    async with workspace(options) as space:
        queues = space.task_queues if space.server and session is None else []
        requests = await space.client.inbox(session, limit=limit or None, task_queues=queues)
    options.show(requests, "\n\n".join(map(request_text, requests)) or "Nothing is waiting.")
    if session is None and len(requests) == limit > 0:
        say(f"These are the newest {limit}. --limit 0 lists all.", err=True)


async def approve(options: Options, request: RequestId, key: Key = None, yes: Yes = False, user: User = None) -> int:
    """Sign an approval. Exit 0: counted. 1: refused. 3: delivered, but no worker has judged it yet."""
    return await _decide(options, request, key, yes, user, None)


async def reject(
    options: Options,
    request: RequestId,
    key: Key = None,
    reason: Annotated[str, typer.Option(help="The agent and the audit are told.")] = "",
    yes: Yes = False,
    user: User = None,
) -> int:
    """Sign a rejection. The exit codes are those of `approve`."""
    return await _decide(options, request, key, yes, user, reason)


async def answer(
    options: Options,
    request: RequestId,
    text: Annotated[str, typer.Argument(help="The answer. For a consent, yes or no.")],
    user: User = None,
) -> int:
    """Answer a question or a consent, as the session's user. The exit codes are those of `approve`."""
    from .workspace import workspace

    async with workspace(options) as space:
        found = await space.client.request(request)
        await space.serve_session(found.session)
        return await _report(space, found, await space.client.answer(found, text, user=user))


def new_key(
    options: Options,
    name: Annotated[str, typer.Argument(help="The approver's name.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", show_default="keys/NAME")] = None,
) -> None:
    """Write a private key and FILE.pub, and print the public key."""
    from ..activities.keyfiles import write_key

    out = out or Path("keys", name)
    line = write_key(out, name)
    options.show({"name": name, "file": str(out), "public_key": line}, line)


async def _decide(
    options: Options, request_id: str, key: Path | None, yes: bool, user: str | None, reason: str | None
) -> int:
    """Approves if `reason` is None, and otherwise rejects."""
    from ..activities.keyfiles import read_key
    from ..core.errors import RetinueError
    from .printing import request_text
    from .workspace import workspace

    async with workspace(options) as space:
        client = space.client
        request = await client.request(request_id)
        signer = read_key(key or _only_key(options)) if request.kind == "approval" else None
        if not options.json:
            say(request_text(request, how=False))
        if options.interactive and not yes:
            typer.confirm("Approve this?" if reason is None else "Reject this?", abort=True)
        if request.kind == "question":
            raise RetinueError(f"{request.id} is a question. Use `retinue answer`.")
        await space.serve_session(request.session)
        if signer is None:
            receipt = await client.answer(request, "yes" if reason is None else "no", user=user)
        elif reason is None:
            receipt = await client.approve(request, signer)
        else:
            receipt = await client.reject(request, signer, reason)
        return await _report(space, request, receipt)


async def _report(space: "Workspace", request: "OpenRequest", receipt: "Receipt") -> int:
    space.options.show(receipt, f"{receipt.status.capitalize()}. {receipt.note}")
    if receipt.status == "refused" and space.options.json:
        say(f"Refused. {receipt.note}", err=True)
    if receipt.status == "counted" and space.serves:
        # The worker leaves with this command, and should not leave in the middle of what was released.
        await space.until_listed(await space.client.wait(request.session))
    return {"counted": 0, "refused": FAILED, "delivered": WAITING}[receipt.status]


def _only_key(options: Options) -> Path:
    from ..core.errors import RetinueError

    pairs = [each.with_suffix("") for each in (options.agents_file.parent / "keys").glob("*.pub")]
    if len(private := [each for each in pairs if each.exists()]) != 1:
        raise RetinueError("Name your private key with --key or RETINUE_KEY.")
    return private[0]
