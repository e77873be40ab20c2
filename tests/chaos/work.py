"""The agents, what their users ask of them, and a provider that is often out of order."""

import random
import re
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from retinue.activities.keyfiles import write_key
from retinue.testing import Raw, call

from . import ledger

MODEL_TIMEOUT = 6
AGENTS = """
agents:
  front:
    model: {{name: "openai-chat:front", base_url: "{url}", timeout: {timeout}s}}
    permissions: [notes]
    tools: [tools:note, tools:ticket]
    connected: {{teller: , middle: }}
  middle:
    model: {{name: "openai-chat:middle", base_url: "{url}", timeout: {timeout}s}}
    permissions: [notes, pay, wire, purge]
    connected: {{teller: }}
  teller:
    model: {{name: "openai-chat:teller", base_url: "{url}", timeout: {timeout}s}}
    permissions: [notes, pay, wire, purge]
    tools: [tools:note, tools:ticket, tools:pay, tools:credit, tools:wire, tools:purge]
approvals:
  pay: {{by: [finance]}}
  wire: {{by: [finance], quorum: 2}}
approvers:
  fay: {{key: fay.pub, roles: [finance]}}
  gus: {{key: gus.pub, roles: [finance]}}
  ida: {{key: ida.pub}}
"""
FINANCE = {"fay", "gus"}
NEEDS = {"note": 0, "ticket": 0, "pay": 1, "credit": 1, "wire": 2, "purge": None}
"""How many people of finance must approve. Nobody can approve a purge."""


@dataclass(frozen=True)
class Write:
    ref: str
    tool: str
    trouble: str
    votes: tuple
    """The decisions to send, in order, as (approver, verdict)."""


@dataclass(frozen=True)
class Order:
    """One message. The last agent of its route makes the writes."""

    id: str
    route: tuple
    writes: tuple
    sending: str


def write_project(folder, url):
    (folder / "agents.yaml").write_text(AGENTS.format(url=url, timeout=MODEL_TIMEOUT))
    shutil.copy(Path(__file__).with_name("tools.py"), folder)
    (folder / "ledger").touch()
    for name in (*FINANCE, "ida"):
        write_key(folder / name, name)


def draw(seed, sessions):
    """Each session's orders. In the very first, a write commits and its worker dies on the spot."""
    dice = random.Random(seed)

    def write(ref, tools):
        tool = dice.choice(tools)
        # Neither an outsider's approval nor the same person's twice may count.
        votes = [("ida", "approve")] * (dice.random() < 0.2)
        votes += [("fay", "approve")] * dice.choice([1, 2]) * (tool == "wire")
        votes += [("gus", "reject" if dice.random() < 0.3 else "approve")]
        trouble = dice.choices(["", "raise", "refuse"], [90, 6, 4])[0]
        return Write(ref, tool, trouble, tuple(votes) if NEEDS[tool] else ())

    def order(name):
        route = dice.choice([("front",), ("front", "teller"), ("front", "teller"), ("front", "middle", "teller")])
        tools = list(NEEDS) if len(route) > 1 else ["note", "ticket"]
        writes = tuple(write(f"{name}-w{at}", tools) for at in range(dice.randint(1, 3)))
        return Order(name, route, writes, dice.choice(["run", "run", "start", "twice"]))

    drawn = {f"s{n}": [order(f"s{n}-m{at}") for at in range(dice.randint(1, 2))] for n in range(sessions)}
    drawn["s0"][0] = Order("s0-m0", ("front", "teller"), (Write("s0-m0-w0", "note", "die", ()),), "run")
    return drawn


class Provider:
    """Does as each order says. It tries again whatever came back unknown or declined, at every level."""

    def __init__(self, seed, sessions, path):
        self._orders = {order.id: order for orders in sessions.values() for order in orders}
        self._dice, self._path = random.Random(seed), path
        self.faults = Counter()

    def __call__(self, prompt):
        if prompt.agent == "front":
            said = " ".join(each["content"] for each in prompt.body["messages"] if each["role"] == "user")
            ledger.record(self._path, "heard", messages=re.findall(r"order (\S+)", said))
        fault = self._dice.choices([None, "429", "500", "stall"], [91, 3, 3, 3])[0]
        self.faults.update([fault] if fault else [])
        if fault == "stall":
            time.sleep(self._dice.uniform(1, MODEL_TIMEOUT + 2))
        elif fault:
            return Raw(int(fault), {"error": {"message": "Not now."}}, {"Retry-After": "1"} if fault == "429" else {})
        return self._step(prompt)

    def _step(self, prompt):
        name, only = re.findall(r"order (\S+)(?: only (\S+))?", prompt.message)[-1]
        order = self._orders[name]
        writes = [each for each in order.writes if not only or each.ref in only.split(",")]
        below = order.route[order.route.index(prompt.agent) + 1 :]
        if prompt.step == 0:
            again = writes
        elif below:
            again = [each for each in writes if each.ref in prompt.results[0]]
        else:
            ended = zip(writes, prompt.results, strict=False)
            again = [each for each, text in ended if "outcome is unknown" in text or "declined" in text]
        refs = ",".join(each.ref for each in again)
        if prompt.step > 1 or not again:
            return f"Finished {name}. Not settled: {refs}"
        if below:
            return call(below[0], task=f"order {name} only {refs}")
        return [call(each.tool, ref=each.ref, trouble=each.trouble) for each in again]
