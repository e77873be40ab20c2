"""The server's bearer tokens: a file with one JSON object on each line, which holds digests only."""

import hashlib
import hmac
import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, ValidationError

from ..core.errors import RetinueError
from ..core.requests import User
from ..core.schemas import explain

log = logging.getLogger("retinue")


class Holder(User):
    """One line of the file."""

    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class Tokens:
    """Raises RetinueError unless the file is valid and holds a token."""

    def __init__(self, file: Path) -> None:
        self._file, self._fault = file, ""
        self._data = _read(file)
        self._holders = _parse(self._data, file)
        if not self._holders:
            raise RetinueError(f"There are no tokens in {file}. Make one with `retinue tokens new USER`.")

    def user(self, token: str) -> User | None:
        """Whose token it is, as the file now stands. While the file is invalid, nobody's."""
        try:
            if (data := _read(self._file)) != self._data:
                self._holders, self._data = _parse(data, self._file), data
        except RetinueError as error:
            if self._fault != str(error):
                log.error("Every token is refused until this is mended: %s", error)
            self._fault = str(error)
            return None
        self._fault, presented = "", _digest(token)
        matches = [each for each in self._holders if hmac.compare_digest(each.sha256, presented)]
        return User(name=matches[0].name, permissions=matches[0].permissions) if matches else None


def add_token(file: Path, user: str, permissions: Sequence[str] | None = None) -> str:
    """Returns the new token, which is stored nowhere."""
    token = f"retinue_{secrets.token_urlsafe(32)}"
    try:
        holder = Holder.model_validate({"name": user, "permissions": permissions, "sha256": _digest(token)})
    except ValidationError as error:
        raise RetinueError(f"Cannot make that token: {explain(error)}.") from None
    data = _read(file)
    _parse(data, file)
    with open(file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
        opened.write((b"\n" if data and not data.endswith(b"\n") else b"") + holder.encode() + b"\n")
    return token


def _digest(token: str) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode()).hexdigest()


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise RetinueError(f"Cannot read {file}: {error.strerror}.") from None


def _parse(data: bytes, file: Path) -> list[Holder]:
    try:
        lines = data.decode("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise RetinueError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    holders: dict[str, Holder] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        try:
            holder = Holder.model_validate_json(line)
        except ValidationError as error:
            raise RetinueError(f"{file}:{number}: {explain(error)}. Mend or delete that line.") from None
        if holders.setdefault(holder.sha256, holder) != holder:
            raise RetinueError(f"{file}:{number}: An earlier line has the same token. Delete one of them.")
    return list(holders.values())
