import textwrap

import pytest
from support import BANK, BANK_TOOLS

from retinue.testing import call

pytest_plugins = ["retinue.testing.fixtures"]


@pytest.fixture
def write_project(tmp_path):
    """Writes an agents file, and tools beside it. `effect(line)` in the tools adds a line to the ledger."""

    def write(agents, tools=""):
        (tmp_path / "ledger").touch()
        prelude = f"""
            import asyncio, time
            from pathlib import Path
            from retinue.core import Context, ToolError, tool

            HERE = Path({str(tmp_path)!r})

            def effect(line):
                with open(HERE / "ledger", "a") as ledger:
                    ledger.write(f"{{line}}\\n")
        """
        if tools:
            (tmp_path / "tools.py").write_text(textwrap.dedent(prelude) + textwrap.dedent(tools))
        (tmp_path / "agents.yaml").write_text(textwrap.dedent(agents))
        return tmp_path / "agents.yaml"

    return write


@pytest.fixture
def ledger(tmp_path):
    """Reads the effects so far."""
    return lambda: (tmp_path / "ledger").read_text().splitlines()


@pytest.fixture
def bank(retinue, write_project):
    """Starts agents of which the front desk may not pay. `bank(*steps)` scripts the teller that it calls."""

    async def start(*teller_steps, agents=BANK, tools=BANK_TOOLS):
        running = await retinue(write_project(agents, tools))
        running.model.script("front", call("teller", task="Pay"))
        running.model.script("teller", *teller_steps)
        return running

    return start
