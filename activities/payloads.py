"""Retinue's models as Temporal payloads.

They travel as raw JSON payloads, so the user's payload converter is neither needed nor replaced, and the
user's codec still applies.
"""

from typing import TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from ..core.errors import RetinueError
from ..core.wire import Wire

W = TypeVar("W", bound=Wire)

KEYS = "RETINUE_ENCRYPTION_KEYS"
ENCRYPTED = b"binary/retinue-aes-gcm"


class MissingKey(RetinueError):
    """A payload is encrypted, and no key of this process opens it."""

    def __init__(self, payload: Payload) -> None:
        super().__init__(
            f"Cannot decrypt data that was encrypted with the key {key_of(payload)[0][:8]!r}. "
            f"Add that key to {KEYS} for this process."
        )


def is_encrypted(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == ENCRYPTED


def key_of(payload: Payload) -> tuple[str, list[str]]:
    """The ID of the key that encrypted it, and a mark from each other key that its writer held."""
    key_id, *vouchers = payload.metadata.get("key", b"").decode(errors="replace").split(" ")
    return key_id, vouchers


def plain(raw: RawValue | Payload) -> Payload:
    """Raises MissingKey if it is still encrypted after the codec."""
    payload = raw.payload if isinstance(raw, RawValue) else raw
    if is_encrypted(payload):
        raise MissingKey(payload)
    return payload


def pack(value: Wire) -> RawValue:
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=value.encode()))


def unpack(kind: type[W], raw: RawValue | Payload) -> W:
    """Raises pydantic's ValidationError, or MissingKey."""
    return kind.model_validate_json(plain(raw).data)
