"""The made-up workloads: `delegated`, and the cases of `latency`. Each session is new, and has one turn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .workload import Agent, Choice, Line, Script, Session, Stage, Workload, signature

CONCURRENCY = 24
MODEL_SECONDS = 0.5


def _takes(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


def _link(agent: Agent) -> Choice:
    return Choice(agent.name, agent.description, _takes("task"), "agent")


LOOK_UP = Choice("look_up_order", "Gives the status of an order.", _takes("order"))
FIND = Choice("find_order", "Finds the order number in a message.", _takes("text"), "topic")
ORDERS = Agent("orders", "You track orders. Report only what the tool says.", [LOOK_UP], "Tracks orders.")
FRONT = Agent("front", "You are the front desk of a shop. Be brief.", [FIND, _link(ORDERS)])

STATUS = replace(LOOK_UP, name="order_status", kind="topic")
TRANSLATE = Choice("translate", "Translate into French:", _takes("task"), "prompt")
TRANSLATOR = Agent("translator", "Translate into French.", [], "Translates into French.")
DESK = replace(FRONT, name="desk", choices=[_link(ORDERS), STATUS, _link(TRANSLATOR), TRANSLATE])
DIRECT = replace(DESK, name="direct", choices=[replace(_link(ORDERS), direct=True), *DESK.choices[1:]])

CASES = ("one_agent", "three_agents", "one_agent_direct", "python_topic", "agent_without_tools", "prompt_topic")
"""The Python topic does the job of `one_agent`, and the prompt topic that of `agent_without_tools`."""


class _Writer:
    """Writes one session, step by step."""

    def __init__(self, stage: Stage, agent: Agent, message: str) -> None:
        self._stage, self._agent = stage, agent
        self._lines: list[Line] = [("user", message)]
        self._below: list[Script] = []
        self._model_calls = self._tool_calls = 0

    def tool(self, choice: Choice, value: str, result: str) -> None:
        call = signature(choice.name, {choice.parameters["required"][0]: value})
        self._stage.results[call] = result
        self._lines += [("call", call), ("result", result)]
        self._model_calls += 1
        self._tool_calls += 1

    def ask(self, name: str, tasks: dict[str, Session]) -> None:
        """One step that hands over each task, to be done as its session says."""
        self._lines += [("call", signature(name, {"task": task})) for task in tasks]
        self._model_calls += 1
        for each in tasks.values():
            self._lines.append(("result", each.turns[0][1]))
            self._below += [replace(script, handed_over=True) for script in each.scripts]
            self._model_calls += each.model_calls
            self._tool_calls += each.tool_calls

    def reply(self, text: str, by_model: bool = True) -> Session:
        own = Script(self._agent, [*self._lines, ("assistant", text)] if by_model else self._lines)
        turn = (self._lines[0][1], text)
        return Session(self._agent.name, [turn], [own, *self._below], self._model_calls + by_model, self._tool_calls)


def delegated(size: int) -> Workload:
    stage = Stage([FRONT, ORDERS])

    def session(order: str) -> Session:
        message = f"Where is my order {order}?"
        writer = _Writer(stage, FRONT, message)
        writer.tool(FIND, message, order)
        writer.ask(ORDERS.name, _tracking(stage, [order]))
        return writer.reply(f"Your order {order} is on its way.")

    warm_up = [session(f"W{number}") for number in range(min(size, CONCURRENCY) // 2 + 1)]
    return Workload(stage, warm_up, [session(f"A{number}") for number in range(size)], CONCURRENCY)


def empty(size: int) -> Workload:
    """For the floor, whose child only gives back the message."""
    sessions = [Session("", [(f"A{number}", f"A{number}")], [], 0, 0) for number in range(size)]
    return Workload(Stage([]), sessions[: CONCURRENCY // 2], sessions, CONCURRENCY)


def latency(repeats: int) -> Workload:
    """Its sessions go through `CASES` in order, `repeats` times."""
    stage = Stage([DESK, DIRECT, ORDERS, TRANSLATOR])
    sessions = [_case(stage, case, f"A{repeat}{at}") for repeat in range(repeats) for at, case in enumerate(CASES)]
    warm_up = [_case(stage, case, f"W{at}") for at, case in enumerate(CASES)]
    return Workload(stage, warm_up, sessions, len(CASES), MODEL_SECONDS)


def _tracking(stage: Stage, orders: Sequence[str]) -> dict[str, Session]:
    tasks: dict[str, Session] = {}
    for order in orders:
        task = f"Track order {order}."
        writer = _Writer(stage, ORDERS, task)
        writer.tool(LOOK_UP, order, f"{order}: shipped")
        tasks[task] = writer.reply(f"Order {order} has shipped.")
    return tasks


def _case(stage: Stage, case: str, order: str) -> Session:
    direct = case == "one_agent_direct"
    writer = _Writer(stage, DIRECT if direct else DESK, f"Help me with order {order}.")
    if case == "python_topic":
        writer.tool(STATUS, order, f"{order}: shipped")
    elif case in ("agent_without_tools", "prompt_topic"):
        task, french = f"Order {order} has shipped.", f"La commande {order} est partie."
        if case == "prompt_topic":
            prompted = _Writer(stage, Agent(TRANSLATE.name, ""), f"{TRANSLATE.description} {task}")
            writer.ask(TRANSLATE.name, {task: prompted.reply(french)})
        else:
            writer.ask(TRANSLATOR.name, {task: _Writer(stage, TRANSLATOR, task).reply(french)})
    else:
        orders = [order + part for part in "abc"] if case == "three_agents" else [order]
        writer.ask(ORDERS.name, _tracking(stage, orders))
    return writer.reply(f"Order {order} has shipped.", by_model=not direct)
