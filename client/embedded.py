"""The embedded server: Temporal's dev server on loopback, shared by every command that is running."""

import asyncio
import contextlib
import fcntl
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client

from ..activities.home import home
from ..activities.payloads import KEYS
from ..core.errors import RetinueError
from ..core.wire import digest
from . import keeper

VERSION = "1.7.0"
RETENTION_DAYS = 3650
START_TIMEOUT = 60

# Without these, each hop between workflows and activities waits for a 50 ms poll.
SETTINGS = {
    "history.transferProcessorMaxPollRPS": "2000",
    "system.enableActivityEagerExecution": "true",
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
}


@dataclass(frozen=True)
class Server:
    port: int
    ui_port: int
    codec_port: int = 0
    """Where the Web UI expects the codec endpoint, if encryption is on."""

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def ui(self) -> str:
        return f"http://127.0.0.1:{self.ui_port}"


@contextlib.asynccontextmanager
async def embedded_server(folder: Path | None = None) -> AsyncGenerator[Server]:
    """Starts the server unless it is up. The last user to leave stops it, and its data stays in `folder`."""
    folder = folder or home("server")
    try:
        with (folder / "users.lock").open("ab") as users:
            await asyncio.to_thread(fcntl.flock, users, fcntl.LOCK_SH)
            with (folder / "starting.lock").open("ab") as starting:
                await asyncio.to_thread(fcntl.flock, starting, fcntl.LOCK_EX)
                try:
                    server = await _ensure(folder)
                except RetinueError:
                    # Another program can take a port between our choosing it and the server binding it.
                    if _alive(folder) or not (folder / "server.log").exists():
                        raise
                    server = await _ensure(folder)
            yield server
    finally:
        await _until_stopped(folder)


def command(binary: str, server: Server, database: Path) -> list[str]:
    """The dev server's command line."""
    ui = ["--ui-port", str(server.ui_port)] if server.ui_port else ["--headless"]
    ui += ["--ui-codec-endpoint", f"http://127.0.0.1:{server.codec_port}"] if server.codec_port else []
    return [
        *(binary, "server", "start-dev", "--ip", "127.0.0.1", "--port", str(server.port), *ui),
        *("--db-filename", str(database), "--sqlite-pragma", "journal_mode=WAL", "--log-level", "error"),
        *(part for name, value in SETTINGS.items() for part in ("--dynamic-config-value", f"{name}={value}")),
    ]


async def temporal_binary() -> str:
    """The `temporal` on PATH, or else conda-forge's, installed once."""
    if found := shutil.which("temporal"):
        return found
    prefix = platformdirs.user_cache_path("retinue", ensure_exists=True) / f"temporal-{VERSION}"
    with prefix.with_name(f"{prefix.name}.lock").open("ab") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists() or not (prefix / "bin" / "temporal").exists():
            print(f"Installing the Temporal CLI {VERSION} from conda-forge, once.", file=sys.stderr)
            # In a process of its own, so that its memory and threads do not stay with a worker.
            installer = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",
                str(Path(__file__).with_name("install.py")),
                f"temporalio-cli =={VERSION}",
                str(prefix),
                stderr=subprocess.PIPE,
            )
            _, errors = await installer.communicate()
            if not (prefix / "installed").exists():
                cause = "".join(errors.decode(errors="replace").strip().splitlines()[-1:])
                raise RetinueError(f"Cannot install the Temporal CLI ({cause}). Put `temporal` on your PATH.")
    return str(prefix / "bin" / "temporal")


def queue_for(file: Path) -> str:
    """The default task queue of a project, which keeps two projects on one server apart."""
    return f"retinue-{digest(os.fsencode(file.resolve()))[:8]}"


def register(file: Path, task_queues: list[str]) -> None:
    """Notes which project serves these queues, so that any command can bring up a session's worker."""
    for queue in task_queues:
        note = home("projects") / digest(queue)
        draft = note.with_suffix(f".{os.getpid()}")
        draft.write_bytes(os.fsencode(file.absolute()))
        draft.replace(note)


def project_of(task_queue: str) -> Path | None:
    note = home("projects") / digest(task_queue)
    return Path(os.fsdecode(note.read_bytes())) if note.exists() else None


@contextlib.contextmanager
def standing_worker(task_queues: list[str]) -> Generator[None]:
    """Tells other commands that these queues have a worker, so that they need not bring their own."""
    with contextlib.ExitStack() as held:
        for queue in task_queues:
            fcntl.flock(held.enter_context(_standing(queue).open("ab")), fcntl.LOCK_SH)
        yield


def has_standing_worker(task_queue: str) -> bool:
    with _standing(task_queue).open("ab") as lock:
        # Another command's probe holds the lock exclusively, and a worker shares it.
        return not keeper.try_lock(lock, fcntl.LOCK_EX) and keeper.try_lock(lock, fcntl.LOCK_SH)


def _standing(task_queue: str) -> Path:
    return home("projects") / f"{digest(task_queue)}.lock"


def free_port(preferred: int = 0) -> int:
    """Below the range from which the kernel hands out ports, so that no new connection takes it meanwhile."""
    for port in filter(None, [preferred, *random.SystemRandom().sample(range(10_000, 32_000), 100)]):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return port
    raise RetinueError("No port on 127.0.0.1 is free for the embedded server.")


async def _ensure(folder: Path) -> Server:
    ports, ready = folder / "ports.json", folder / "retention-set"
    server = Server(**json.loads(ports.read_text())) if ports.exists() else Server(0, 0)
    with (folder / "alive.lock").open("ab") as alive:
        if keeper.try_lock(alive, fcntl.LOCK_EX):
            binary = await temporal_binary()
            # The same ports as last time keep links to the Web UI working.
            codec_port = free_port(server.codec_port) if KEYS in os.environ else 0
            server = Server(free_port(server.port), free_port(server.ui_port), codec_port)
            (draft := ports.with_suffix(".new")).write_text(json.dumps(vars(server)))
            draft.replace(ports)
            database = folder / "temporal.db"
            if not database.exists():
                ready.unlink(missing_ok=True)
            keep = [sys.executable, "-IS", keeper.__file__, str(folder / "users.lock"), str(alive.fileno())]
            with (folder / "server.log").open("wb") as log:
                process = subprocess.Popen(
                    [*keep, *command(binary, server, database)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[alive.fileno()],
                    start_new_session=True,
                    env=os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
                )
            threading.Thread(target=process.wait, daemon=True).start()
    client = await _until_up(folder, server)
    if not ready.exists():
        config = NamespaceConfig()
        config.workflow_execution_retention_ttl.FromSeconds(RETENTION_DAYS * 86400)
        await client.workflow_service.update_namespace(
            UpdateNamespaceRequest(namespace="default", config=config), retry=True
        )
        ready.touch()
    return server


async def _until_up(folder: Path, server: Server) -> Client:
    deadline = time.monotonic() + START_TIMEOUT
    while _alive(folder) and time.monotonic() < deadline:
        with socket.socket() as probe:
            listening = probe.connect_ex(("127.0.0.1", server.port)) == 0
        # It listens a moment before it takes calls.
        with contextlib.suppress(RuntimeError):
            if listening:
                return await Client.connect(server.address)
        await asyncio.sleep(0.02)
    said = (folder / "server.log").read_text(errors="replace").strip()[-500:]
    raise RetinueError(f"The embedded Temporal server did not start. Its data is in {folder}. It said: {said}")


async def _until_stopped(folder: Path) -> None:
    """Returns at once if another command still uses the server."""
    for _ in range(250):
        if not _alive(folder):
            return
        with (folder / "users.lock").open("ab") as users:
            if not keeper.try_lock(users, fcntl.LOCK_EX) and keeper.try_lock(users, fcntl.LOCK_SH):
                return
        await asyncio.sleep(0.02)


def _alive(folder: Path) -> bool:
    with (folder / "alive.lock").open("ab") as alive:
        return not keeper.try_lock(alive, fcntl.LOCK_SH)
