"""Ed25519 keys in OpenSSH's formats, and signatures made with them."""

import base64

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

PrivateKey = Ed25519PrivateKey


def private_text(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )


def public_line(key: PrivateKey | str) -> str:
    """`ssh-ed25519 AAAA…` with no comment, so that equal keys give equal lines. Raises ValueError."""
    public = _public(key) if isinstance(key, str) else key.public_key()
    return public.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def read_private(data: bytes, password: bytes | None = None) -> PrivateKey:
    """Raises ValueError."""
    try:
        key = serialization.load_ssh_private_key(data, password)
    except (TypeError, UnsupportedAlgorithm) as error:
        raise ValueError(str(error)) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise ValueError("It is not an Ed25519 key")
    return key


def sign(key: PrivateKey, message: bytes) -> str:
    return base64.b64encode(key.sign(message)).decode()


def verifies(line: str, signature: str, message: bytes) -> bool:
    try:
        _public(line).verify(base64.b64decode(signature, validate=True), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _public(line: str) -> Ed25519PublicKey:
    key = serialization.load_ssh_public_key(line.encode()) if line.startswith("ssh-ed25519 ") else None
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("it does not start with `ssh-ed25519`")
    return key
