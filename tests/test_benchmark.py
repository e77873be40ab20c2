"""The throughput benchmark replays what was recorded, and gives no figures for a wrong run."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent))

from benchmarks.throughput.model import Model
from benchmarks.throughput.recorded import CLOSING, recorded
from benchmarks.throughput.report import compared
from benchmarks.throughput.rig import warmed_up
from benchmarks.throughput.runtimes import Retinue
from benchmarks.throughput.workload import Failed

POLICY = "Never give {refunds}."
SEAT = {"type": "object", "properties": {"seat": {"type": "string"}}, "required": ["seat"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "About a seat.", "parameters": SEAT}}
    for name in ("get_seat", "book_seat")
]


def said(role, text):
    return {"role": role, "content": text}


def used(name, result, text=None, arguments='{"seat": "1A"}'):
    call = {"id": "x", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [said("assistant", text) | {"tool_calls": [call]}, said("tool", result) | {"tool_call_id": "x"}]


CONVERSATIONS = [
    [
        *(said("user", "Hi"), *used("get_seat", "free", "Let me look."), said("assistant", "It is free.")),
        *(said("user", "Book it"), *used("book_seat", ""), *used("get_seat", "taken")),
    ],
    [said("user", "Hi"), said("assistant", "Hello."), said("user", "Bye")],
    [said("user", "Hi"), *used("get_seat", "free", arguments="{}"), said("assistant", "Which?")],
]


@pytest.fixture
def workload(tmp_path):
    (folder := tmp_path / "tau-airline").mkdir()
    (folder / "policy.md").write_text(POLICY)
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    (folder / "conversations.jsonl").write_text("\n".join(map(json.dumps, CONVERSATIONS)) + "\n{cut short")
    return recorded(tmp_path, 0)


def test_what_cannot_be_replayed_is_reported(workload):
    assert [each.turns for each in workload.sessions] == [
        [("#1 Hi", "It is free."), ("Book it", CLOSING)],
        [("#2 Hi", "Hello.")],
    ]
    assert [each["line"] for each in workload.about["left_out"]] == [3, 4]
    assert "does not fit its schema" in workload.about["left_out"][0]["why"]
    assert workload.about["messages_dropped_for_having_no_answer"] == 1
    assert workload.about["read_only_tools"] == ["get_seat"]


async def test_retinue_replays_them_and_a_wrong_run_fails(workload, tmp_path, monkeypatch):
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path))
    short = workload.sessions[1]
    async with warmed_up(Retinue(), replace(workload, warm_up=[])) as rig:
        figures = await rig.measure(workload.sessions, 2)
        assert (figures["model_calls"], figures["tool_calls"], figures["workflows"]) == (6, 3, 2)
        assert figures["history_bytes"] > len(POLICY) and figures["worker_cpu_ms_per_turn"] > 0
        with pytest.raises(Failed, match=r"was 'Hello.', not 'Goodbye.'"):
            await rig.measure([replace(short, turns=[("#2 Hi", "Goodbye.")])], 1)
        with pytest.raises(Failed, match="The calls made were"):
            await rig.measure([replace(short, tool_calls=1)], 1)
    assert [each.poll() is not None for each in rig.processes.values()] == [True] * 3


@pytest.mark.parametrize(("missing", "why"), [(0, "instructions"), (3, "Line 3"), ("tools", "lacks get_seat")])
def test_the_model_refuses_a_request_that_lacks_something(workload, missing, why):
    model = Model(workload.sessions[0].scripts)
    messages = [said("system", POLICY), said("user", "#1 Hi"), *CONVERSATIONS[0][1:5]]
    request = {"messages": messages, "tools": TOOLS}
    assert model.answer(request)["tool_calls"][0]["function"]["name"] == "book_seat"
    del (request if missing == "tools" else messages)[missing]
    with pytest.raises(Failed, match=why):
        model.answer(request)


def test_each_ratio_is_against_the_default_peer_that_is_best_at_it():
    names = ("turns_per_second", "worker_cpu_ms_per_turn", "history_bytes_per_turn")
    measured = {
        "retinue": [(40, 10, 5), (1, 99, 5), (41, 9, 5)],
        "openai": [(20, 50, 100)],
        "pydantic-ai": [(10, 40, 500)],
        "openai-local": [(99, 1, 1)],
    }
    result = compared({key: [dict(zip(names, row, strict=True)) for row in rows] for key, rows in measured.items()})
    assert (result["throughput_ratio"], result["cpu_ratio"], result["bytes_ratio"]) == (2, 0.25, 0.05)
