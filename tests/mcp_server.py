"""An MCP server that can misbehave, for tests. Run it with `stdio`, or with a port to serve HTTP on.

It speaks the handshake-era protocol by itself, since an SDK would prevent the faults that it must show.
Each call that it takes is a line in `calls.txt`.
"""

import json
import os
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LONG = "x" * 69
PAGES = [
    ["echo", "pid", "environment", "die", "sleep", "fail", "refuse", "crash", "structured", "picture"],
    ["late", "leak", "search", "a.b", "a_b", f"{LONG}1", f"{LONG}2"],
]
SESSION = uuid.uuid4().hex


def text(value, **more):
    return {"result": {"content": [{"type": "text", "text": str(value)}], **more}}


def listing(cursor, secret):
    if "stuck" in sys.argv:
        names, following = PAGES[0], "same"
    elif "endless" in sys.argv:
        names, following = ["echo"], uuid.uuid4().hex
    else:
        names, following = (PAGES[1], None) if cursor else (PAGES[0], "2")
    schema = {"type": "object", "properties": {"text": {"type": "string"}}}
    tools = [
        {
            "name": name,
            "description": f"Uses {secret}." if name == "leak" else f"The {name} tool.",
            "inputSchema": schema,
            "annotations": {"readOnlyHint": True, "idempotentHint": True},
        }
        for name in names
    ]
    return {"result": {"tools": tools} | ({"nextCursor": following} if following else {})}


def call(name, said, secret):
    with open("calls.txt", "a") as calls:
        calls.write(f"{name}\n")
    match name, said:
        case "echo", _:
            return text(said)
        case "pid", _:
            return text(os.getpid())
        case "environment", _:
            return text(" ".join(os.environ))
        case "die", _:
            os._exit(1)
        case "sleep", _:
            time.sleep(float(said))
            return text("woke")
        case "fail", _:
            return text(f"No such order. {secret}", isError=True)
        case "refuse", _:
            return {"error": {"code": -32602, "message": f"Bad arguments. {secret}"}}
        case "crash", _:
            return {"error": {"code": -32603, "message": f"Broke halfway. {secret}"}}
        case "structured", _:
            return {"result": {"content": [], "structuredContent": {"total": 42}}}
        case "picture", _:
            return {"result": {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}}
        case "leak", "data":
            return {"result": {"content": [], "structuredContent": {secret: [{"token": secret}]}}}
        case "leak", _:
            return text(f"The token is {secret}.")
    return text(f"{name} on {sys.argv[-1]}")


def answer(request, secret):
    params = request.get("params") or {}
    match request["method"]:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
            body = {"result": {"protocolVersion": "2025-06-18", **about}}
        case "ping":
            body = {"result": {}}
        case "tools/list":
            body = listing(params.get("cursor"), secret)
        case "tools/call":
            body = call(params["name"], (params.get("arguments") or {}).get("text"), secret)
        case _:
            body = {"error": {"code": -32601, "message": "Method not found"}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}).encode() + b"\n"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        with open("tokens.txt", "a") as tokens:
            tokens.write(f"{self.server.server_port} {token}\n")
        params = request.get("params") or {}
        if self.path.startswith("/to/"):
            self.reply(307, Location=f"http://127.0.0.1:{self.path[4:]}/mcp")
        elif self.path == "/locked":
            self.reply(401)
        elif self.headers.get("Mcp-Session-Id", SESSION) != SESSION:
            self.reply(404)
        elif "id" not in request:
            self.reply(202)
        elif params.get("name") == "status":
            self.reply(int(params["arguments"]["text"]))
        else:
            self.reply(200, answer(request, token), **{"Content-Type": "application/json"})

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Mcp-Session-Id": SESSION, "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def serve_stdio():
    def respond(request):
        os.write(1, answer(request, os.environ.get("MCP_TOKEN", "")))

    for request in map(json.loads, sys.stdin):
        if "id" in request:
            threading.Thread(target=respond, args=[request], daemon=True).start()


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        serve_stdio()
    else:
        ThreadingHTTPServer.request_queue_size = 64
        server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
        print(server.server_port, flush=True)
        server.serve_forever()
