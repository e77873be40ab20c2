"""What several test files share."""

import asyncio
import inspect
import os
import subprocess
import sys
import time
from pathlib import Path

RETINUE = str(Path(sys.executable).with_name("retinue"))

BANK = """
    agents:
      front:
        permissions: [notes.write]
        tools: [tools:note]
        connected: {teller: , middle: }
      middle:
        permissions: [pay]
        connected: {teller: }
      teller:
        permissions: [pay, notes.write]
        tools: [tools:pay, tools:note]
    approvals:
      pay: {by: [finance]}
    approvers:
      fay: {key: fay.pub, roles: [finance]}
      gus: {key: gus.pub, roles: [finance]}
      ida: {key: ida.pub}
"""

BANK_TOOLS = '''
    @tool(permission="pay")
    def pay(amount: int) -> str:
        """Pay an amount."""
        effect(f"pay {amount}")
        if amount == 13:
            raise ConnectionError("the line went dead")
        return f"paid {amount}"

    @tool(permission="notes.write")
    def note(text: str) -> str:
        """Write a note."""
        effect(f"note {text}")
        return f"noted {text}"
'''


async def until(condition, timeout=40):
    """Polls a function, sync or async, until it gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        value = await value if inspect.isawaitable(value) else value
        if value:
            return value
        assert time.monotonic() < deadline, "It did not happen in time."
        await asyncio.sleep(0.03)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    draft = file.with_suffix(".draft")
    draft.write_text(text.replace(old, new))
    draft.replace(file)


async def histories(temporal, workflow_id, run_id=None):
    """The history of a run, and of every run below it."""
    found = [await temporal.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()]
    for event in found[0].events:
        if event.HasField("child_workflow_execution_started_event_attributes"):
            child = event.child_workflow_execution_started_event_attributes.workflow_execution
            found += await histories(temporal, child.workflow_id, child.run_id)
    return found


def environment(**more):
    """For a process under test, with none of the developer's own settings."""
    ours = ("TEMPORAL_", "RETINUE_", "OPENAI_", "ANTHROPIC_", "COLUMNS")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return clean | {"TEMPORAL_CONFIG_FILE": os.devnull} | {name: str(value) for name, value in more.items()}


def cli(*arguments, cwd, env, **options):
    command = [RETINUE, *map(str, arguments)]
    options.setdefault("input", "")
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=150, **options)
