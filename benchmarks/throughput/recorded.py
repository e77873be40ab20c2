"""The `recorded` workload: real conversations, replayed with their own tool results."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retinue.core import ToolError, limits
from retinue.core.budget import DEFAULT
from retinue.core.schemas import conform

from .workload import STEPS, Agent, Choice, Failed, Line, Script, Session, Stage, Workload, signature

CONCURRENCY = 8
WARM_UP_TURNS = 3
READS = ("get_", "list_", "search_", "calculate", "think")
CLOSING = "The recording ends here."
"""The reply in a last turn that was recorded only as far as a tool's result."""


class Unusable(Exception):
    """Why a conversation cannot be replayed alike in every runtime."""


@dataclass
class Turn:
    message: str
    lines: list[Line] = field(default_factory=list[Line])
    steps: int = 0
    reply: str | None = None


def recorded(folder: Path, size: int) -> Workload:
    """Up to `size` conversations, spread evenly over the file. With 0, all of them."""
    folder = folder if (folder / "conversations.jsonl").exists() else folder / "tau-airline"
    policy, tools, rows = (_text(folder / name) for name in ("policy.md", "tools.json", "conversations.jsonl"))
    try:
        choices = [_choice(each["function"]) for each in json.loads(tools)]
    except (ValueError, KeyError, TypeError) as error:
        raise Failed(f"{folder / 'tools.json'} must be a JSON list of OpenAI function tools: {error!r}") from None
    agent = Agent("airline", policy.strip(), choices)
    stage, usable, left_out = Stage([agent]), dict[int, list[Turn]](), list[dict[str, Any]]()
    for number, row in enumerate(rows.split("\n"), 1):
        try:
            if row.strip():
                usable[number] = _turns(json.loads(row), stage)
        except Unusable as why:
            left_out.append({"line": number, "why": str(why)})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            left_out.append({"line": number, "why": f"it is not a list of chat messages: {error!r}"})
    if not usable:
        raise Failed(f"{folder / 'conversations.jsonl'} has no conversation to replay. Left out: {left_out[:3]}")

    numbers, count = list(usable), min(size or len(usable), len(usable))
    chosen = {number: usable[number] for number in (numbers[at * len(numbers) // count] for at in range(count))}
    sessions = [_session(agent, f"#{number}", turns) for number, turns in chosen.items()]
    # The longest go first, so that the run does not end with one conversation going on alone.
    sessions.sort(key=lambda each: -each.model_calls)
    warm_up = [_session(agent, f"#w{n}", turns[:WARM_UP_TURNS]) for n, turns in list(chosen.items())[:CONCURRENCY]]
    replies = Counter(turn.reply for turns in chosen.values() for turn in turns)
    about = {
        "conversations_in_file": len(usable) + len(left_out),
        "left_out": left_out,
        "left_out_for_size": len(usable) - count,
        "messages_dropped_for_having_no_answer": replies[None],
        "turns_given_a_closing_reply": replies[CLOSING],
        "read_only_tools": [each.name for each in choices if each.read_only],
    }
    return Workload(stage, [each for each in warm_up if each.turns], sessions, CONCURRENCY, about=about)


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        wanted = "DATA must hold conversations.jsonl, policy.md and tools.json in UTF-8, itself or in tau-airline/"
        raise Failed(f"Cannot read {file}: {error}. {wanted}.") from None


def _choice(tool: dict[str, Any]) -> Choice:
    return Choice(tool["name"], tool["description"], tool["parameters"], read_only=tool["name"].startswith(READS))


def _turns(messages: list[dict[str, Any]], stage: Stage) -> list[Turn]:
    turns: list[Turn] = []
    for at, message in enumerate(messages):
        text, calls = message.get("content") or "", message.get("tool_calls") or []
        if message["role"] == "user":
            if not text.strip():
                raise Unusable("a user's message is empty")
            turns.append(Turn(text))
        if message["role"] != "assistant":
            continue
        if not turns or turns[-1].reply:
            raise Unusable("the assistant speaks out of turn")
        if not calls and not text.strip():
            raise Unusable("a reply is empty")
        results = [each for each in messages[at + 1 : at + 1 + len(calls)] if each["role"] == "tool"]
        if len(results) < len(calls):
            if at + 1 + len(results) == len(messages):
                break
            raise Unusable("a call has no result")
        turn = turns[-1]
        turn.steps += 1
        if turn.steps >= STEPS or len(calls) > DEFAULT.fan_out:
            raise Unusable("a turn is over Retinue's default budget")
        if not calls:
            turn.reply = text
            continue
        order = [call["id"] for call in calls]
        texts = [each["content"] or "" for each in sorted(results, key=lambda each: order.index(each["tool_call_id"]))]
        turn.lines += [("assistant", text)] if text.strip() else []
        turn.lines += [("call", _call(c["function"], result, stage)) for c, result in zip(calls, texts, strict=True)]
        turn.lines += [("result", result) for result in texts]
    for turn in turns:
        if turn.lines and not turn.reply:
            turn.reply, turn.steps = CLOSING, turn.steps + 1
    if not any(turn.reply for turn in turns):
        raise Unusable("no message has an answer")
    return turns


def _call(function: dict[str, Any], result: str, stage: Stage) -> str:
    """Notes the result. Where the same call has had another, an added `take` lets the tool stay stateless."""
    name = function["name"]
    choice = next((each for each in stage.agents[0].choices if each.name == name), None)
    if choice is None:
        raise Unusable(f"it calls {name}, which tools.json lacks")
    if len(result.encode()) > limits.RESULT:
        raise Unusable("a result is so long that Retinue would show the model only its start")
    try:
        # Retinue checks arguments and the peers do not, so all are given them as Retinue reads them.
        arguments = conform(json.loads(function["arguments"] or "{}"), choice.parameters)
        call, take = signature(name, arguments), 1
        while stage.results.setdefault(call, result) != result:
            take += 1
            call = signature(name, conform(arguments | {"take": take}, choice.parameters))
    except (ToolError, ValueError) as error:
        raise Unusable(f"a call to {name} does not fit its schema: {error}") from None
    return call


def _session(agent: Agent, tag: str, turns: list[Turn]) -> Session:
    """The tag, put before the opening message, tells apart conversations that start alike."""
    lines, said = list[Line](), list[tuple[str, str]]()
    for turn in turns:
        if turn.reply:
            message = turn.message if said else f"{tag} {turn.message}"
            lines += [("user", message), *turn.lines, ("assistant", turn.reply)]
            said.append((message, turn.reply))
    calls = sum(kind == "call" for kind, _ in lines)
    return Session(agent.name, said, [Script(agent, lines)], sum(turn.steps for turn in turns), calls)
