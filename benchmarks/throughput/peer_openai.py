"""The workloads on `temporalio-openai-agents`."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

from agents import Agent, FunctionTool, OpenAIProvider, RunConfig, Runner, RunResult
from openai import AsyncOpenAI
from temporalio import activity, workflow
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin

from .chat import WORKFLOW, Chat
from .workload import MODEL, STEPS, Choice, Stage

AGENTS: dict[str, Agent] = {}


async def _run(agent: str, items: Any) -> RunResult:
    return await Runner.run(AGENTS[agent], items, max_turns=STEPS, run_config=RunConfig(tracing_disabled=True))


@workflow.defn
class Connected:
    @workflow.run
    async def run(self, agent: str, task: str) -> str:
        return (await _run(agent, task)).final_output


@workflow.defn(name=WORKFLOW)
class Session(Chat):
    @workflow.init
    def __init__(self, agent: str) -> None:
        super().__init__()
        self._agent, self._items = agent, list[Any]()

    @workflow.run
    async def run(self, agent: str) -> None:
        await self.stay_open()

    async def turn(self, text: str) -> str:
        result = await _run(self._agent, [*self._items, {"role": "user", "content": text}])
        self._items = result.to_input_list()
        return result.final_output


def _tool(choice: Choice) -> FunctionTool:
    """As `activity_as_tool`, which cannot take a given schema. This one is spared validating the arguments."""

    async def invoke(context: Any, text: str) -> str:
        arguments = json.loads(text)
        if choice.kind == "agent":
            return await workflow.execute_child_workflow(Connected.run, args=[choice.name, arguments["task"]])
        return await workflow.execute_activity(choice.name, arguments, start_to_close_timeout=timedelta(seconds=60))

    return FunctionTool(choice.name, choice.description, choice.parameters, invoke, strict_json_schema=False)


def _activity(stage: Stage, name: str, folder: Path) -> Any:
    function = stage.function(name, folder)

    @activity.defn(name=name)
    async def call(arguments: dict[str, Any]) -> str:
        return await function(**arguments)

    return call


def set_up(stage: Stage, folder: Path, option: str = "") -> tuple[list[Any], dict[str, Any]]:
    for agent in stage.agents:
        tools: list[Any] = [_tool(choice) for choice in agent.choices]
        AGENTS[agent.name] = Agent(agent.name, instructions=agent.instructions, model=MODEL, tools=tools)
    plugin = OpenAIAgentsPlugin(
        model_params=ModelActivityParameters(use_local_activity=option == "local"),
        # The plugin's own default, but for Chat Completions, which the scripted model speaks.
        model_provider=OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0), use_responses=False),
    )
    names = [choice.name for agent in stage.agents for choice in agent.choices if choice.kind != "agent"]
    return [plugin], {"workflows": [Session, Connected], "activities": [_activity(stage, n, folder) for n in names]}
