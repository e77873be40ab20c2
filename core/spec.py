"""An agent as a workflow knows it. A turn pins one spec, and history records each one once."""

import base64
import zlib
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

from .budget import Budget
from .definitions import Model, Topic
from .schemas import Value, object_schema
from .tools import TIMEOUT
from .wire import SHORT, Values, Wire, digest

Effect = Literal["read", "idempotent", "write"]

LOCAL = "local"
"""The model name that asks for the local planner."""

ASK = "ask_user"
FINISH = "finish"
PROMPT = "prompt_model"
READ = "read_result"
SEARCH = "search_choices"
BUILTINS = (ASK, FINISH, PROMPT, READ, SEARCH)


class Offer(Wire):
    """One choice: what a planner is told about it, and how the workflow runs it."""

    name: str
    kind: Literal["tool", "topic", "knowledge", "agent", "builtin"] = "tool"
    description: str = ""
    parameters: Values = {}
    effect: Effect = "read"
    timeout: float = TIMEOUT
    inline: bool = False
    """Its activity only passes the gate and touches nothing, so it may be a local activity."""
    direct: bool = False
    """Its result is the agent's reply."""
    hidden: bool = False
    """Only step topics can call it."""
    alias_of: str = ""
    """The function, activity or workflow behind it, where that has another name."""
    topic: Topic | None = None
    """The definition of a prompt topic or a step topic."""

    @property
    def target(self) -> str:
        """What makes two calls, by any agents, calls to the same thing."""
        return self.alias_of or self.name


class Spec(Wire):
    agent: str
    instructions: str = ""
    """A template."""
    model: Model | None = None
    """None stands for the local planner."""
    offers: list[Offer] = []
    """In a stable order, with the builtins last."""
    fallback: str | None = None
    inputs: dict[str, Value] = {}
    outputs: dict[str, Value] = {}
    private: list[str] = []
    budget: Budget = Budget.model_construct()
    idle: float = 30 * 86400

    def replace(self, **changes: Any) -> "Spec":
        """A plain copy would keep what the properties below have cached."""
        return Spec.model_construct(**{name: getattr(self, name) for name in Spec.model_fields} | changes)

    @cached_property
    def digest(self) -> str:
        return digest(self.encode())[:SHORT]

    @property
    def planner(self) -> str:
        return self.model.name if self.model else LOCAL

    @cached_property
    def packed(self) -> str:
        packer = zlib.compressobj(9, wbits=-15, zdict=_COMMON_WORDS)
        return base64.b64encode(packer.compress(self.encode()) + packer.flush()).decode()

    @cached_property
    def by_name(self) -> dict[str, Offer]:
        return {offer.name: offer for offer in [*COMMON, *self.offers]}

    @cached_property
    def choices(self) -> list[Offer]:
        """The agent's own choices that a planner may pick."""
        return [offer for offer in self.offers if offer.kind != "builtin" and not offer.hidden]


def _builtin(name: str, description: str, parameters: dict[str, str], **more: Any) -> Offer:
    properties = {key: {"type": kind} for key, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return Offer.model_construct(name=name, kind="builtin", description=description, parameters=schema, **more)


COMMON = (
    _builtin(
        ASK,
        "Ask the user one question and wait for the answer. Use it only for what you need and do not know.",
        {"question": "string"},
        inline=True,
    ),
    _builtin(
        READ,
        "Read on in a result of which you were shown only the start.",
        {"result": "string", "offset": "integer"},
    ),
    _builtin(
        SEARCH,
        "You have more tools than are listed. Describe what you need, and the best matches become available.",
        {"query": "string"},
    ),
    _builtin(PROMPT, "A step topic's prompt.", {"topic": "string", "prompt": "string"}, hidden=True, timeout=600),
)
"""Builtins that every agent has. They are the same everywhere, so history does not record them."""


def finish(outputs: dict[str, Value]) -> Offer:
    """The builtin with which an agent that has typed outputs ends its turn."""
    findings = Value(description="What you found or did, in words", required=False)
    return Offer(
        name=FINISH,
        kind="builtin",
        description="End your work and give your results. Call it alone, once you have everything.",
        parameters=object_schema({"findings": findings} | outputs),
        inline=True,
        direct=True,
    )


# Part of the stored format: it must never change.
_COMMON_WORDS = (
    b'{"agent":"","instructions":"You are the "'
    b',"model":{"name":"anthropic:claude-openai-chat:gpt-"},"offers":[{"name":"'
    b'","kind":"topic","kind":"agent","description":"What this agent should do"}},"required":["task"],"enum":["'
    b'"integer"},"effect":"write"},"additionalProperties":false},"inline":true},{"name":"","description":"The '
    b'","parameters":{"type":"object","properties":{"task":{"type":"string"}},"required":["'
)


@lru_cache(maxsize=256)
def _unpacked(packed: str) -> Spec:
    """Sessions with the same spec share one, which nothing ever changes."""
    return Spec.model_validate_json(zlib.decompressobj(-15, _COMMON_WORDS).decompress(base64.b64decode(packed)))


def _unpack(value: Any) -> Any:
    return _unpacked(value) if isinstance(value, str) else value


PackedSpec = Annotated[Spec, BeforeValidator(_unpack), PlainSerializer(lambda spec: spec.packed)]
"""Compressed in history, where it would otherwise outweigh the conversation."""
