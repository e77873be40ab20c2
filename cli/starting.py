"""Commands for a first look: `demo`, `init` and `schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from .common import FAILED, Options, say

EXAMPLE = Path(__file__).parent.parent / "examples" / "helpdesk"
STARTER = ("agents.yaml", "tools.py", "test_agents.py")
SCHEMA = "agents.schema.json"

DEMO = (
    ("An inline topic runs as an activity, and shares the helpdesk's variables.", "My device is a ThinkPad"),
    (
        "The sales agent runs as a child workflow. It gets the user's name, and no conversation.",
        "How much is a laptop?",
    ),
    ("The records agent may delete and the helpdesk may not, so this stops for a person.", "Delete record 42"),
)


def init(options: Options, folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be.")]) -> None:
    """Write a starter project. It has a test and an approver's key."""
    import shlex

    from ..activities.keyfiles import write_key
    from ..core.errors import RetinueError

    files = {name: (EXAMPLE / name).read_text(encoding="utf-8") for name in STARTER}
    files["agents.yaml"] = f"# yaml-language-server: $schema={SCHEMA}\n{files['agents.yaml']}"
    files |= {SCHEMA: _schema(), "keys/.gitignore": "*\n!*.pub\n!.gitignore\n"}
    names = [*files, "keys/steward", "keys/steward.pub"]
    if taken := [name for name in names if (folder / name).exists()]:
        raise RetinueError(f"{folder / taken[0]} already exists, so nothing was written. Choose another folder.")
    write_key(folder / "keys" / "steward", "steward")
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    text = f'Wrote {", ".join(names)}. Next:\n  cd {shlex.quote(str(folder))}\n  retinue run "How much is a laptop?"'
    options.show({"folder": str(folder), "files": names}, text)


def schema(options: Options) -> None:
    """Print the JSON Schema of the agents file, for editors."""
    print(_schema(), end="")


async def demo(options: Options) -> int:
    """Run the helpdesk example, with no API key."""
    import os
    import shutil
    from dataclasses import replace

    from ..activities.home import home
    from ..activities.keyfiles import write_key
    from ..client.audit_tree import tree_text
    from .chat import ask
    from .printing import request_text
    from .workspace import workspace

    def tell(text: str, **style: bool) -> None:
        say(text, err=options.json, **style)

    folder = home("demo")
    for name in ("agents.yaml", "tools.py"):
        shutil.copyfile(EXAMPLE / name, folder / name)
    if not (key := folder / "keys" / "steward").exists():
        write_key(key, "steward")
    os.environ.pop("RETINUE_MODEL", None)

    async with workspace(replace(options, file=folder / "agents.yaml")) as space:
        client, agent, session = space.client, await space.address(None, None, serve=True), None
        if not space.server:
            from ..worker import serving

            client.task_queue = "retinue-demo"
            await space.exits.enter_async_context(serving(client.temporal, space.project(), [client.task_queue]))
        turn = None
        for caption, message in DEMO:
            tell(f"# {caption}", dim=True)
            tell(f"you> {message}", bold=True)
            turn = await client.run(message, session=session, agent=agent)
            session = turn.session
            for request in turn.requests:
                tell(request_text(request, how=False))
                if options.interactive:
                    agreed = (await ask("Approve it as the steward? [y/N] ") or "").lower() in ("y", "yes")
                else:
                    agreed = True
                    tell("There is no terminal to ask at, so the demo signs with its own example key.")
                receipt = await (client.approve if agreed else client.reject)(request, key)
                tell(f"Signed, sent as a signal, and {receipt.status}. {receipt.note}")
                turn = await client.wait(session)
            tell(f"{agent}> {turn.reply}\n")
            if turn.status != "replied":
                return FAILED
        assert session
        events, link = await client.audit(session), space.link(session)
        tell("# One audit for the whole tree, read from Temporal's history.", dim=True)
        options.show({"session": session, "events": events, "ui": link}, tree_text(events))
        if link:
            tell(f"\nWeb UI: {link}\nTo open it after the demo: retinue dev -f {folder / 'agents.yaml'}")
    return 0


def _schema() -> str:
    from ..core.definitions import Definitions

    return json.dumps(Definitions.model_json_schema(), indent=2) + "\n"
