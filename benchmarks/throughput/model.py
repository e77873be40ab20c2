"""The scripted model, as a process: `model.py FOLDER PORT`. A reply depends on nothing but its request."""

import asyncio
import json
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic_core import from_json, to_json

from .workload import MODEL, Agent, Failed, Line, Script, load, signature

Json = dict[str, Any]


class Model:
    def __init__(self, scripts: Sequence[Script]) -> None:
        self._scripts = {script.lines[0]: script for script in scripts}

    def answer(self, request: Json) -> Json:
        """The next message. Raises Failed unless the request has the instructions, the tools and all said so far."""
        lines = list(_lines(request["messages"]))
        start = max((at for at, line in enumerate(lines) if line[0] == "user" and line in self._scripts), default=None)
        if start is None:
            raise Failed(f"No script starts with any of {str(lines)[:300]}")
        script = self._scripts[lines[start]]
        _check_agent(request, script.agent)
        lines = lines[start:] if script.handed_over else lines
        if lines != script.lines[: len(lines)]:
            at, sent = next((at, line) for at, line in enumerate(lines) if [line] != script.lines[at : at + 1])
            raise Failed(
                f"Line {at} of {script.lines[0][1][:40]!r} is {sent!r:.300}, not {script.lines[at:][:1]!r:.300}"
            )
        step = list(takewhile(lambda line: line[0] in ("assistant", "call"), script.lines[len(lines) :]))
        if not step or lines[-1][0] not in ("user", "result"):
            raise Failed(f"The model has nothing to say after line {len(lines)} of {script.lines[0][1][:40]!r}")
        calls = [
            {"id": f"call_{len(lines) + at:024}", "type": "function", "function": {"name": name, "arguments": given}}
            for at, (name, given) in enumerate(text.split(" ", 1) for kind, text in step if kind == "call")
        ]
        content = step[0][1] if step[0][0] == "assistant" else None
        return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def _check_agent(request: Json, agent: Agent) -> None:
    system = "".join(_text(each) for each in request["messages"] if each["role"] in ("system", "developer"))
    if agent.instructions not in system:
        raise Failed(f"A request of {agent.name} lacks its instructions")
    offered = {each["function"]["name"]: each["function"] for each in request.get("tools", ())}
    for choice in agent.choices:
        sent = offered.get(choice.name)
        if (
            sent is None
            or choice.description.strip() not in sent.get("description", "")
            or sent["parameters"].get("properties", {}).keys() != choice.parameters.get("properties", {}).keys()
        ):
            raise Failed(f"A request of {agent.name} lacks {choice.name}, its description or its parameters")


def _lines(messages: list[Json]) -> Iterator[Line]:
    for message in messages:
        role, text = message["role"], _text(message)
        if role == "tool":
            yield "result", text
        elif role in ("user", "assistant") and text:
            yield role, text
        for call in message.get("tool_calls") or ():
            yield "call", _signature(call["function"]["name"], call["function"]["arguments"])


def _text(message: Json) -> str:
    content: Any = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@cache
def _signature(name: str, arguments: str) -> str:
    return signature(name, json.loads(arguments or "{}"))


def main(folder: str, port: str) -> None:
    scripts, seconds = load(Path(folder, "model"))
    model, calls = Model(scripts), 0

    async def complete(request: web.Request) -> web.Response:
        nonlocal calls
        calls += 1
        body = await request.read()
        try:
            message = model.answer(from_json(body))
        except Failed as error:
            print(error, flush=True)
            return web.json_response({"error": {"message": str(error)}}, status=400)
        if seconds:
            await asyncio.sleep(seconds)
        read, written = len(body) // 4, len(to_json(message)) // 4
        reason = "tool_calls" if "tool_calls" in message else "stop"
        completion = {
            "id": "chatcmpl-scripted",
            "object": "chat.completion",
            "created": 1735689600,
            "model": MODEL,
            "choices": [{"index": 0, "finish_reason": reason, "message": message}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }
        return web.Response(body=to_json(completion), content_type="application/json")

    async def count(_: web.Request) -> web.Response:
        return web.json_response(calls)

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/calls", count)])
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, print=None, shutdown_timeout=0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
