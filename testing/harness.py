"""Runs agents on a real Temporal server and worker, with a scripted model in place of each real one."""

import contextlib
import secrets
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import temporalio.client

from ..activities.archive import Records
from ..activities.encryption import with_encryption
from ..activities.project import Project
from ..client import Client, OpenRequest, Receipt
from ..core import keys
from ..core.definitions import Definitions
from ..core.transcript import Status
from ..worker import serving
from .model import ScriptedModel


class TestProject(Project):
    """Gives each approver a key made for the test, so that no real private key is needed."""

    __test__ = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.keys: dict[str, keys.PrivateKey] = {}
        """By the text of the approver's `key`, so that changing that text withdraws the key."""
        super().__init__(*args, **kwargs)

    def public_key(self, approver: str, key: str) -> str:
        return keys.public_line(self.keys.setdefault(key, keys.PrivateKey.generate()))


class Harness(Client):
    """A client with a worker behind it. It has a task queue of its own, unless the definitions name one."""

    def __init__(self, temporal: temporalio.client.Client, project: TestProject, model: ScriptedModel) -> None:
        catalog = project.current()
        super().__init__(with_encryption(temporal), catalog.queue_of(catalog.entries[0]))
        self.project, self.model = project, model
        self.archive = Records.of(self.temporal, catalog.definitions.archive, project.folder)
        self.worker_options: dict[str, Any] = {}
        self._workers = contextlib.AsyncExitStack()

    def key(self, approver: str) -> keys.PrivateKey:
        return self.project.keys[self.project.current().definitions.approvers[approver].key]

    async def approve_as(self, approver: str, request: OpenRequest | str) -> Receipt:
        return await self.approve(request, self.key(approver))

    async def reject_as(self, approver: str, request: OpenRequest | str, reason: str = "") -> Receipt:
        return await self.reject(request, self.key(approver), reason)

    async def called(self, session: str, status: Status | None = None) -> list[str]:
        """Every call in the tree, in the order chosen, as `agent.name`. With `status`, those that ended so."""
        events = await self.audit(session)
        ended = {(e.workflow_id, e.call) for e in events if e.kind == "result" and e.used and e.status == status}
        calls = [event for event in events if event.kind == "call"]
        return [f"{e.agent}.{e.name}" for e in calls if status is None or (e.workflow_id, e.call) in ended]

    async def start_worker(self) -> None:
        """A new worker has nothing cached, as after a restart."""
        await self._workers.enter_async_context(serving(self.temporal, self.project, **self.worker_options))

    async def stop_worker(self) -> None:
        await self._workers.aclose()


@contextlib.asynccontextmanager
async def harness(
    temporal: temporalio.client.Client,
    agents: str | Path | Definitions = "agents.yaml",
    *,
    scripted: bool = True,
    **worker_options: Any,
) -> AsyncGenerator[Harness]:
    """With `scripted=False`, agents use the planners that their definitions name.

    The archive is not scheduled unless you pass `archive=True`.
    """
    with ScriptedModel() as model:
        queue = f"test-{secrets.token_hex(4)}"
        running = Harness(temporal, TestProject(agents, queue, stand_in=model.for_agent if scripted else None), model)
        running.worker_options = {"archive": False, **worker_options}
        await running.start_worker()
        try:
            yield running
        finally:
            await running.stop_worker()
