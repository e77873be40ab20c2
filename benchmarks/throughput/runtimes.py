"""How each runtime's worker is installed and started, and how a message reaches it."""

import json
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import temporalio.client
from temporalio.common import WorkflowIDConflictPolicy

from retinue.client import Client
from retinue.core.wire import digest

from .chat import UPDATE, WORKFLOW
from .project import write_project
from .workload import QUEUE, Failed, Stage

HERE = Path(__file__).parent
SCRIPTS = Path(sysconfig.get_path("scripts"))
PACKAGES = {"retinue", "temporalio", "temporalio-openai-agents", "openai-agents", "openai", "pydantic-ai-slim"}


@dataclass(frozen=True)
class Retinue:
    """The real `retinue worker`. `prefix` goes before its command, and `python_options` after its Python."""

    prefix: Sequence[str] = ()
    python_options: Sequence[str] = ()

    def python(self) -> str:
        return sys.executable

    def command(self, stage: Stage, folder: Path, address: str) -> list[str]:
        worker = [str(SCRIPTS / "retinue"), "worker", "-f", str(write_project(stage, folder)), "--address", address]
        return [*self.prefix, self.python(), *self.python_options, *worker]

    async def connect(self, address: str) -> Client:
        return await Client.connect(address, task_queue=QUEUE)

    async def send(self, client: Client, session: str, agent: str, text: str, first: bool) -> str | None:
        turn = await client.run(text, session=session, agent=agent, user="bench")
        if turn.status != "replied":
            raise Failed(f"A turn of {session} is {turn.status}: {turn.reply}")
        return turn.reply


@dataclass(frozen=True)
class Peer:
    """A module beside this one. If it has a file of pinned versions, it gets an environment of its own."""

    module: str
    options: Sequence[str] = ()

    def python(self) -> str:
        """Makes the environment on first use."""
        pins = HERE / f"{self.module}.txt"
        if not pins.exists():
            return sys.executable
        folder = HERE / ".cache" / f"{self.module}-{digest(pins.read_bytes(), sys.version)[:8]}"
        python = str(folder / "bin" / "python")
        if not (folder / "installed").exists():
            uv = shutil.which("uv", path=SCRIPTS) or shutil.which("uv")
            if uv is None:
                raise Failed("The peers are installed with uv, which is missing. Run `make install`.")
            print(f"Installing {pins.name} in {folder}, once.", file=sys.stderr)
            make = [uv, "venv", "--quiet", "--clear", "--python", sys.executable, str(folder)]
            fill = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, "-r", str(pins)]
            if subprocess.call(make) or subprocess.call(fill):
                raise Failed(f"Cannot install {pins}. uv has said why above.")
            (folder / "installed").touch()
        return python

    def command(self, stage: Stage, folder: Path, address: str) -> list[str]:
        return [self.python(), "-m", f"{__package__}.serve", self.module, str(folder), address, *self.options]

    async def connect(self, address: str) -> temporalio.client.Client:
        return await temporalio.client.Client.connect(address)

    async def send(self, client: temporalio.client.Client, session: str, agent: str, text: str, first: bool) -> str:
        if not first:
            return await client.get_workflow_handle(session).execute_update(UPDATE, text)
        start = temporalio.client.WithStartWorkflowOperation(
            WORKFLOW, agent, id=session, task_queue=QUEUE, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING
        )
        return await client.execute_update_with_start_workflow(UPDATE, text, start_workflow_operation=start)


Runtime = Retinue | Peer

RUNTIMES: dict[str, Runtime] = {
    "retinue": Retinue(),
    "openai": Peer("peer_openai"),
    "openai-local": Peer("peer_openai", ["local"]),
    "openai-tuned": Peer("peer_openai", ["tuned"]),
    "pydantic-ai": Peer("peer_pydantic"),
    "floor": Peer("floor"),
}
DEFAULT_PEERS = ("openai", "pydantic-ai")
"""Those that ratios are taken against. `openai-local` gives up durability."""


def versions(runtime: Runtime) -> dict[str, str]:
    code = "import json, importlib.metadata as m; print(json.dumps({d.name: d.version for d in m.distributions()}))"
    installed = json.loads(subprocess.check_output([runtime.python(), "-I", "-c", code]))
    return {name: version for name, version in sorted(installed.items()) if name.replace("_", "-") in PACKAGES}
