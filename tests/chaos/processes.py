"""Real servers and workers, to be killed, paused and started again."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import temporalio.client
from support import RETINUE, environment, until

from retinue.client import embedded


class Process:
    """Each start adds to one log. Leaving the `with` block kills it."""

    def __init__(self, name, command, folder, **variables):
        self.name, self._command, self._folder = name, command, folder
        self._log = folder / f"{name}.log"
        self.environment = environment(
            RETINUE_HOME=folder / "home", OPENAI_API_KEY="unused", TEMPORAL_VERSION_CHECK_DISABLED=1, **variables
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self._log.open("ab") as log:
            self._since = log.tell()
            self.popen = subprocess.Popen(
                self._command, cwd=self._folder, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @property
    def ended(self):
        return self.popen.poll() is not None

    @property
    def said(self):
        """Since its last start."""
        return self._log.read_bytes()[self._since :].decode(errors="replace")


class Server(Process):
    """Starts again on the same port and database."""

    def __init__(self, binary, folder):
        self._where = embedded.Server(embedded.free_port(), 0)
        self.address = self._where.address
        super().__init__("server", embedded.command(binary, self._where, folder / "temporal.db"), folder)

    async def ready(self):
        """Returns a client."""

        async def connected():
            with contextlib.suppress(OSError, RuntimeError, temporalio.service.RPCError):
                socket.create_connection(("127.0.0.1", self._where.port)).close()
                client = await temporalio.client.Client.connect(self.address)
                await client.count_workflows()
                return client

        return await until(connected, 120)


class Worker(Process):
    """`retinue worker` on the folder's agents file. `patch` is Python that the process runs first."""

    def __init__(self, name, folder, address, patch="", **variables):
        patched = [sys.executable, "-c", f"{patch}\nfrom retinue.cli.main import main\nmain()"]
        command = [*(patched if patch else [RETINUE]), "worker"]
        super().__init__(name, command, Path(folder), TEMPORAL_ADDRESS=address, **variables)

    async def ready(self):
        await until(lambda: not self.ended and "Serving " in self.said, 120)
