"""One measurement: a new server with an empty database, a new model and a new worker, all stopped at the end."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import temporalio.client
import temporalio.service

from retinue.client import embedded

from .runtimes import HERE, Runtime
from .workload import Failed, Session, Workload

TURN_TIMEOUT = 120
STOP_TIMEOUT = 20
"""A profiler needs a while to write what it has."""


@dataclass
class Rig:
    runtime: Runtime
    folder: Path
    model_url: str
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict[str, subprocess.Popen[bytes]])
    client: Any = None
    temporal: Any = None
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    async def measure(self, sessions: Sequence[Session], concurrency: int) -> dict[str, Any]:
        """Raises Failed unless every reply, and the number of model and tool calls, is as expected."""
        named = {f"s-{next(self._numbers):010}": session for session in sessions}
        calls, cpu, started = await self.calls(), self._cpu(), time.perf_counter()
        await self.watching(self._drive(named, concurrency))
        seconds = time.perf_counter() - started
        cpu = {name: used - cpu[name] for name, used in self._cpu().items()}
        calls = {name: count - calls[name] for name, count in (await self.calls()).items()}
        expected = {name: sum(getattr(each, name) for each in sessions) for name in calls}
        if calls != expected:
            raise self._failed(f"The calls made were {calls}, not {expected}.")
        history = Counter[str]()
        for name in named:
            await _add_history(self.temporal, name, None, history)
        turns = sum(len(each.turns) for each in sessions)
        return {
            "seconds": seconds,
            "turns_per_second": turns / seconds,
            **{f"{name}_cpu_ms_per_turn": 1000 * used / turns for name, used in cpu.items()},
            "history_bytes_per_conversation": history["history_bytes"] / len(sessions),
            "history_bytes_per_turn": history["history_bytes"] / turns,
            **history,
            **calls,
        }

    async def warm_up(self, workload: Workload) -> None:
        if not workload.warm_up:
            return
        # A first turn's late imports can trip Temporal's deadlock detector, which fails that one message.
        with contextlib.suppress(Failed):
            await self.watching(self._drive({"first": workload.warm_up[0]}, 1))
        await self.measure(workload.warm_up, workload.concurrency)

    async def calls(self) -> dict[str, int]:
        async with aiohttp.request("GET", f"{self.model_url}/calls") as response:
            return {"model_calls": await response.json(), "tool_calls": (self.folder / "tally").stat().st_size}

    async def watching(self, work: Awaitable[Any]) -> Any:
        """Gives up as soon as a process ends."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=0.5))[0]:
                self._check_alive()
            return task.result()
        except Failed:
            raise
        except Exception as error:
            raise self._failed(repr(error)) from error
        finally:
            task.cancel()

    @contextlib.contextmanager
    def running(self, name: str, command: Sequence[str], stop: signal.Signals = signal.SIGKILL) -> Generator[None]:
        # The caller's own settings must not reach a worker, nor its keys.
        foreign = ("RETINUE_", "TEMPORAL_", "OPENAI_", "OTEL_", "LOGFIRE_")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(foreign)} | {
            "PYTHONPATH": str(HERE.parent.parent),
            "RETINUE_HOME": str(self.folder / "home"),
            "OPENAI_BASE_URL": f"{self.model_url}/v1",
            "OPENAI_API_KEY": "unused",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "TEMPORAL_VERSION_CHECK_DISABLED": "1",
            "no_proxy": "127.0.0.1",
        }
        with (self.folder / f"{name}.log").open("wb") as log:
            process = self.processes[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        try:
            yield
        finally:
            for each in (stop, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, each)
                    process.wait(STOP_TIMEOUT)

    async def _drive(self, sessions: dict[str, Session], concurrency: int) -> None:
        waiting = iter(sessions.items())

        async def user() -> None:
            for name, session in waiting:
                for at, (text, expected) in enumerate(session.turns):
                    async with asyncio.timeout(TURN_TIMEOUT):
                        reply = await self.runtime.send(self.client, name, session.agent, text, not at)
                    if reply != expected:
                        raise self._failed(f"The reply to {text!r:.100} was {reply!r:.200}, not {expected!r:.200}.")

        try:
            async with asyncio.TaskGroup() as users:
                for _ in range(concurrency):
                    users.create_task(user())
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None

    def _cpu(self) -> dict[str, float]:
        """Seconds used so far by each process, with its threads and children."""
        self._check_alive()
        roots = {name: psutil.Process(process.pid) for name, process in self.processes.items()}
        trees = {name: [root, *root.children(recursive=True)] for name, root in roots.items()}
        used = {name: sum(sum(each.cpu_times()[:4]) for each in tree) for name, tree in trees.items()}
        return used | {"driver": time.process_time()}

    def _check_alive(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise self._failed(f"The {name} has stopped with status {process.returncode}.")

    def _failed(self, why: str) -> Failed:
        """With the end of each process's log."""
        ends = {name: (self.folder / f"{name}.log").read_text(errors="replace").splitlines() for name in self.processes}
        shown = [f"  {name}: {line[:600]}" for name, lines in ends.items() for line in lines[-12:] if line]
        return Failed("\n".join([why, *shown]))


@contextlib.asynccontextmanager
async def warmed_up(runtime: Runtime, workload: Workload) -> AsyncGenerator[Rig]:
    binary, server, port = (
        await embedded.temporal_binary(),
        embedded.Server(embedded.free_port(), 0),
        embedded.free_port(),
    )
    with tempfile.TemporaryDirectory(prefix="retinue-bench-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        workload.save(folder)
        rig = Rig(runtime, folder, f"http://127.0.0.1:{port}")
        stack.enter_context(rig.running("model", [sys.executable, "-m", f"{__package__}.model", name, str(port)]))
        stack.enter_context(rig.running("server", embedded.command(binary, server, folder / "temporal.db")))
        rig.temporal = await rig.watching(_once_up(lambda: _with_namespace(server.address)))
        worker = runtime.command(workload.stage, folder, server.address)
        stack.enter_context(rig.running("worker", worker, signal.SIGINT))
        await rig.watching(_once_up(rig.calls))
        rig.client = await runtime.connect(server.address)
        await rig.warm_up(workload)
        yield rig


async def _with_namespace(address: str) -> temporalio.client.Client:
    client = await temporalio.client.Client.connect(address)
    await client.count_workflows()
    return client


async def _once_up(ask: Callable[[], Awaitable[Any]]) -> Any:
    async with asyncio.timeout(embedded.START_TIMEOUT):
        while True:
            with contextlib.suppress(RuntimeError, aiohttp.ClientError, temporalio.service.RPCError):
                return await ask()
            await asyncio.sleep(0.05)


async def _add_history(client: temporalio.client.Client, workflow: str, run: str | None, total: Counter[str]) -> None:
    """Adds the serialized events of a workflow, with its earlier runs and all its children."""
    total["workflows"] += 1
    async for event in client.get_workflow_handle(workflow, run_id=run).fetch_history_events():
        total.update(
            history_bytes=event.ByteSize(),
            history_events=1,
            activities=int(event.HasField("activity_task_scheduled_event_attributes")),
            local_activities=int(event.marker_recorded_event_attributes.marker_name == "core_local_activity"),
        )
        if earlier := event.workflow_execution_started_event_attributes.continued_execution_run_id:
            await _add_history(client, workflow, earlier, total)
        if child := event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id:
            await _add_history(client, child, None, total)
