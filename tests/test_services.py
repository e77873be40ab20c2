"""A connected agent of another team: another file, another task queue, another process."""

import asyncio
import secrets
import subprocess
import textwrap

import pytest
from support import RETINUE, edit, environment, until
from temporalio.client import WorkflowExecutionStatus

from retinue.core import keys
from retinue.testing import ScriptedModel, call

KEY = keys.PrivateKey.generate()

SERVICE = """
    task_queue: {queue}
    archive: {{enabled: false}}
    model: {{name: "openai-chat:billing", base_url: "{url}"}}
    agents:
      billing:
        inputs: {{account: {{type: integer}}}}
        permissions: [refund]
        grants: {{refund: [{queue}-trusted/desk]}}
        tools: [tools:refund]
        connected: {{desk: }}
    services:
      desk: {{task_queue: {queue}-loop}}
    approvals: {{refund: {{by: [controller]}}}}
    approvers: {{controller: {{key: {key}}}}}
"""

TOOLS = """
    import os
    from retinue.core import Context, tool

    @tool(permission="refund")
    def refund(ctx: Context) -> str:
        with open("ledger", "a") as ledger:
            ledger.write(ctx.session + "\\n")
        return f"refunded {ctx.variables['account']} as {os.environ['BILLING_LOGIN']}"
"""

PARENT = """
    task_queue: {own}
    agents:
      desk:
        budget: {{steps: 6}}
        permissions: [refund]
        connected:
          billing: {{inputs: {{account: 7}}}}
    services:
      billing: {{task_queue: {queue}, description: Refunds, inputs: {{account: {{type: integer}}}}}}
    approvals: {{refund: {{by: [insider]}}}}
    approvers: {{insider: {{key: insider.pub}}}}
"""


@pytest.fixture(scope="module")
def service(temporal_server, tmp_path_factory):
    folder, queue = tmp_path_factory.mktemp("service"), f"finance-{secrets.token_hex(3)}"
    with ScriptedModel() as model:
        text = SERVICE.format(queue=queue, url=model.url, key=keys.public_line(KEY))
        (folder / "agents.yaml").write_text(textwrap.dedent(text))
        (folder / "tools.py").write_text(textwrap.dedent(TOOLS))
        (folder / "ledger").touch()
        env = environment(TEMPORAL_ADDRESS=temporal_server.address, RETINUE_HOME=folder, BILLING_LOGIN="finance")
        with subprocess.Popen([RETINUE, "worker"], cwd=folder, env=env, stdout=subprocess.PIPE) as worker:
            assert worker.stdout.readline().startswith(b"Serving billing")
            yield queue, model, lambda session: (folder / "ledger").read_text().split().count(session)
            worker.terminate()


@pytest.fixture
def parent(retinue, write_project, service):
    async def start(name):
        agents = await retinue(write_project(PARENT.format(own=f"{service[0]}-{name}", queue=service[0])))
        agents.model.script("desk", call("billing", task="Refund"))
        service[1].script("billing", call("refund"))
        return agents

    return start


async def test_the_serving_worker_judges_authority_and_the_audit_crosses(parent, service):
    queue, _, refunds = service
    agents = await parent("other")
    turn = await agents.run("Refund", user="ann")
    [request] = turn.requests
    # The parent's file says that it holds the permission and names its own approver. Neither counts here.
    assert (request.chain, request.by) == (["desk", f"{queue}/billing"], ["controller"])
    assert await until(lambda: agents.inbox(task_queues=[agents.task_queue])) == [request]
    assert ((await agents.approve_as("insider", request)).status, refunds(turn.session)) == ("refused", 0)
    await agents.approve(request, KEY)
    assert ((await agents.wait(turn.session)).reply, refunds(turn.session)) == ("refunded 7 as finance", 1)
    assert {each.agent for each in await agents.audit(turn.session)} == {"desk", "billing"}


async def test_a_parent_named_in_grants_needs_no_approval(parent):
    assert (await (await parent("trusted")).run("Refund", user="ann")).reply == "refunded 7 as finance"


async def test_the_budget_crosses(parent, service):
    agents = await parent("other")
    service[1].script("billing", lambda _: call("nothing"))
    turn = await agents.run("Refund", user="ann")
    assert ("budget ran out (4 steps)" in turn.reply, turn.usage.steps) == (True, 6)


async def test_cancellation_crosses(parent, service):
    agents = await parent("other")
    turn = await agents.run("Refund", user="ann")
    assert await agents.cancel(turn.session)
    child = await agents.temporal.get_workflow_handle(f"{turn.session}/billing-1").describe()
    assert child.status != WorkflowExecutionStatus.RUNNING
    assert ((await agents.approve(turn.requests[0], KEY)).status, service[2](turn.session)) == ("refused", 0)


async def test_a_cycle_across_workers_is_refused(parent, service):
    agents = await parent("loop")
    service[1].script("billing", call("desk", task="Ask the desk"))
    assert "cycle" in (await agents.run("Refund", user="ann")).reply


async def test_a_queue_that_nobody_serves_gives_a_result_and_nothing_runs_later(parent, retinue, tmp_path, service):
    agents, empty = await parent("other"), f"empty-{secrets.token_hex(3)}"
    edit(agents.project.file, f"task_queue: {service[0]},", f"task_queue: {empty}, timeout: 1s,")
    turn = await agents.run("Refund", user="ann")
    assert f"No worker on the task queue {empty} took the call in 1 s." in turn.reply

    (tmp_path / "late.yaml").write_text(f"task_queue: {empty}\nagents: {{billing: {{}}}}")
    late = await retinue(tmp_path / "late.yaml")
    await asyncio.wait_for(agents.temporal.get_workflow_handle(f"{turn.session}/billing-1").result(), 30)
    assert not late.model.prompts
