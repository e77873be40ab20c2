"""pytest fixtures. Load them with `pytest_plugins = ["retinue.testing.fixtures"]` in `conftest.py`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import pytest
import pytest_asyncio
import temporalio.client

from ..activities.encryption import encrypting
from ..client.embedded import Server, embedded_server
from .harness import Harness, harness


@pytest.fixture(scope="session")
def temporal_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A real Temporal server for the whole test run. `RETINUE_HOME` is a temporary folder meanwhile."""
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(asyncio.new_event_loop()) as loop:
        patch.setenv("RETINUE_HOME", str(tmp_path_factory.mktemp("retinue-home")))
        running = embedded_server(tmp_path_factory.mktemp("temporal"))
        yield loop.run_until_complete(running.__aenter__())
        loop.run_until_complete(running.__aexit__(None, None, None))


@pytest_asyncio.fixture
async def temporal(temporal_server: Server) -> temporalio.client.Client:
    return await temporalio.client.Client.connect(temporal_server.address, data_converter=encrypting(None))


@pytest_asyncio.fixture
async def retinue(temporal: temporalio.client.Client) -> AsyncIterator[Callable[..., Awaitable[Harness]]]:
    """`agents = await retinue("agents.yaml")` starts a worker for the rest of the test."""
    async with contextlib.AsyncExitStack() as running:

        async def start(*args: Any, **options: Any) -> Harness:
            return await running.enter_async_context(harness(options.pop("temporal", temporal), *args, **options))

        yield start
