"""For your own workflows: calling an agent as a child."""

from collections.abc import Sequence

from temporalio import workflow
from temporalio.common import RawValue

from ..activities.payloads import pack, plain, unpack
from ..core import protocol
from ..core.display import code_span
from ..core.protocol import Caller, Report, Start
from ..core.requests import User
from ..core.wire import Values


def current_caller() -> str | None:
    """In a workflow that an agent called as a tool: the chain that led here, to give to your child workflows."""
    memo = workflow.info().raw_memo.get(protocol.CALLER_MEMO)
    return plain(memo).data.decode() if memo else None


async def call_agent(
    agent: str,
    task: str,
    *,
    user: str | None = None,
    permissions: Sequence[str] | None = None,
    inputs: Values | None = None,
    task_queue: str | None = None,
    caller: str | None = None,
) -> Report:
    """Runs one turn of an agent as a child workflow, waiting for any people that it needs.

    In a workflow that an agent called as a tool, the chain, user and budget pass on by themselves, and `user`
    and `permissions` are ignored. Anywhere else the agent is a root: it must be an entry, and needs `user`.

    Args:
        caller: What `current_caller` gave in a workflow above this one.
    """
    start = Start(agent=agent, task=task, inputs=inputs or {})
    if passed := caller or current_caller():
        start = start.replace(caller=Caller.model_validate_json(passed))
    elif user:
        start = start.replace(user=User(name=user, permissions=None if permissions is None else list(permissions)))
    report: RawValue = await workflow.execute_child_workflow(
        protocol.AGENT,
        pack(start),
        id=f"{workflow.info().workflow_id}/{agent}-{workflow.random().randrange(10**9)}",
        task_queue=task_queue,
        result_type=RawValue,
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        static_summary=f"{code_span(agent)}, called by {code_span(workflow.info().workflow_type)}",
    )
    return unpack(Report, report)
