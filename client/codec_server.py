"""The HTTP endpoint through which Temporal's Web UI and CLI decrypt and encrypt payloads."""

import contextlib
import hmac
from collections.abc import AsyncGenerator
from urllib.parse import urlsplit

from aiohttp import web
from google.protobuf import json_format
from temporalio.api.common.v1 import Payloads

from ..activities.encryption import Encryption, configured_keys
from ..activities.loopback import is_loopback
from ..activities.payloads import KEYS, MissingKey
from ..core.errors import RetinueError

TOKEN = "RETINUE_CODEC_TOKEN"
BODY = 64 * 1024 * 1024


@contextlib.asynccontextmanager
async def codec_server(ui: str, port: int, host: str = "127.0.0.1", token: str | None = None) -> AsyncGenerator[str]:
    """Serves until the block ends, and gives its URL. `ui` is the one web origin that may call it."""
    keys, page = configured_keys(), urlsplit(ui)
    name = f"[{host}]" if ":" in host else host
    if not keys:
        raise RetinueError(f"There is nothing to decrypt with. Set {KEYS}.")
    if page.scheme not in ("http", "https") or not page.hostname:
        raise RetinueError(f"{ui!r} is not the Web UI's address. Give one such as http://localhost:8233.")
    if not token and not is_loopback(name):
        raise RetinueError(f"Whoever reaches {host} could decrypt every payload. Set {TOKEN}, or bind 127.0.0.1.")
    usual_port = ":443" if page.scheme == "https" else ":80"
    origin = f"{page.scheme}://{page.netloc.lower().removesuffix(usual_port)}"
    app = web.Application(client_max_size=BODY)
    app.router.add_route("*", "/{verb:encode|decode}", _Endpoint(Encryption(keys), origin, token).handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise RetinueError(f"The codec endpoint cannot listen on {name}:{port}: {error.strerror}.") from None
        yield f"http://{name}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class _Endpoint:
    def __init__(self, codec: Encryption, origin: str, token: str | None) -> None:
        self._codec, self._origin, self._token = codec, origin, token

    async def handle(self, request: web.Request) -> web.Response:
        # Any web page can make its own name point at loopback, but it cannot change the name that it sends.
        if not self._token and not is_loopback(request.host):
            return web.Response(status=403, text="Call this endpoint as 127.0.0.1 or localhost.")
        if request.headers.get("Origin", self._origin) != self._origin:
            return web.Response(status=403, text=f"Only the Web UI at {self._origin} may call this endpoint.")
        response = await self._answer(request)
        response.headers.update(
            {
                "Access-Control-Allow-Origin": self._origin,
                "Access-Control-Allow-Headers": "Authorization, Authorization-Extras, Content-Type, X-Namespace",
                "Access-Control-Allow-Methods": "POST",
                "Cache-Control": "no-store",
            }
        )
        return response

    async def _answer(self, request: web.Request) -> web.Response:
        if request.method != "POST":
            return web.Response(status=204 if request.method == "OPTIONS" else 405)
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if self._token and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            return web.Response(status=401, text=f"Send `Authorization: Bearer` and the value of {TOKEN}.")
        apply = self._codec.encode if request.match_info["verb"] == "encode" else self._codec.decode
        try:
            payloads = json_format.Parse(await request.read(), Payloads(), ignore_unknown_fields=True).payloads
            return web.json_response(json_format.MessageToDict(Payloads(payloads=await apply(payloads))))
        except (json_format.ParseError, ValueError):
            return web.Response(status=400, text='The body must be JSON of the form {"payloads": [...]}.')
        except MissingKey as error:
            return web.Response(status=422, text=str(error))
