"""How long each command takes as a process, and the client, on small and large inputs. Prints JSON.

python -m benchmarks.commands
"""

import asyncio
import json
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from retinue.client import Client
from retinue.client.embedded import embedded_server
from retinue.core import Agent, Definitions, Link, tool
from retinue.testing import call, harness

RETINUE = str(Path(sysconfig.get_path("scripts"), "retinue"))
REPEATS = 3
EVENTS = 10_000


@tool(read_only=True)
def look(item: int) -> dict[str, object]:
    return {"item": item, "text": "some words about the item " * 8}


async def seconds(*words: str, code: int = 0) -> float:
    """The median. `{}` in a word stands for the number of the repeat."""

    def once(repeat: int) -> float:
        started = time.perf_counter()
        command = [RETINUE, *(word.replace("{}", str(repeat)) for word in words)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode != code:
            raise SystemExit(f"{words} ended with {done.returncode}: {done.stderr}")
        return time.perf_counter() - started

    return round(statistics.median([await asyncio.to_thread(once, repeat) for repeat in range(REPEATS)]), 2)


async def long_audit(client: Client) -> dict[str, float]:
    """Also times the client, with a scripted model."""
    agents = {"front": Agent(tools=[look], connected={"back": Link(history=2)}), "back": Agent(tools=[look])}
    async with harness(client.temporal, Definitions(agents=agents)) as running:
        running.model.script("front", [*(call("look", item=i) for i in range(4)), call("back", task="Look")], "Found.")
        running.model.script("back", [call("look", item=i) for i in range(3)], "Found three.")
        running.model.script("front", "Hello.", when="Hi")
        figures: dict[str, float] = {}
        for name, text in {"client.run": "Hi", "client.run, 250 KB": "Hi" + "x" * 250_000}.items():
            times: list[float] = []
            for _ in range(9):
                started = time.perf_counter()
                await running.run(text)
                times.append(time.perf_counter() - started)
            figures[name] = round(statistics.median(times), 3)
        for _ in range(EVENTS // 25):
            running.model.prompts.clear()
            await running.run("Look", session="long")
    figures["events"] = len(await client.audit("long"))
    return figures | {
        f"audit -o {each}": await seconds("audit", "long", "-o", each) for each in ("text", "json", "html")
    }


async def main() -> dict[str, float]:
    subprocess.run([RETINUE, "init", "."], check=True, capture_output=True)
    figures = {"--help": await seconds("--help"), "demo": await seconds("demo"), "check": await seconds("check")}
    figures["run, with nothing up"] = await seconds("run", "How much is a laptop?")
    async with embedded_server() as server:
        os.environ["TEMPORAL_ADDRESS"] = server.address
        with subprocess.Popen([RETINUE, "worker", "--log-level", "error"], stdout=subprocess.PIPE) as worker:
            try:
                figures["run"] = await seconds("run", "Delete record 1{}", "--session", "s{}", code=3)
                figures["inbox"] = await seconds("inbox")
                figures["status"] = await seconds("status", "s{}")
                figures["approve"] = await seconds("approve", "s{}/records-1/request-1")
                figures["wait"] = await seconds("wait", "s{}")
                figures["sessions"] = await seconds("sessions")
                figures["audit"] = await seconds("audit", "s{}")
                figures["cancel"] = await seconds("cancel", "s{}")
            finally:
                worker.terminate()
        figures |= await long_audit(await Client.connect(server.address))
        figures["archive export"] = await seconds("archive", "export")
        figures["archive verify"] = await seconds("archive", "verify")
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["RETINUE_HOME"] = str(Path(folder, "home"))
        print(json.dumps(asyncio.run(main()), indent=2))
