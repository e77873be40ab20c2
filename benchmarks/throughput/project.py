"""The workloads as a Retinue project: an agents file with a tools module beside it, and no setting changed."""

import json
from pathlib import Path
from typing import Any

from retinue.core import tool

from .workload import MODEL, QUEUE, Agent, Stage, load


def write_project(stage: Stage, folder: Path) -> Path:
    agents = {agent.name: _definition(agent) for agent in stage.agents}
    module = f"from {__name__} import functions\n\nglobals().update(functions({str(folder)!r}))\n"
    (folder / "tools.py").write_text(module, encoding="utf-8")
    file = folder / "agents.yaml"
    document = {"model": f"openai-chat:{MODEL}", "task_queue": QUEUE, "agents": agents}
    file.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    return file


def functions(folder: str) -> dict[str, Any]:
    stage: Stage = load(Path(folder, "stage"))
    return {
        each.name: tool(
            stage.function(each.name, Path(folder)),
            name=each.name,
            description=each.description,
            parameters=each.parameters,
            read_only=each.read_only,
        )
        for agent in stage.agents
        for each in agent.choices
        if each.kind in ("tool", "topic")
    }


def _definition(agent: Agent) -> dict[str, Any]:
    tools, topics, connected = list[str](), dict[str, Any](), dict[str, Any]()
    for each in agent.choices:
        if each.kind == "tool":
            tools.append(f"tools:{each.name}")
        elif each.kind == "topic":
            topics[each.name] = {"description": each.description, "run": f"tools:{each.name}"}
        elif each.kind == "prompt":
            prompt = each.description + " {{ task }}"
            topics[each.name] = {"description": each.description, "prompt": prompt, "inputs": {"task": {}}}
        else:
            connected[each.name] = {"reply": "direct"} if each.direct else {}
    role = {"description": agent.description} if agent.description else {"entry": True}
    return role | {"instructions": agent.instructions, "tools": tools, "topics": topics, "connected": connected}
