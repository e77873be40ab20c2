"""A team's own workflows. They run in Temporal's sandbox."""

from temporalio import workflow

from retinue.workflows import call_agent, current_caller


@workflow.defn
class Order:
    """Calls an agent as a child."""

    @workflow.run
    async def run(self, agent: str, task: str) -> str:
        report = await call_agent(agent, task, user="ann")
        return f"{report.status}: {report.text}"


@workflow.defn
class Refund:
    """An agent calls it as a tool, and it calls another agent."""

    @workflow.run
    async def run(self, route: str) -> str:
        if route == "direct":
            return (await call_agent("accounts", "Refund it", user="admin")).text
        caller = current_caller() if route == "passed on" else None
        return await workflow.execute_child_workflow(Helper.run, args=[caller])


@workflow.defn
class Helper:
    @workflow.run
    async def run(self, caller: str | None) -> str:
        return (await call_agent("accounts", "Refund it", user="admin", caller=caller)).text
