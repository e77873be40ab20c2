"""What every runtime is asked to do. Peers import this in their own environments, so it needs no library."""

import json
import os
import pickle
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

MODEL = "gpt-4o"
QUEUE = "bench"
STEPS = 100
"""Model calls allowed in a turn. This is Retinue's default, and the peers' lower ones are raised to it."""

Line = tuple[Literal["user", "assistant", "call", "result"], str]
"""One thing in a conversation. A call's text is its `signature`."""


class Failed(Exception):
    """The run cannot be trusted, so it gives no figures."""


def signature(name: str, arguments: dict[str, Any]) -> str:
    return f"{name} {json.dumps(arguments, sort_keys=True, separators=(',', ':'))}"


@dataclass(frozen=True)
class Choice:
    """Something that an agent's model may call. Only Retinue runs a prompt topic or a direct reply."""

    name: str
    description: str
    parameters: dict[str, Any]
    kind: Literal["tool", "topic", "prompt", "agent"] = "tool"
    read_only: bool = True
    direct: bool = False


@dataclass(frozen=True)
class Agent:
    name: str
    instructions: str
    choices: Sequence[Choice] = ()
    description: str = ""
    """Set for a connected agent."""


@dataclass(frozen=True)
class Script:
    """All that one agent's model reads and says. Its first line is found in no other script."""

    agent: Agent
    lines: Sequence[Line]
    handed_over: bool = False
    """Whether the caller's conversation may come before the first line."""


@dataclass(frozen=True)
class Session:
    """The messages to send with the replies that must come back, and the work that this must take."""

    agent: str
    turns: Sequence[tuple[str, str]]
    scripts: Sequence[Script]
    model_calls: int
    tool_calls: int


@dataclass(frozen=True)
class Stage:
    """What a worker needs: the agents, callers first, and the result for each call's signature."""

    agents: Sequence[Agent]
    results: dict[str, str] = field(default_factory=dict[str, str])

    def function(self, name: str, folder: Path) -> Callable[..., Awaitable[str]]:
        """The one implementation of every tool and Python topic. Each call adds a byte to the tally."""
        tally = os.open(folder / "tally", os.O_WRONLY | os.O_APPEND)

        async def recorded(**arguments: Any) -> str:
            os.write(tally, b".")
            return self.results[signature(name, arguments)]

        return recorded


@dataclass(frozen=True)
class Workload:
    stage: Stage
    warm_up: Sequence[Session]
    """Their opening messages differ from the timed sessions', so that no whole conversation is cached ahead."""
    sessions: Sequence[Session]
    concurrency: int
    model_seconds: float = 0
    about: dict[str, Any] = field(default_factory=dict[str, Any])

    def save(self, folder: Path) -> None:
        scripts = [script for each in (*self.warm_up, *self.sessions) for script in each.scripts]
        (folder / "stage").write_bytes(pickle.dumps(self.stage))
        (folder / "model").write_bytes(pickle.dumps((scripts, self.model_seconds)))
        (folder / "tally").touch()


def load(file: Path) -> Any:
    """One of the files that `Workload.save` wrote in this run's private folder."""
    return pickle.loads(file.read_bytes())
