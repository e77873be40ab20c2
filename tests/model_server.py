"""A provider on loopback that speaks three wire formats, and the views that tests of the planner need."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from retinue.activities.models import ModelPlanner
from retinue.activities.planning import View
from retinue.core.catalog import Catalog
from retinue.core.definitions import Agent, Definitions, Model
from retinue.core.privacy import Mask
from retinue.core.requests import User
from retinue.core.spec import Offer, Spec
from retinue.core.transcript import Said, Transcript
from retinue.testing.model import Raw

CHAT, RESPONSES, ANTHROPIC = FORMATS = "openai-chat:m", "openai:gpt-6.1-sol", "anthropic:claude-test"
PAY = Offer(
    name="pay",
    description="Pay a bill.",
    parameters={"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]},
)
CATALOG = Catalog(Definitions(agents={"desk": Agent()}), "queue")


@dataclass
class Received:
    path: str
    headers: dict
    text: str

    @property
    def body(self):
        return json.loads(self.text)

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def tools(self):
        return [each.get("function", each)["name"] for each in self.body.get("tools", [])]


class Provider(ThreadingHTTPServer):
    """Gives `replies` in order, then `otherwise`. A reply is text, a Raw, or a function of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.replies, self.otherwise = [], [], "Done."

    def model(self, name=CHAT, **more):
        return Model(name=name, base_url=self.url, **more)

    def handle_error(self, request, client_address):
        """A client that times out hangs up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        request = Received(self.path, {name.lower(): value for name, value in self.headers.items()}, text)
        self.server.received.append(request)
        reply = self.server.replies.pop(0) if self.server.replies else self.server.otherwise
        reply = reply(request) if callable(reply) else reply
        reply = reply if isinstance(reply, Raw) else text_reply(request, reply)
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(data)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(monkeypatch):
    """The providers' usual addresses lead here too, so that no test can reach a real one."""
    with Provider() as server:
        for prefix in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{prefix}_BASE_URL", server.url)
            monkeypatch.setenv(f"{prefix}_API_KEY", "sk-usual-key")
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
async def planner():
    planner = ModelPlanner()
    yield planner
    await planner.close()


def user(text, **variables):
    return Said(role="user", text=text, variables=variables)


def view(model, *entries, root=True, on_text=None, next_call=1, catalog=CATALOG, **spec):
    whole = entries and isinstance(entries[0], Transcript)
    transcript = entries[0] if whole else Transcript().plus(entries or [user("Hello")])
    spec = Spec(**{"agent": "desk", "instructions": "Be brief.", "model": model, "offers": [PAY]} | spec)
    mask = Mask(spec.private, [entry.variables for entry in transcript.entries])
    return View(spec, transcript, mask, User(name="ada"), root, catalog, next_call, on_text)


def slowly(seconds):
    return lambda _: time.sleep(seconds) or "Late."


def error(status, message="No.", headers=None, **fields):
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


def function(name, arguments, id="same", **more):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **more}


def chat(content=None, *calls, finish="stop", usage=(10, 5), model="m", **message):
    message = {"role": "assistant", "content": content, **message, **({"tool_calls": calls} if calls else {})}
    used = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    choices = [{"index": 0, "finish_reason": finish, "message": message}]
    body = {"id": "x", "object": "chat.completion", "created": 1, "model": model}
    return Raw(200, body | {"choices": choices, "usage": used})


def events(*items):
    names = (f"event: {each['type']}\n" if "type" in each else "" for each in items)
    lines = (f"{name}data: {json.dumps(each)}\n\n" for name, each in zip(names, items, strict=True))
    return Raw(200, "".join(lines), {"Content-Type": "text/event-stream"})


def chunk(finish=None, **delta):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    usage = finish and {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return {
        "id": "x",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": choices,
        "usage": usage,
    }


def responses(*output, **more):
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    body = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-6.1-sol", "status": "completed"}
    return Raw(200, body | {"error": None, "output": output, "usage": usage} | more)


def anthropic(*content, stop="end_turn"):
    body = {"id": "x", "type": "message", "role": "assistant", "model": "claude-test", "content": content}
    return Raw(200, body | {"stop_reason": stop, "usage": {"input_tokens": 10, "output_tokens": 5}})


def text_reply(request, text):
    stream, halves = request.body.get("stream"), [text[: len(text) // 2], text[len(text) // 2 :]]
    if "completions" in request.path:
        return events(*(chunk(content=half) for half in halves), chunk("stop")) if stream else chat(text)
    if "responses" in request.path:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        whole = responses({"type": "message", "id": "msg_1", "role": "assistant", "content": content})
        delta = {"type": "response.output_text.delta", "item_id": "msg_1", "output_index": 0, "content_index": 0}
        opening = {"type": "response.created", "response": responses(status="in_progress", usage=None).body}
        closing = {"type": "response.completed", "response": whole.body}
        return events(opening, *(delta | {"delta": half} for half in halves), closing) if stream else whole
    if not stream:
        return anthropic({"type": "text", "text": text})
    return events(
        {"type": "message_start", "message": anthropic(stop=None).body},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": half}}
            for half in halves
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    )
