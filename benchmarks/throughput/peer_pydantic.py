"""The workloads on `pydantic-ai-slim[temporal]`."""

from pathlib import Path
from typing import Any

from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelMessage, Tool, UsageLimits
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow

from .chat import WORKFLOW, Chat
from .workload import MODEL, STEPS, Choice, Stage

AGENTS: dict[str, Agent] = {}


@workflow.defn(name=WORKFLOW)
class Session(Chat):
    @workflow.init
    def __init__(self, agent: str) -> None:
        super().__init__()
        self._agent, self._messages = AGENTS[agent], list[ModelMessage]()

    @workflow.run
    async def run(self, agent: str) -> None:
        await self.stay_open()

    async def turn(self, text: str) -> str:
        limits = UsageLimits(request_limit=STEPS)
        result = await self._agent.run(text, message_history=self._messages, usage_limits=limits)
        self._messages = result.all_messages()
        return result.output


def _tool(stage: Stage, choice: Choice, folder: Path) -> Tool:
    async def delegate(task: str) -> str:
        return (await AGENTS[choice.name].run(task)).output

    described = (choice.name, choice.description, choice.parameters)
    if choice.kind == "agent":
        return Tool.from_schema(delegate, *described, metadata={"temporal": {"child_workflow": {}}})
    return Tool.from_schema(stage.function(choice.name, folder), *described)


def set_up(stage: Stage, folder: Path) -> tuple[list[Any], dict[str, Any]]:
    # An instance, since a name would be resolved inside the workflow. Temporal does the retrying.
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0)))
    for agent in stage.agents:
        AGENTS[agent.name] = Agent(
            model,
            name=agent.name,
            instructions=agent.instructions,
            tools=[_tool(stage, choice, folder) for choice in agent.choices],
            capabilities=[TemporalDurability()],
        )
    return [PydanticAIPlugin()], {"workflows": [Session], "plugins": [AgentPlugin(each) for each in AGENTS.values()]}
