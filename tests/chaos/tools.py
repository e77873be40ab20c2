"""The outside systems. This file is copied beside the agents file."""

import os
import random
import signal
import time
from pathlib import Path

from chaos import ledger
from retinue.core import Context, ToolError, tool

LEDGER = Path(__file__).with_name("ledger")


def commit(ref, trouble, key=None):
    """A system that is given a key does the work once for it. Any other does it every time."""
    time.sleep(random.uniform(0, 0.2))
    if trouble == "refuse":
        raise ToolError("Nothing was done.")
    first = f'"effect", "ref": "{ref}"' not in LEDGER.read_text()
    ledger.record(LEDGER, "effect", ref=ref, key=key)
    if first and trouble == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if first and trouble == "raise":
        raise ConnectionError("the line went dead")
    time.sleep(random.uniform(0, 0.4))
    return f"done {ref}"


def plain(name, permission):
    def write(ref: str, trouble: str) -> str:
        return commit(ref, trouble)

    return tool(write, name=name, permission=permission)


def idempotent(name, permission):
    def write(ctx: Context, ref: str, trouble: str) -> str:
        return commit(ref, trouble, ctx.idempotency_key)

    return tool(write, name=name, permission=permission, idempotent=True)


note, ticket = plain("note", "notes"), idempotent("ticket", "notes")
pay, credit = plain("pay", "pay"), idempotent("credit", "pay")
wire, purge = plain("wire", "wire"), plain("purge", "purge")
