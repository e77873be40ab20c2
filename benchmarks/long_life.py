"""Does a worker stay quick and small through a very long session, a full inbox and many open sessions?

    python -m benchmarks.long_life [--turns 2000] [--waiting 1000] [--open 5000]

Prints JSON. Each part has a new embedded server and a new `retinue worker`. Only the model is scripted.
A size of 0 leaves a part out.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from retinue.activities.keyfiles import write_key
from retinue.client import Client
from retinue.client.embedded import embedded_server
from retinue.testing import Prompt, ScriptedModel, call

RETINUE = str(Path(sys.executable).with_name("retinue"))
BLOCK, SHORT_SESSION, MESSAGE_BYTES, AT_ONCE = 200, 150, 2048, 16

AGENTS = """
agents:
  front:
    model: {model}
    connected: {{teller: }}
  teller:
    description: Pays invoices.
    model: {model}
    permissions: [pay]
    tools: [tools:pay]
approvals: {{pay: {{by: [fay]}}}}
approvers: {{fay: {{key: fay.pub}}}}
"""
TOOLS = '''
from retinue.core import tool

@tool(permission="pay")
def pay() -> None:
    """Pay the invoice."""
'''


@dataclass
class Stage:
    client: Client
    worker: psutil.Process
    command: Callable[..., list[str]]

    @property
    def rss_mb(self) -> int:
        return round(self.worker.memory_info().rss / 1e6)


def answer(prompt: Prompt) -> Any:
    if prompt.message == "Pay":
        return call("pay") if "pay" in prompt.tools else call("teller", task="Pay")
    return prompt.message[:MESSAGE_BYTES].upper()


@contextlib.asynccontextmanager
async def staged(local: bool = False) -> AsyncGenerator[Stage]:
    with tempfile.TemporaryDirectory(prefix="retinue-long-life-") as name, ScriptedModel() as model:
        folder = Path(name)
        # The kit keeps every prompt, which here would come to a gigabyte.
        model.script("scripted", lambda prompt: model.prompts.clear() or answer(prompt))
        chosen = "local" if local else model.for_agent("scripted").encode().decode()
        (folder / "agents.yaml").write_text(AGENTS.format(model=chosen))
        (folder / "tools.py").write_text(TOOLS)
        write_key(folder / "fay", "fay")
        os.environ.update(RETINUE_HOME=str(folder / "home"), OPENAI_API_KEY="unused")
        async with embedded_server() as server:

            def command(*words: str) -> list[str]:
                return [RETINUE, *words, "--address", server.address, "-f", str(folder / "agents.yaml"), "-o", "json"]

            worker = await asyncio.create_subprocess_exec(
                *command("worker", "--log-level", "warning"), stdout=subprocess.PIPE
            )
            try:
                assert worker.stdout
                check(bool(await worker.stdout.readline()), "The worker did not start.")
                yield Stage(await Client.connect(server.address), psutil.Process(worker.pid), command)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    worker.kill()
                await worker.wait()


async def idle(local: bool) -> int:
    """After one turn, so that the planner is loaded."""
    async with staged(local) as stage:
        check((await stage.client.run("Hello")).status == "replied", "The first turn failed.")
        await asyncio.sleep(2)
        return stage.rss_mb


async def long_session(turns: int) -> dict[str, Any]:
    async with staged() as stage:
        texts, seconds, blocks, result = [message(number) for number in range(turns)], [], [], {}
        for number, text in enumerate(texts, 1):
            started = time.perf_counter()
            turn = await stage.client.run(text, session="long")
            seconds.append(time.perf_counter() - started)
            check(turn.reply == text.upper(), f"Turn {number} got the wrong reply: {turn.reply!r:.200}")
            if number == SHORT_SESSION:
                result[f"history_bytes_of_{number}_turns"] = sum(await run_sizes(stage.client, "long"))
            if number % BLOCK == 0:
                block = [1000 * each for each in seconds[-BLOCK:]]
                times = {"median_ms": statistics.median(block), "mean_ms": statistics.mean(block), "max_ms": max(block)}
                rounded = {name: round(value) for name, value in times.items()}
                blocks.append({"turns": number, **rounded, "worker_rss_mb": stage.rss_mb, "load": load()})
        sizes, started = await run_sizes(stage.client, "long"), time.perf_counter()
        said = [each.text for each in await stage.client.audit("long") if each.kind in ("message", "reply")]
        check(said == [each for text in texts for each in (text, text.upper())], "The audit is not whole.")
        audit = {"messages_and_replies_in_order": len(said), "seconds": round(time.perf_counter() - started, 1)}
        runs = {"runs": len(sizes), "history_bytes": sum(sizes), "largest_run_bytes": max(sizes)}
        return result | runs | {"blocks": blocks, "audit": audit}


async def full_inbox(sessions: int) -> dict[str, Any]:
    async with staged() as stage:

        async def ask(_: int) -> None:
            check((await stage.client.run("Pay", user="ann")).status == "waiting", "A payment did not wait.")

        async def listing(*flags: str) -> dict[str, Any]:
            started = time.perf_counter()
            printed = await asyncio.to_thread(subprocess.run, stage.command("inbox", *flags), capture_output=True)
            return {"listed": len(json.loads(printed.stdout)), "seconds": round(time.perf_counter() - started, 2)}

        await for_each(range(sessions), ask)
        await asyncio.sleep(2)  # Visibility lags.
        first_page, whole = [await listing() for _ in range(3)], await listing("--limit", "0")
        check(whole["listed"] == sessions, f"The inbox lists {whole['listed']} of {sessions} requests.")
        return {"first_page": first_page, "all": whole, "worker_rss_mb": stage.rss_mb, "load": load()}


async def open_sessions(sessions: int) -> dict[str, Any]:
    async with staged() as stage:

        async def greet(number: int) -> None:
            check((await stage.client.run(message(number))).status == "replied", "A turn failed.")

        sizes: dict[int, int] = {}
        for start in range(0, sessions, 500):
            await for_each(range(start, end := min(start + 500, sessions)), greet)
            sizes[end] = stage.rss_mb
        return {"worker_rss_mb": sizes, "load": load()}


async def for_each(numbers: range, action: Callable[[int], Awaitable[None]]) -> None:
    waiting = iter(numbers)

    async def user() -> None:
        for number in waiting:
            await action(number)

    await asyncio.gather(*(user() for _ in range(AT_ONCE)))


async def run_sizes(client: Client, session: str) -> list[int]:
    """The bytes of history in each of a session's runs."""
    sizes: list[int] = []
    run = None
    while run != "":
        events = (await client.temporal.get_workflow_handle(session, run_id=run).fetch_history()).events
        sizes.append(sum(each.ByteSize() for each in events))
        run = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return sizes


def message(number: int) -> str:
    return random.Random(number).randbytes(MESSAGE_BYTES // 2).hex()


def load() -> float:
    return round(os.getloadavg()[0], 1)


def check(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(otherwise)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {"turns": (long_session, 2000), "waiting": (full_inbox, 1000), "open": (open_sessions, 5000)}
    for name, (_, size) in parts.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    sizes = vars(parser.parse_args())
    report: dict[str, Any] = {"cores": os.cpu_count(), **sizes}
    report["idle_worker_rss_mb"] = {"language_model": await idle(local=False), "local_planner": await idle(local=True)}
    for name, (part, _) in parts.items():
        if sizes[name]:
            report[part.__name__] = await part(sizes[name])
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    asyncio.run(main())
