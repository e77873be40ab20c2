"""Commands for the sealed archive."""

from typing import TYPE_CHECKING, Annotated

import typer

from .common import FAILED, Options

if TYPE_CHECKING:
    from ..activities.archive import Records
    from ..core.seals import Head


async def export(
    options: Options,
    everything: Annotated[bool, typer.Option("--all", help="Look at every run in Temporal, however old.")] = False,
    adopt: Annotated[bool, typer.Option("--adopt", help="Make this location and key the project's.")] = False,
) -> None:
    """Copy the project's closed runs to the archive now."""
    from ..activities.archive_schedule import export_now
    from .workspace import workspace

    async with workspace(options) as space:
        client, records = space.client.temporal, records_of(options)
        exported = await export_now(client, space.project().current(), records, adopt=adopt, everything=everything)
    text = f"Added {exported.runs} run(s) to {records.location}.{_head(exported.head)}"
    options.show({"location": records.location, "runs": exported.runs, "head": exported.head}, text)


async def verify(
    options: Options,
    key: Annotated[
        str | None, typer.Option(metavar="PUBLIC", help="The key to trust, or its file.", show_default="the project's")
    ] = None,
    head: Annotated[str | None, typer.Option(metavar="DIGEST", help="A head that it must still hold.")] = None,
    location: Annotated[str | None, typer.Option(help="A folder or URL.", show_default="the project's")] = None,
) -> int:
    """Check every seal and run, and print the head. It needs no server."""
    from ..client.archive_verify import verify

    records = records_of(options, key, location)
    found = await verify(records, head)
    sound = f"{found.runs} run(s) in {found.records} record(s) are as they were sealed.{_head(found.head)}"
    options.show({"location": records.location, **dict(found)}, "\n".join(found.problems) or sound)
    return FAILED if found.problems else 0


def records_of(options: Options, key: str | None = None, location: str | None = None) -> "Records":
    """The archive that the agents file names. Outside a project, the default one."""
    import os

    from ..activities.archive import Records
    from ..activities.project import read_definitions
    from ..client.connection import DEFAULT_ADDRESS, Target
    from ..core.definitions import Archive

    file = options.agents_file
    settings = read_definitions(file)[0].archive if options.file or file.exists() else Archive()
    if location:
        settings = settings.replace(location=location if "://" in location else os.path.abspath(location))
    server = Target(options.address, options.namespace, options.profile).load()
    return Records(
        settings, file.absolute().parent, server.address or DEFAULT_ADDRESS, server.namespace or "default", key
    )


def _head(head: "Head | None") -> str:
    return f"\nHead: {head.digest} (record {head.number})\nKey:  {head.key}" if head else ""
