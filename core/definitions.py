"""The agents file, as pydantic models. They can also be built in Python."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    StrictInt,
    model_validator,
)

from . import limits
from .budget import Budget, Duration
from .schemas import Value
from .tools import TIMEOUT, Tool
from .wire import Wire


def valid_name(name: str, longest: int = limits.NAME) -> str:
    if not 0 < len(name) <= longest or "/" in name or name != name.strip() or not name.isprintable():
        raise ValueError(
            f"{name[:80]!r} must be 1 to {longest} printable characters, with no '/' and no space at its ends"
        )
    return name


def _function(value: object) -> object:
    if isinstance(value, Tool) or (isinstance(value, str) and value.count(":") == 1):
        return value  # pyright: ignore[reportUnknownVariableType]
    raise ValueError("write module:function, or in Python give a function decorated with @tool")


def _history(value: object) -> object:
    if value in ("all", "none") or (type(value) is int and value >= 0):
        return value
    raise ValueError("write all, none, or a number of turns")


def _short_for(key: str, full: type[Wire]) -> BeforeValidator:
    """Lets one value stand for a mapping that has only `key`."""

    def expand(value: Any) -> Any:
        return value if isinstance(value, dict | full) else {key: value}  # pyright: ignore[reportUnknownVariableType]

    return BeforeValidator(expand, json_schema_input_type=str | full)


def _or_empty(full: type[Wire]) -> BeforeValidator:
    """Lets `name:` with nothing after it stand for all the defaults."""
    return BeforeValidator(lambda value: full() if value is None else value, json_schema_input_type=full | None)


Name = Annotated[str, AfterValidator(valid_name)]
Function = Annotated[
    str | Tool[..., Any],
    PlainValidator(_function, json_schema_input_type=str),
    PlainSerializer(lambda function: getattr(function, "name", function)),
]


def _one_of(definition: Wire, *keys: str) -> str:
    """The one key among `keys` that is set."""
    given = [key for key in keys if getattr(definition, key) is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of: {', '.join(key.rstrip('_') for key in keys)}")
    return given[0]


class Price(Wire):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class Model(Wire):
    """A language model."""

    name: str = Field(description="A pydantic-ai model name, or `local` for the local planner")
    fallback: list[str] = Field(default=[], description="Tried in order when the one before fails")
    settings: dict[str, JsonValue] = Field(default={}, description="pydantic-ai settings, such as temperature")
    context_tokens: int | None = Field(default=None, ge=1000, description="The size of its context window")
    timeout: Duration = 300
    base_url: str | None = Field(default=None, description="For `name` only, in place of its provider's address")
    api_key_env: str | None = Field(default=None, description="The environment variable with the key for `name`")
    price: Price | None = Field(default=None, description="For a model whose price is not published")


ModelOrName = Annotated[Model, _short_for("name", Model)]


class Offered(Wire):
    """What a planner is told about a choice."""

    description: str = ""
    examples: list[str] = Field(default=[], description="Messages that call for it")
    hidden: bool = Field(default=False, description="Only step topics can call it")


class Guarded(Wire):
    """The rules for a tool that has no `@tool` to state them."""

    permission: str | None = None
    read_only: bool = False
    idempotent: bool = False
    confirm: bool = False
    timeout: Duration = TIMEOUT


class ToolUse(Offered, Guarded):
    """A Python function, or one of your own Temporal activities or workflows."""

    run: Function | None = None
    activity: str | None = None
    workflow: str | None = None
    name: Name | None = None
    task_queue: str | None = None
    inputs: dict[str, Value] = Field(default={}, description="Passed to the activity or workflow, in this order")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        misplaced = self.model_fields_set & {*Guarded.model_fields, "inputs", "task_queue"}
        if _one_of(self, "run", "activity", "workflow") == "run" and misplaced:
            raise ValueError(f"{min(misplaced)} does not go with run. A function's rules are set in its @tool")
        return self


class McpTool(Offered, Guarded):
    """One allowed tool of an MCP server."""


class McpServer(Wire):
    command: list[str] | None = Field(default=None, min_length=1, description="A program and its arguments, for stdio")
    env: list[str] = Field(default=[], description="The worker's environment variables that the program gets")
    url: str | None = None
    headers: dict[str, str] = Field(default={}, description="Each header, with the environment variable that holds it")

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        _one_of(self, "command", "url")
        return self


_STEP_KEYS = {
    "say": set[str](),
    "ask": {"into", "expect", "attempts"},
    "set": set[str](),
    "if_": {"then", "else_"},
    "for_each": {"as_", "do"},
    "call": {"with_", "into"},
    "prompt": {"into"},
}


class Step(Wire):
    """One instruction of a step topic."""

    say: str | None = None
    ask: str | None = None
    expect: Value = Value.model_construct()
    attempts: int = Field(default=3, ge=1, le=10)
    set: dict[str, JsonValue] | None = None
    if_: str | None = Field(default=None, alias="if", description="A CEL condition")
    then: list["Step"] = []
    else_: list["Step"] = Field(default=[], alias="else")
    for_each: str | list[JsonValue] | None = None
    as_: str = Field(default="item", alias="as")
    do: list["Step"] = []
    call: str | None = None
    with_: dict[str, JsonValue] = Field(default={}, alias="with")
    prompt: str | None = None
    into: str | None = None

    @model_validator(mode="after")
    def _one_verb(self) -> Self:
        verb = _one_of(self, *_STEP_KEYS)
        if misplaced := self.model_fields_set - {verb} - _STEP_KEYS[verb]:
            raise ValueError(f"{min(misplaced).rstrip('_')} does not go with {verb.rstrip('_')}")
        if verb in ("ask", "prompt") and not self.into:
            raise ValueError(f"{verb} needs `into`, the name that takes the answer")
        return self


Reply = Annotated[Literal["planner", "direct"], Field(description="`direct` passes its answer on unchanged")]


class Topic(Offered):
    """A small routine that shares the agent's conversation, variables and permissions."""

    prompt: str | None = None
    run: Function | None = None
    steps: list[Step] | None = None
    use: str | None = Field(default=None, description="The name of a topic at the top of the file")
    inputs: dict[str, Value] = {}
    outputs: dict[str, Value] = {}
    model: ModelOrName | None = None
    reply: Reply = "planner"

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kind = _one_of(self, "prompt", "run", "steps", "use")
        allowed = {"prompt": {"inputs", "model"}, "steps": {"inputs", "outputs", "model"}}.get(kind, set())
        if misplaced := self.model_fields_set & {"inputs", "outputs", "model"} - allowed:
            raise ValueError(f"{min(misplaced)} does not go with {kind}")
        return self


class Knowledge(Offered):
    """A folder of documents to search and cite."""

    folder: str
    permission: str | None = None


class Link(Wire):
    """How one agent calls another, and what it hands over."""

    when: str = Field(default="", description="Prose for the planner, added to the agent's description")
    history: Annotated[Literal["all", "none"] | StrictInt, BeforeValidator(_history)] | None = Field(
        default=None, description="By default `all`, or `none` for an A2A agent"
    )
    task: Literal["model", "message"] | None = Field(default=None, description="Who writes the task")
    inputs: dict[str, JsonValue] = Field(default={}, description="Inputs that code fills, as templates")
    reply: Reply = "planner"
    permission: str | None = None
    confirm: bool = False
    hidden: bool = Field(default=False, description="Only step topics can call it")


class Callee(Wire):
    """All that a caller knows of a connected agent."""

    description: str = ""
    examples: list[str] = Field(default=[], description="Messages that call for it")
    inputs: dict[str, Value] = {}
    task_queue: Name | None = None


class Service(Callee):
    """An agent that is defined elsewhere: on another task queue, or behind an A2A address."""

    a2a: str | None = None
    token_env: str | None = Field(default=None, description="The environment variable with the A2A bearer token")
    timeout: Duration | None = Field(
        default=None, description="How long to wait for a worker (30s), or for an A2A agent's answer (120s)"
    )

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        _one_of(self, "task_queue", "a2a")
        return self


class Agent(Callee):
    instructions: str = ""
    entry: bool = Field(default=False, description="Users may address it. The first agent always is an entry")
    model: ModelOrName | None = None
    outputs: dict[str, Value] = {}
    private: list[str] = Field(default=[], description="Variables that no model may see")
    permissions: list[str] = []
    grants: dict[str, list[str]] = Field(
        default={}, description="Who may cause each permission's use without holding it"
    )
    tools: list[Annotated[ToolUse, _short_for("run", ToolUse)]] = []
    mcp: dict[str, dict[str, Annotated[McpTool, _or_empty(McpTool)]]] = Field(
        default={}, description="The allowed tools of each MCP server"
    )
    topics: dict[Name, Annotated[Topic, _short_for("use", Topic)]] = {}
    fallback: str | None = Field(default=None, description="The topic that handles what nothing else fits")
    knowledge: dict[Name, Annotated[Knowledge, _short_for("folder", Knowledge)]] = {}
    connected: dict[Name, Annotated[Link, _or_empty(Link)]] = {}
    budget: Budget = Budget.model_construct()


class Rule(Wire):
    """Who may approve the use of one permission."""

    by: list[str] = Field(min_length=1, description="Approvers or roles")
    quorum: StrictInt = Field(default=1, ge=1)
    expires: Duration = 86400
    also_when: str | None = Field(
        default=None, description="A CEL condition that demands approval within authority too"
    )


class Approver(Wire):
    key: str = Field(description="A path, or the OpenSSH public key line itself")
    roles: list[str] = []
    user: str | None = Field(
        default=None, description="Their name as a session's user. By default, the approver's name"
    )


class Webhook(Wire):
    """Where each new request is announced."""

    url_env: str = Field(description="The environment variable that holds the URL")
    secret_env: str | None = Field(default=None, description="The environment variable with a secret to sign with")


class Archive(Wire):
    enabled: bool = True
    every: Duration = 3600
    location: str | None = Field(default=None, description="A folder, or an object store's URL")
    key: str | None = Field(default=None, description="The path of the private key that seals it")


class Definitions(Wire):
    """An agents file."""

    agents: dict[Name, Agent] = Field(min_length=1)
    model: ModelOrName | None = None
    task_queue: Name | None = None
    topics: dict[Name, Topic] = Field(default={}, description="Topics that several agents use")
    services: dict[Name, Service] = {}
    mcp_servers: dict[Name, McpServer] = {}
    approvals: dict[str, Rule] = {}
    approvers: dict[Name, Approver] = {}
    webhook: Webhook | None = None
    idle: Duration = Field(30 * 86400, description="A session with no message for this long closes")
    results: str | None = Field(default=None, description="A folder or an object store's URL, for large results")
    archive: Archive = Archive.model_construct()

    @property
    def entries(self) -> list[str]:
        """The agents that users may address, the default first."""
        return [name for index, (name, agent) in enumerate(self.agents.items()) if agent.entry or not index]
