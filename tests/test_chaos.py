"""A short form of `make chaos`, and proof that its judge can say no."""

from types import SimpleNamespace

import pytest
from chaos.faults import SERVER_FAULT, WORKER_FAULTS
from chaos.judge import judge
from chaos.run import run
from chaos.work import Order, Write

AT_LEAST_ONCE = """
from datetime import timedelta
from retinue.workflows import jobs

start = jobs.Jobs.start
jobs.Jobs.start = lambda self, name, job, summary, timeout, *_, **more: start(self, name, job, summary, timeout, 5)
jobs.HEARTBEAT = timedelta(seconds=3)  # Only so that the test is over sooner.
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "home"))
    return tmp_path


@pytest.mark.timeout(420)
async def test_nothing_is_lost_or_done_twice_under_faults(folder):
    report = await run(folder, seed=1, sessions=12, faults=4, limit=240)
    assert report["breaches"] == []
    assert set(report["faults"]) == {SERVER_FAULT, *WORKER_FAULTS}
    assert report["writes_done"] and report["writes_unknown"] and report["requests"]


async def test_the_check_fails_when_writes_are_retried(folder):
    report = await run(folder, seed=1, sessions=1, faults=0, limit=120, patch=AT_LEAST_ONCE)
    assert "s0-m0-w0: it was done 2 times" in report["breaches"]


def clean_record():
    """One approved payment, as the ledger and the audit should have it."""
    vote = {"ref": "w", "request": "r", "by": "gus", "verdict": "approve"}
    lines = {
        "acknowledged": {"message": "m"},
        "heard": {"messages": ["m"]},
        "asked": vote,
        "signed": vote,
        "receipt": vote | {"status": "counted"},
        "effect": {"ref": "w", "key": None},
        "ended": {"message": "m", "status": "replied", "reply": "Finished m.", "unknown": []},
    }
    events = {
        "turn": {"turn": 1, "message": "m"},
        "call": {"workflow_id": "s", "call": "c1", "arguments": {"ref": "w"}},
        "decision": {"workflow_id": "r", "by": "gus", "verdict": "approve"},
        "result": {"workflow_id": "s", "call": "c1", "status": "ok", "used": True},
        "reply": {"turn": 1, "parent_id": None},
    }
    return lines, events


@pytest.mark.parametrize(
    ("kind", "change", "breach"),
    [
        ("signed", None, "without authority"),
        ("signed", {"by": "ida"}, "without authority"),
        ("effect", None, "the ledger has 0"),
        ("result", {"status": "error"}, "the ledger has 1"),
        ("result", {"status": "unknown"}, "the user was told"),
        ("result", None, "no result"),
        ("decision", None, "not in the audit"),
        ("heard", None, "never heard"),
        ("heard", {"messages": ["m", "m"]}, "heard it twice"),
        ("turn", None, "0 turns"),
        ("ended", None, "no stated outcome"),
    ],
)
def test_the_judge_finds_each_kind_of_breach(kind, change, breach):
    def verdict():
        order = Order("m", ("front", "teller"), (Write("w", "pay", "", (("gus", "approve"),)),), "run")
        ledger = [facts | {"kind": name} for name, facts in lines.items() if facts]
        audit = [SimpleNamespace(kind=name, **facts) for name, facts in events.items() if facts]
        return "\n".join(judge({"s": [order]}, ledger, {"s": audit}))

    lines, events = clean_record()
    assert verdict() == ""
    holder = lines if kind in lines else events
    holder[kind] = change and holder[kind] | change
    assert breach in verdict()
