"""`@tool`: a Python function that an agent may call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, get_type_hints, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from .errors import ToolError
from .schemas import conform, explain
from .transcript import Said
from .wire import Values

P = ParamSpec("P")
R = TypeVar("R")

TIMEOUT = 120.0


@dataclass
class Context:
    """Given to a tool that has a parameter of this type."""

    variables: Values = field(default_factory=Values)
    """The agent's variables. Changes are kept when the tool returns."""
    idempotency_key: str = ""
    """The same for every attempt at this call, and different for every other call."""
    user: str = ""
    session: str = ""
    chain: Sequence[str] = ()
    conversation: Sequence[Said] = ()
    """Filled for a topic, and empty for a tool."""


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """A function with the rules for calling it. Calling the object calls the function, with no gate."""

    function: Callable[P, R]
    name: str
    permission: str | None = None
    read_only: bool = False
    idempotent: bool = False
    confirm: bool = False
    timeout: float = TIMEOUT
    examples: Sequence[str] = ()
    description: str = ""
    parameters: Values | None = None
    """A JSON Schema to use in place of the signature."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @cached_property
    def schema(self) -> Values:
        return self.parameters or self._model.model_json_schema(schema_generator=_Untitled)

    @cached_property
    def summary(self) -> str:
        return self.description or (self._docstring.description or "").strip()

    @cached_property
    def context_parameter(self) -> str | None:
        return next((name for name, hint in self._hints.items() if hint is Context), None)

    def bind(self, arguments: Values) -> tuple[Values, Values]:
        """Checks arguments. Returns them in full as JSON, and as the function takes them."""
        if self.parameters:
            typed = conform(arguments, self.parameters)
            return typed, typed
        try:
            model = self._model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            raise ToolError(explain(error)) from None
        keywords = {str(info.alias): getattr(model, name) for name, info in self._model.model_fields.items()}
        return model.model_dump(mode="json", by_alias=True), keywords

    @cached_property
    def _hints(self) -> dict[str, Any]:
        hints = get_type_hints(self.function, include_extras=True)
        return {name: hints.get(name, Any) for name in inspect.signature(self.function).parameters}

    @cached_property
    def _docstring(self) -> Any:
        import docstring_parser

        return docstring_parser.parse(inspect.getdoc(self.function) or "")

    @cached_property
    def _model(self) -> type[BaseModel]:
        described = {each.arg_name: {"description": each.description} for each in self._docstring.params}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"its parameter {str(parameter)!r} cannot be passed by name")
            if name != self.context_parameter:
                default: Any = ... if parameter.default is parameter.empty else parameter.default
                # The alias frees a parameter to be called `schema`, `json` or `_id`.
                info = Field(default, alias=name, **described.get(name, {}))
                fields[f"p{len(fields)}"] = (self._hints[name], info)
        # NaN compares false with everything, so it would slip past a condition such as `amount > 100`.
        return create_model("Arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> Values:
        return {key: value for key, value in super().generate(schema, mode).items() if key != "title"}


class ToolOptions(TypedDict, total=False):
    permission: str | None
    read_only: bool
    idempotent: bool
    confirm: bool
    timeout: float
    examples: Sequence[str]
    description: str
    parameters: Values


@overload
def tool(function: Callable[P, R], /, *, name: str = "", **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(*, name: str = "", **options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, *, name: str = "", **options: Any) -> Any:
    """Makes a function, sync or async, into a tool.

    Args:
        name: What planners call it. By default, the function's name.
        permission: What every link of the chain must hold.
        read_only: It has no effect outside the session, so it is safe to repeat.
        idempotent: It is safe to repeat under `Context.idempotency_key`. Other writes run at most once.
        confirm: The session's user must consent to each call.
        timeout: Seconds allowed for one attempt.
        examples: Messages that call for it, for the local planner.
        description: By default, the docstring.
        parameters: A JSON Schema. By default, made from the signature and docstring.
    """

    def wrap(function: Callable[..., Any]) -> Tool[..., Any]:
        return Tool(function, name or function.__name__, **options)

    return wrap(function) if function else wrap
