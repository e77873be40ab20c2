"""The base of everything that enters Temporal's history.

Defaults are left out of the JSON, so a field's default is part of the format and must never change.
"""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import PydanticUndefined, to_json

SHORT = 16
"""The length of a digest that every step repeats in history, and that guards only against accident."""

Values = dict[str, Any]
"""JSON values by name: arguments, variables, inputs, or a JSON Schema."""


class Wire(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, serialize_by_alias=True, validate_by_name=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        # pydantic would deep-copy each `[]` and `{}` default, for every instance.
        for field in cls.__pydantic_fields__.values():
            if field.default in ([], {}):
                field.default, field.default_factory = PydanticUndefined, type(field.default)

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @classmethod
    def build_all(cls) -> None:
        """Builds now the schemas that pydantic would build, and import for, at their first use."""
        for model in cls.__subclasses__():
            model.model_rebuild()
            model.build_all()


def digest(*parts: str | bytes) -> str:
    """A 128-bit name for the parts, for caches and IDs."""
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()[:32]


def canonical(value: Any) -> bytes:
    """JSON that is the same for equal values, whatever the order of their keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value, fallback=str, inf_nan_mode="null").decode()


def size(value: Any) -> int:
    return len(to_json(value))


def cut(text: str, limit: int) -> str:
    """The start of `text`, in at most `limit` bytes."""
    return text.encode(errors="replace")[:limit].decode(errors="ignore")
