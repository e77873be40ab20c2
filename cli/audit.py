"""`retinue audit`."""

import gc
import sys
from typing import Annotated, Literal

import typer

from .archive import records_of
from .common import Options, say


async def audit(
    options: Options,
    workflow_id: Annotated[str, typer.Argument(metavar="ID", help="A session, or any agent or request in its tree.")],
    only: Annotated[bool, typer.Option("--only", help="Only that agent's own transcript, with its requests.")] = False,
    output: Annotated[
        Literal["text", "json", "jsonl", "html"] | None,
        typer.Option("--output", "-o", help="A tree, a JSON list, JSON Lines or one page.", show_default="text"),
    ] = None,
) -> None:
    """Show who called whom, what crossed, and who decided. It needs no worker."""
    gc.disable()  # A long audit makes many objects and no garbage.
    try:
        await _show(options, workflow_id, only, output)
    finally:
        gc.freeze()
        gc.enable()


async def _show(options: Options, workflow_id: str, only: bool, output: str | None) -> None:
    from pydantic_core import to_json

    from .workspace import workspace

    async with workspace(options) as space:
        space.client.archive = records_of(options)
        events, link = await space.client.audit(workflow_id, only=only), space.link(workflow_id)
    if output == "json":
        sys.stdout.buffer.write(to_json(events, indent=2, ensure_ascii=True) + b"\n")
    elif output == "jsonl":
        sys.stdout.buffer.writelines(to_json(event, ensure_ascii=True) + b"\n" for event in events)
    elif output == "html":
        from ..client.audit_html import html_page

        sys.stdout.buffer.write(html_page(events).encode())
    else:
        from ..client.audit_tree import tree_text

        say(tree_text(events))
    sys.stdout.flush()
    if any(event.kind == "missing" for event in events):
        say("This audit is incomplete. Its `missing` events say where and why.", err=True, fg="red")
    if link:
        say(f"Web UI: {link}", err=True, dim=True)
