"""The expenses example, from end to end: its README, the local planner, and finance's worker as a process."""

import shutil
import sqlite3
from contextlib import closing

from manual import ROOT, Reader, blocks

from retinue.client import Client
from retinue.client.embedded import embedded_server


async def test_the_expenses_example(tmp_path):
    left_over = shutil.ignore_patterns("keys", "payments.db")
    reader = Reader(shutil.copytree(ROOT / "examples/expenses", tmp_path / "expenses", ignore=left_over))
    prepare, finance, converse = blocks(page="examples/expenses/README.md")
    reader.follow(prepare)
    (reader.home / "server").mkdir(parents=True)

    async with embedded_server(reader.home / "server") as server:
        with reader.leave_running(finance.text), reader.leave_running("retinue worker"):
            reader.follow(converse)

            client = await Client.connect(server.address, task_queue="expenses")
            [handover] = [each for each in await client.audit("trip") if each.kind == "handover"]
            assert handover.inputs == {"employee": "ann", "receipt": 2, "euros": 290, "purpose": "The trade fair"}
            assert not handover.history

            async def say(*messages):
                session = None
                for message in messages:
                    turn = await client.run(message, user="ann", session=session)
                    session = turn.session
                return turn.reply

            assert await say("Claim receipt 1", "A late train") == "Paid 38 euros to ann for receipt 1."
            assert "already been paid" in await say("Claim receipt 1", "A late train")
            assert "not yours" in await say("Claim receipt 3")
            assert "no receipt 9" in await say("Claim receipt 9")

    with closing(sqlite3.connect(reader.folder / "payments.db")) as db:
        assert db.execute("SELECT receipt, euros FROM paid ORDER BY receipt").fetchall() == [(1, 38), (2, 290)]
