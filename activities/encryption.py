"""Encrypts payloads and failure messages with the keys in `RETINUE_ENCRYPTION_KEYS`."""

import base64
import dataclasses
import hmac
import os
import re
import secrets
from collections.abc import Sequence
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client
from temporalio.converter import (
    DataConverter,
    FailureConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)

from ..core import protocol
from ..core.errors import RetinueError
from ..core.wire import canonical
from .payloads import ENCRYPTED, KEYS, MissingKey, is_encrypted, key_of

NONCE = 12

# Their messages hold no user's data, and are for someone who may have no key.
IN_CLEAR = (MissingKey.__name__, protocol.REFUSED)


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.cipher = AESGCM(hmac.digest(secret, b"retinue encryption 1", "sha256"))
        self.id = self.vouch("")

    def vouch(self, key_id: str) -> str:
        """A mark that only a holder of this key can put on another key's ID."""
        return hmac.digest(self._secret, f"retinue key {key_id}".encode(), "sha256")[:4].hex()


def new_key() -> str:
    return base64.b64encode(secrets.token_bytes(32)).decode()


def configured_keys() -> list[Key]:
    """Empty if encryption is off. No error repeats a key."""
    text = os.environ.get(KEYS)
    if text is None:
        return []
    found = text.replace(",", " ").split()
    hint = "Make one with `retinue encryption-key`."
    if not found:
        raise RetinueError(f"{KEYS} is set but holds no key. {hint} To turn encryption off, unset it.")
    for number, each in enumerate(found, 1):
        if not re.fullmatch(r"[A-Za-z0-9+/]{43}=", each):
            raise RetinueError(f"Key {number} in {KEYS} is not 32 bytes in base64. {hint}")
    return [Key(base64.b64decode(each)) for each in found]


class Encryption(PayloadCodec, WithSerializationContext):
    """AES-256-GCM around the user's own codec. The first key encrypts, and every key decrypts.

    What it cannot decrypt it leaves as it is, for `unpack` to refuse: to raise here would let one stray signal
    stop a workflow for good. It raises only for a key that one of ours vouches for, since that is no stray. It
    means that this process has been left behind by a rotation.
    """

    def __init__(self, keys: Sequence[Key], inner: PayloadCodec | None = None) -> None:
        self._keys, self._inner = {key.id: key for key in keys}, inner
        self._first = keys[0]
        self._label = " ".join([keys[0].id, *(key.vouch(keys[0].id) for key in keys[1:])]).encode()

    def with_context(self, context: SerializationContext) -> Self:
        if not isinstance(self._inner, WithSerializationContext):
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _inner=self._inner.with_context(context))
        return bound

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._encrypt(each) for each in (await self._inner.encode(payloads) if self._inner else payloads)]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        plain = [self._decrypt(each) if is_encrypted(each) else each for each in payloads]
        return await self._inner.decode(plain) if self._inner and not any(map(is_encrypted, plain)) else plain

    def _encrypt(self, payload: Payload) -> Payload:
        nonce = os.urandom(NONCE)
        data = nonce + self._first.cipher.encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCRYPTED, "key": self._label}, data=data)

    def _decrypt(self, payload: Payload) -> Payload:
        key_id, vouchers = key_of(payload)
        if key := self._keys.get(key_id):
            try:
                return Payload.FromString(key.cipher.decrypt(payload.data[:NONCE], payload.data[NONCE:], None))
            except (InvalidTag, ValueError):
                return payload
        if any(key.vouch(key_id) in vouchers for key in self._keys.values()):
            raise MissingKey(payload)
        return payload


def encrypting(converter: DataConverter | None) -> DataConverter:
    """The user's converter, codec and failure converter, with encryption around them if it is on."""
    converter = converter or DataConverter.default
    if isinstance(converter.payload_codec, Encryption) or not (keys := configured_keys()):
        return converter
    return dataclasses.replace(
        converter,
        payload_codec=Encryption(keys, converter.payload_codec),
        failure_converter_class=_hiding_messages(converter.failure_converter_class),
    )


def with_encryption(client: Client) -> Client:
    """A client on the same connection that encrypts, if encryption is on."""
    converter = encrypting(client.data_converter)
    if converter is client.data_converter:
        return client
    config = client.config()
    config["data_converter"] = encrypting(config["data_converter"])
    return Client(**config)


def require_encryption(client: Client) -> None:
    """Refuses a client that would write plain text while encryption is on."""
    if not isinstance(client.data_converter.payload_codec, Encryption) and configured_keys():
        raise RetinueError(
            f"{KEYS} is set, but this Temporal client would not encrypt. Give the plugin to the client, after any "
            "other: `Client.connect(..., plugins=[RetinuePlugin(...)])`. Or use `retinue.client.Client.connect`."
        )


def _hiding_messages(base: type[FailureConverter]) -> type[FailureConverter]:
    """Temporal's own class for this would replace the user's."""

    def to_failure(self: FailureConverter, exception: BaseException, payloads: PayloadConverter, failure: Failure):
        base.to_failure(self, exception, payloads, failure)
        _hide(failure)

    return type(base.__name__, (base,), {"to_failure": to_failure})


def _hide(failure: Failure) -> None:
    """Moves each message and stack trace into the payload that codecs see, as Temporal's SDKs and UI expect."""
    if failure.application_failure_info.type not in IN_CLEAR:
        if not failure.HasField("encoded_attributes"):
            data = canonical({"message": failure.message, "stack_trace": failure.stack_trace})
            failure.encoded_attributes.CopyFrom(Payload(metadata={"encoding": b"json/plain"}, data=data))
        failure.message, failure.stack_trace = "Encoded failure", ""
    if failure.HasField("cause"):
        _hide(failure.cause)
