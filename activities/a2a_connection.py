"""Reaches an A2A agent at its configured origin, and nowhere else."""

import os
import ssl
from collections.abc import AsyncIterator
from functools import cache

import httpx
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.utils.constants import TransportProtocol
from a2a.utils.errors import ContentTypeNotSupportedError, InternalError, MethodNotFoundError, VersionNotSupportedError

from ..core import limits
from ..core.errors import ToolError

RESPONSE = 8 * limits.KB * limits.KB
BINDINGS = [TransportProtocol.JSONRPC.value, TransportProtocol.HTTP_JSON.value]


def token_in(variable: str | None) -> str:
    """Empty if no variable is named. Raises ToolError, which never repeats the value."""
    token = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (token and token.isascii() and token.isprintable()):
        raise ToolError(f"Set {variable} to its bearer token, in the worker's environment.")
    return token


def http_client(token: str) -> httpx.AsyncClient:
    """It follows no redirect, and reads no response over `RESPONSE` bytes. The caller sets the deadline."""
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
    return httpx.AsyncClient(
        headers=headers, verify=_trust(), timeout=httpx.Timeout(None, connect=10), event_hooks={"response": [_bound]}
    )


async def connect(http: httpx.AsyncClient, url: str) -> Client:
    """Reads the agent's card. An interface at another origin would get the token and the task, so it is dropped."""
    card = await A2ACardResolver(http, url).get_agent_card()
    usable = [each for each in card.supported_interfaces if each.protocol_binding in BINDINGS]
    ours = [each for each in usable if _origin(each.url) == _origin(url)]
    if not ours:
        named = f" It names {usable[0].url}. If you trust that address, put it in `a2a`." if usable else ""
        raise ToolError(f"Its card offers neither JSON-RPC nor REST at {_origin(url)}.{named}")
    del card.supported_interfaces[:]
    card.supported_interfaces.extend(ours)
    config = ClientConfig(streaming=False, httpx_client=http, supported_protocol_bindings=BINDINGS)
    return ClientFactory(config).create(card)


def turned_away(error: Exception) -> bool:
    """Whether a request that failed so cannot have reached the agent."""
    cause = error.__cause__
    return (
        isinstance(error, ContentTypeNotSupportedError | MethodNotFoundError | VersionNotSupportedError)
        or isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
        or (isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code in (401, 403))
    )


def may_pass(error: Exception) -> bool:
    """Whether the same read may well work in a moment."""
    cause = error.__cause__
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.is_server_error or cause.response.status_code == 429
    return isinstance(cause, httpx.TransportError) or isinstance(error, InternalError)


def _origin(url: str) -> str:
    parsed = httpx.URL(url)
    return f"{parsed.scheme}://{parsed.netloc.decode()}"


@cache
def _trust() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _bound(response: httpx.Response) -> None:
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise ValueError("its response is compressed, which was not asked for")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _Bounded(response.stream)


class _Bounded(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = RESPONSE
        async for chunk in self._stream:
            if (room := room - len(chunk)) < 0:
                raise ValueError(f"its response is over {RESPONSE >> 20} MB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
