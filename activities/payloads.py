"""Retinue's models as Temporal payloads.

They travel as raw JSON payloads, so the user's payload converter is neither needed nor replaced, and the
user's codec still applies.
"""

from typing import TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from ..core.wire import Wire

W = TypeVar("W", bound=Wire)


def pack(value: Wire) -> RawValue:
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=value.encode()))


def unpack(kind: type[W], raw: RawValue | Payload) -> W:
    """Raises pydantic's ValidationError."""
    return kind.model_validate_json((raw.payload if isinstance(raw, RawValue) else raw).data)
