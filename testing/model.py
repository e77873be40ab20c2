"""A language model that follows a script, served over HTTP on loopback in OpenAI's chat format."""

import contextlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from ..core.definitions import Model
from ..core.errors import suggest
from ..core.wire import Values


@dataclass(frozen=True)
class Prompt:
    """One request that the model received."""

    agent: str
    body: Values

    @property
    def text(self) -> str:
        """Everything in the request, to search for what the agent saw."""
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def tools(self) -> list[str]:
        return [each["function"]["name"] for each in self.body.get("tools", [])]

    @property
    def message(self) -> str:
        """The last thing said in the user's role: a message, a task or a topic's prompt."""
        return self._turn[0]["content"]

    @property
    def results(self) -> list[str]:
        """The results of the calls made since that message."""
        return [each["content"] for each in self._turn if each["role"] == "tool"]

    @property
    def step(self) -> int:
        """How many steps the agent has taken since that message."""
        return sum(each["role"] == "assistant" for each in self._turn)

    @property
    def _turn(self) -> list[Values]:
        messages: list[Values] = self.body["messages"]
        return messages[max(index for index, each in enumerate(messages) if each["role"] == "user") :]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Values


@dataclass(frozen=True)
class Raw:
    """An HTTP response to send as it is, such as a provider's error."""

    status: int
    body: Any
    headers: dict[str, str] = field(default_factory=dict[str, str])


Reply = str | ToolCall | Sequence[ToolCall] | Raw
Step = Reply | Callable[[Prompt], Reply]


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A step in which the model calls a tool, topic or agent. A list of them is one step."""
    return ToolCall(name, arguments)


class ScriptedModel:
    """Serves until closed. Each reply reports 10 input tokens and 5 output tokens."""

    def __init__(self) -> None:
        self.prompts: list[Prompt] = []
        self._agents: set[str] = set()
        self._scripts: list[tuple[str, str, Sequence[Step]]] = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def script(self, agent: str, *steps: Step, when: str = "") -> None:
        """What the agent does in a turn whose message contains `when`. The latest script that fits is used.

        After its last step, the agent replies with the results of its calls. A function in last place
        serves every later step too. A prompt topic asks as its agent, with its prompt as the message.
        """
        self._agents.add(agent)
        self._scripts.append((agent, when, steps))

    def seen_by(self, agent: str) -> str:
        """Everything that the agent's model was sent."""
        # A misspelt name would make `assert secret not in seen_by(...)` pass whatever happened.
        if agent not in {*self._agents, *(prompt.agent for prompt in self.prompts)}:
            raise LookupError(f"There is no agent {agent!r}. {suggest(agent, self._agents)}")
        return "\n".join(prompt.text for prompt in self.prompts if prompt.agent == agent)

    def for_agent(self, agent: str) -> Model:
        """The model's name tells the server who is asking."""
        self._agents.add(agent)
        return Model(name=f"openai-chat:{agent}", base_url=self.url)

    def _answer(self, prompt: Prompt) -> Reply:
        self.prompts.append(prompt)
        for agent, when, steps in reversed(self._scripts):
            if agent == prompt.agent and when in prompt.message:
                if prompt.step >= len(steps) and not (steps and callable(steps[-1])):
                    return "\n".join(prompt.results)
                step = steps[min(prompt.step, len(steps) - 1)]
                return step(prompt) if callable(step) else step
        raise LookupError(f"{prompt.agent} has no script for {prompt.message[:200]!r}")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    answer: Callable[[Prompt], Reply]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A caller that was cancelled or killed hangs up, which is no fault of the model."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        assert isinstance(self.server, _Server)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply = self.server.answer(Prompt(body["model"], body))
        except Exception as error:
            reply = Raw(400, {"error": {"message": f"The script failed: {error!r}"}})
        response = reply if isinstance(reply, Raw) else _completion(reply, body)
        data = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(data))} | response.headers
        for name, value in headers.items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are kept in `ScriptedModel.prompts`."""


def _completion(reply: str | ToolCall | Sequence[ToolCall], request: Values) -> Raw:
    message: Values = {"role": "assistant", "content": reply if isinstance(reply, str) else None}
    if not isinstance(reply, str):
        message["tool_calls"] = [
            {
                "index": index,
                "id": f"call_{index}",
                "type": "function",
                "function": {"name": each.name, "arguments": json.dumps(each.arguments)},
            }
            for index, each in enumerate([reply] if isinstance(reply, ToolCall) else reply)
        ]
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    common = {"id": "scripted", "created": 1, "model": request["model"], "usage": usage}
    choice = {"index": 0, "finish_reason": "stop" if isinstance(reply, str) else "tool_calls"}
    if not request.get("stream"):
        return Raw(200, common | {"object": "chat.completion", "choices": [choice | {"message": message}]})
    chunk = common | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return Raw(200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", {"Content-Type": "text/event-stream"})
