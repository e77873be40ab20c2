"""One run, from an empty database to a verdict."""

import asyncio
import contextlib
import os
import random
import time
from collections import Counter
from pathlib import Path

from retinue.client import Client, NotFound, embedded
from retinue.testing import ScriptedModel

from . import ledger, work
from .driver import Driver
from .faults import Faults
from .judge import judge, outcomes, times_done
from .processes import Server, Worker

AT_ONCE = 40


async def run(folder, *, seed, sessions, faults, limit, patch=""):
    """Returns counts, and under `breaches` all that went wrong. Sessions get `limit` seconds in all."""
    started, orders, breaches = time.monotonic(), work.draw(seed, sessions), []
    provider = work.Provider(seed, orders, folder / "ledger")
    with ScriptedModel() as model, contextlib.ExitStack() as running:
        for agent in ("front", "middle", "teller"):
            model.script(agent, provider)
        work.write_project(folder, model.url)
        server = running.enter_context(Server(await embedded.temporal_binary(), folder))
        client = Client(await server.ready())
        workers = [
            running.enter_context(Worker(name, folder, server.address, patch, PYTHONPATH=Path(__file__).parent.parent))
            for name in ("worker-1", "worker-2")
        ]
        await asyncio.gather(*(each.ready() for each in workers))
        driver, trouble, dice = Driver(client, folder), Faults(seed, faults, server, workers), random.Random(seed)
        room, begun = asyncio.Semaphore(AT_ONCE), []

        async def user(at, session, delay):
            # Sessions and faults keep in step, so that on any machine each fault finds work under way.
            while trouble.made.total() < at * faults // sessions:
                await asyncio.sleep(0.2)
            await asyncio.sleep(delay)
            async with room:
                begun.append(session)
                await driver.converse(session, orders[session])

        running.callback(asyncio.create_task(trouble.supervise()).cancel)
        try:
            async with asyncio.timeout(limit), asyncio.TaskGroup() as tasks:
                tasks.create_task(trouble.make(lambda: len(begun) * faults >= trouble.made.total() * sessions))
                for at, session in enumerate(orders):
                    tasks.create_task(user(at, session, dice.uniform(0, 3)))
        except TimeoutError:
            breaches.append(f"The run did not end in {limit} s.")

        # The audit needs no worker, and with none left the ledger is final.
        trouble.retire(workers)
        audits = {}
        async with asyncio.timeout(60 + sessions):
            for session in orders:
                with contextlib.suppress(NotFound):
                    audits[session] = await driver.insist(client.audit, session)
            breaches += [f"{each.id} is still open" for each in await driver.insist(client.inbox)]

    lines = ledger.read(folder / "ledger")
    return {
        "seed": seed,
        "sessions": sessions,
        "faults": dict(trouble.made),
        "provider_faults": dict(provider.faults),
        **_counts(orders, lines, audits),
        "errors_that_the_driver_retried": dict(driver.errors),
        "processes_that_exited_by_themselves": dict(trouble.exits),
        "seconds": round(time.monotonic() - started),
        "load_average": round(os.getloadavg()[1], 1),
        "breaches": breaches + judge(orders, lines, audits),
    }


def _counts(orders, lines, audits):
    writes = [(session, write) for session in orders for order in orders[session] for write in order.writes]
    done = {write.ref: times_done(line for line in lines if line.get("ref") == write.ref) for _, write in writes}
    said = {write.ref: outcomes(audits.get(session, []), write.ref) for session, write in writes}
    unknown = [write for _, write in writes if "unknown" in said[write.ref]]
    events = [each for audit in audits.values() for each in audit]
    return {
        "turns": dict(Counter(line["status"] for line in lines if line["kind"] == "ended")),
        "delegations": sum(each.kind == "handover" for each in events),
        "requests": dict(Counter(each.ending for each in events if each.kind == "settled")),
        "receipts": dict(Counter(line["status"] for line in lines if line["kind"] == "receipt")),
        "writes_ordered": len(writes),
        "writes_done": sum(done.values()),
        "writes_unknown": len(unknown),
        "writes_unknown_and_done": sum(done[write.ref] > 0 for write in unknown),
        "writes_unknown_whose_tool_raised": sum(write.trouble == "raise" and done[write.ref] > 0 for write in unknown),
        "calls_to_write": dict(Counter(status for statuses in said.values() for status in statuses)),
    }
