"""Records what users would have stored under a new format version: `python tests/formats/record.py 2`."""

import asyncio
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from temporalio.client import Client
from temporalio.converter import DataConverter, DefaultFailureConverter

from retinue.activities.archive_schedule import export_now
from retinue.activities.encryption import new_key
from retinue.activities.keyfiles import write_key
from retinue.activities.payloads import KEYS
from retinue.client.embedded import embedded_server
from retinue.core import Context, Definitions, tool
from retinue.testing import Raw, call, harness


@tool(permission="pay", confirm=True)
def pay(amount: int) -> str:
    if amount == 13:
        raise ConnectionError("the line went dead")
    return f"paid {amount}"


@tool(read_only=True)
def note(ctx: Context, text: str) -> str:
    ctx.variables["note"] = text
    return text * (40_000 if text == "x" else 1)


class NoTraces(DefaultFailureConverter):
    """A stack trace would name the recording machine's folders."""

    def to_failure(self, exception, payload_converter, failure):
        super().to_failure(exception, payload_converter, failure)
        failure.stack_trace = ""


def definitions(folder):
    steps = [{"ask": "Which word?", "into": "word"}, {"call": "note", "with": {"text": "{{ word }}"}}]
    return Definitions.model_validate(
        {
            "task_queue": "formats",
            "agents": {
                "front": {
                    "private": ["pin"],
                    "tools": [note],
                    "topics": {"form": {"steps": steps}, "shout": {"prompt": "Shout {{ message }}"}},
                    "connected": {"teller": {"inputs": {"pin": "{{ pin }}"}}, "broken": {"history": "none"}},
                },
                "teller": {"inputs": {"pin": {}}, "permissions": ["pay"], "tools": [pay]},
                "broken": {},
            },
            "approvals": {"pay": {"by": ["fay"], "expires": "3650d"}},
            "approvers": {"fay": {"key": "fay.pub"}},
            "archive": {"location": str(folder / "archive"), "key": str(folder / "throwaway-key")},
        }
    )


async def converse(agents, session):
    """Touches every kind of command that the workflows make, and ends closed, resumed and waiting."""

    async def say(text):
        return await agents.run(text, session=session, user="ann", variables={"pin": "pin-4711"})

    async def decide(turn, decision):
        await agents.answer(turn.requests[0], "yes", user="ann")
        [request] = (await agents.wait(session)).requests
        await agents.temporal.get_workflow_handle(request.id).signal("stray")
        await decision("fay", request)
        return await agents.wait(session)

    model = agents.model
    model.script("front", call("teller", task="Pay"))
    model.script("front", [call("note", text="x"), call("broken"), call("shout"), call("nope")], "Done.", when="Many")
    model.script("front", *[call("note", text="y")] * 4, call("form"), when="Form")
    model.script("front", "LOUD", when="Shout")
    model.script("broken", Raw(400, {"error": {"message": "down"}}))
    await say("Many")
    await say("Form")
    await say("word")
    model.script("teller", call("pay", amount=5))
    await decide(await say("Pay"), agents.approve_as)
    await decide(await say("Pay"), agents.reject_as)
    model.script("teller", call("pay", amount=13))
    [unknown] = (await decide(await say("Pay"), agents.approve_as)).unknown
    await agents.resolve(unknown.id, done=False, by="olga")
    await say("Pay")
    await say("Pay, after all")
    await agents.cancel(session)
    await agents.answer((await say("Pay")).requests[0], "yes", user="ann")
    await agents.wait(session)


async def record(folder):
    (folder / "histories").mkdir(parents=True)
    write_key(folder / "throwaway-key", "for the tests alone")
    (folder / "throwaway-encryption-key").write_text(new_key() + "\n")
    converter = replace(DataConverter.default, failure_converter_class=NoTraces)
    async with embedded_server() as server:
        temporal = await Client.connect(server.address, identity="recorder", data_converter=converter)
        async with harness(temporal, definitions(folder)) as agents:
            await converse(agents, "plain")
        os.environ[KEYS] = (folder / "throwaway-encryption-key").read_text()
        async with harness(temporal, definitions(folder)) as agents:
            agents.model.script("front", "Hello.")
            await agents.run("A secret", session="encrypted", user="ann")
            await agents.cancel("encrypted")
            await asyncio.sleep(2)  # For visibility.
            await export_now(agents.temporal, agents.project.current(), agents.archive)
        runs = sorted([each async for each in temporal.list_workflows()], key=lambda each: each.start_time)
        for number, run in enumerate(runs):
            history = await temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
            text = json.dumps({"workflow_id": run.id, **history.to_json_dict()}, separators=(",", ":"))
            (folder / "histories" / f"{number:02}-{run.id.replace('/', '.')}.json").write_text(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RETINUE_HOME"]:
        asyncio.run(record(Path(__file__).parent / sys.argv[1]))
