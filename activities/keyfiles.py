"""Private keys on disk."""

import os
from pathlib import Path

from ..core import keys
from ..core.display import one_line
from ..core.errors import RetinueError


def read_key(path: str | Path) -> keys.PrivateKey:
    """A key with a passphrase takes it from `RETINUE_KEY_PASSPHRASE`."""
    passphrase = os.environ.get("RETINUE_KEY_PASSPHRASE")
    try:
        data = Path(path).read_bytes()
        if data.startswith(b"ssh-"):
            raise ValueError("It is a public key. Give the file without .pub")
        return keys.read_private(data, passphrase.encode() if passphrase else None)
    except OSError as error:
        raise RetinueError(f"Cannot read the key {path}: {error.strerror}.") from None
    except ValueError as error:
        hint = " Set RETINUE_KEY_PASSPHRASE." if "password" in str(error) else ""
        raise RetinueError(f"Cannot use the key {path}: {str(error).rstrip('.')}.{hint}") from None


def read_public(key: str, folder: Path, hint: str = "") -> str:
    """`key` is a public key's line, or its file. `hint` says what to do about a file that cannot be read."""
    try:
        text = key if key.startswith("ssh-") else (folder / Path(key).expanduser()).read_text(encoding="utf-8-sig")
        return keys.public_line(text.strip())
    except OSError as error:
        raise RetinueError(f"Cannot read {key}: {error.strerror}.{hint}") from None
    except ValueError as error:
        raise RetinueError(f"This is not an OpenSSH Ed25519 public key: {error}.") from None


def write_key(path: Path, name: str) -> str:
    """Writes a new key pair that only its owner can read, and returns the public line. Overwrites nothing."""
    key, public = keys.PrivateKey.generate(), path.with_name(f"{path.name}.pub")
    if path.exists() or public.exists():
        raise RetinueError(f"{path if path.exists() else public} already exists. Choose another --out, or remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
        file.write(keys.private_text(key))
    line = f"{keys.public_line(key)} {one_line(name)}"
    public.write_text(f"{line}\n", encoding="utf-8")
    return line
