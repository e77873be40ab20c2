"""An empty parent with an empty child: what Temporal alone costs for a delegated turn."""

from pathlib import Path
from typing import Any

from temporalio import workflow

from .chat import WORKFLOW, Chat
from .workload import Stage


@workflow.defn
class Child:
    @workflow.run
    async def run(self, text: str) -> str:
        return text


@workflow.defn(name=WORKFLOW)
class Parent(Chat):
    @workflow.run
    async def run(self, agent: str) -> None:
        await self.stay_open()

    async def turn(self, text: str) -> str:
        return await workflow.execute_child_workflow(Child.run, text)


def set_up(stage: Stage, folder: Path) -> tuple[list[Any], dict[str, Any]]:
    return [], {"workflows": [Parent, Child]}
