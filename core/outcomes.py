"""The words in which models and users are told of outcomes that the workflow decides."""

from collections.abc import Iterable

from .protocol import Block, Report
from .requests import RemoteTask, Settled
from .transcript import Result

STOPPED = {"withdrawn": "Withdrawn, because the user sent another message.", "cancelled": "Cancelled."}


def out_of(what: str) -> str:
    return f"Stopped, because the budget ran out ({what})."


def unknown(call: str, why: str, task: RemoteTask | None = None) -> Result:
    why = f"the A2A task {task.id} had begun, and {why}" if task else why
    text = f"The outcome is unknown: it may or may not have taken effect. Do not repeat it. Cause: {why}"
    return Result(call=call, status="unknown", text=text, remote_task=task.id if task else "")


def unknown_notice(blocks: Iterable[Block]) -> str:
    """Added to a reply by code, so that no model can leave it out."""
    return "".join(
        f"\n\n[The outcome of {block.tool} is unknown. A person must check it and resolve {block.id}.]"
        for block in blocks
        if block.why == "unknown"
    )


def reported(call: str, report: Report) -> Result:
    """The result of a call to a connected agent."""
    return Result(
        call=call,
        status=report.status,
        text=report.text + unknown_notice(report.blocks),
        data=report.outputs or None,
        citations=report.citations,
        usage=report.usage,
    )


def declined(call: str, settled: Settled) -> Result | None:
    """The result of a call whose request did not end in its favour."""
    match settled.ending:
        case "approved" | "answered":
            return None
        case "rejected":
            reason = f" Their reason: {settled.text}" if settled.text else ""
            text = f"A person declined this call, so it did not run.{reason}"
        case "expired":
            text = "The request expired before anyone answered, so the call did not run."
        case "withdrawn":
            text = "The request was withdrawn, so the call did not run."
        case "error":
            text = f"The request failed, so the call did not run. {settled.text}"
    return Result(call=call, status=settled.ending, text=text)
