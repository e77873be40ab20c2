"""Kills and pauses processes at random moments, and starts again whatever has died."""

import asyncio
import random
import signal
from collections import Counter

from retinue.workflows.jobs import HEARTBEAT

WORKER_FAULTS = ["worker killed", "worker paused", "worker paused past its heartbeat"]
SERVER_FAULT = "server killed"


class Faults:
    """The seed fixes each process's faults and the gaps between them. What they interrupt is up to the machine."""

    def __init__(self, seed, count, server, workers):
        self._seed, self._down = seed, set()
        on_server = -(-count // 6)
        kinds = [WORKER_FAULTS[at % len(WORKER_FAULTS)] for at in range(count - on_server)]
        random.Random(seed).shuffle(kinds)
        self._plans = {server: [SERVER_FAULT] * on_server}
        self._plans |= {worker: kinds[at :: len(workers)] for at, worker in enumerate(workers)}
        self._server = server
        self.made, self.exits = Counter(), Counter()

    async def make(self, due):
        """Each fault waits until `due()` is true."""
        await asyncio.gather(*(self._afflict(process, due) for process in self._plans))

    async def supervise(self):
        """As a service manager would."""
        while True:
            for process in self._plans:
                if process.ended and process not in self._down:
                    if process.popen.returncode != -signal.SIGKILL:
                        self.exits[f"{process.name}: {process.said.strip().rpartition(chr(10))[2][:40]}"] += 1
                    process.start()
            await asyncio.sleep(0.1)

    def retire(self, processes):
        self._down.update(processes)
        for process in processes:
            process.kill()

    async def _afflict(self, process, due):
        dice = random.Random(f"{self._seed}-{process.name}")
        for kind in self._plans[process]:
            while not due():
                await asyncio.sleep(0.2)
            await process.ready()
            await asyncio.sleep(dice.uniform(6, 22) if process is self._server else dice.uniform(1, 5))
            self.made[kind] += 1
            if "killed" in kind:
                self._down.add(process)
                process.kill()
                await asyncio.sleep(dice.uniform(0, 3))
                self._down.remove(process)
            else:
                paused = process.popen
                paused.send_signal(signal.SIGSTOP)
                await asyncio.sleep(dice.uniform(0.5, 4) + HEARTBEAT.total_seconds() * ("heartbeat" in kind))
                paused.send_signal(signal.SIGCONT)
