"""Run with `pytest`. The Temporal server and the worker are real, and only the model is scripted."""

from pathlib import Path

import pytest

from retinue.testing import call

pytest_plugins = ["retinue.testing.fixtures"]
pytestmark = pytest.mark.asyncio

AGENTS = Path(__file__).with_name("agents.yaml")


async def test_sales_sees_no_conversation(retinue):
    agents = await retinue(AGENTS)
    agents.model.script("helpdesk", "Hello.")
    agents.model.script("helpdesk", call("sales"), when="laptop")
    agents.model.script("sales", call("get_price", product="laptop"))

    first = await agents.run("My password is hunter2", user="ann")
    turn = await agents.run("How much is a laptop?", user="ann", session=first.session)

    assert turn.reply == "A laptop costs $999 for ann."
    assert "hunter2" not in agents.model.seen_by("sales")


async def test_a_deletion_needs_approval(retinue):
    agents = await retinue(AGENTS)
    agents.model.script("helpdesk", call("records", task="Delete record 42"))
    agents.model.script("records", call("delete_record", record_id=42))

    turn = await agents.run("Delete record 42", user="ann")
    [request] = turn.requests
    assert (request.chain, request.arguments) == (["helpdesk", "records"], {"record_id": 42})

    await agents.approve_as("steward", request)
    assert (await agents.wait(turn.session)).reply == "Record 42 is deleted."
