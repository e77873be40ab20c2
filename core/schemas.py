"""Typed inputs and outputs: their JSON Schema, and checking values against one."""

import contextlib
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, ValidationError, model_validator
from pydantic_core import from_json, to_json

from .errors import ToolError
from .wire import Values, Wire, as_text


class Value(Wire):
    """A typed input or output."""

    type: Literal["string", "integer", "number", "boolean", "array", "object"] = "string"
    description: str = ""
    enum: list[JsonValue] | None = Field(default=None, min_length=1)
    pattern: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    items: "Value | None" = None
    default: JsonValue = None
    required: bool = Field(default=True, description="A value that has a default is never required")
    private: bool = Field(default=False, description="For tools and bindings only; no model sees it")

    @model_validator(mode="after")
    def _usable(self) -> Self:
        try:
            re.compile(self.pattern or "")
            for value in [*(self.enum or []), *([] if self.default is None else [self.default])]:
                _check(value, self.json_schema())
        except (re.error, ToolError) as error:
            raise ValueError(f"its pattern, enum or default does not fit: {error}") from None
        return self

    @property
    def needed(self) -> bool:
        return self.required and self.default is None

    def json_schema(self) -> Values:
        schema = {"type": self.type} | self.model_dump(exclude_defaults=True, exclude={"required", "private", "items"})
        if self.type == "array":
            schema["items"] = self.items.json_schema() if self.items else {}
        return schema


def object_schema(values: Mapping[str, Value]) -> Values:
    return {
        "type": "object",
        "properties": {name: value.json_schema() for name, value in values.items()},
        "required": [name for name, value in values.items() if value.needed],
        "additionalProperties": False,
    }


def conform(values: Values, schema: Values) -> Values:
    """`values` with defaults filled in and text such as "42" read as its type. Raises ToolError."""
    properties: Values = schema.get("properties", {})
    typed = {name: each["default"] for name, each in properties.items() if _has_default(each)}
    for name, value in values.items():
        if value is not None or name in schema.get("required", ()):
            typed[name] = _coerce(value, properties.get(name))
    if typed or schema.get("required"):
        _check(typed, schema)
    return typed


def explain(error: ValidationError) -> str:
    """A pydantic error on one line, without the values."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")]))
        for each in error.errors()
    )


def _has_default(schema: Values | bool) -> bool:
    return isinstance(schema, dict) and schema.get("default") is not None


def _coerce(value: Any, schema: Values | bool | None) -> Any:
    wanted = schema.get("type") if isinstance(schema, dict) else None
    if wanted == "string" and type(value) in (int, float):
        return as_text(value)
    if isinstance(value, str) and wanted in ("integer", "number", "boolean", "array", "object"):
        with contextlib.suppress(ValueError):
            value = from_json(value, allow_inf_nan=False)
    # 42.0 and 42 must be one call, or a rejected call could come back in the other spelling.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check(value: Any, schema: Values) -> None:
    errors = list(_validator(to_json(schema)).iter_errors(value))
    if errors:
        named = (": ".join([*map(str, error.absolute_path), error.message[:300]]) for error in errors[:5])
        raise ToolError("; ".join(named))


@lru_cache(maxsize=4096)
def _validator(schema: bytes) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # An empty registry keeps a `$ref` in a stranger's schema from being fetched.
    return Draft202012Validator(from_json(schema), registry=Registry[Any]())
