"""The archive's format: a chain of records, each a signed seal followed by the runs that it lists."""

import hashlib
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import ValidationError

from . import keys
from .errors import RetinueError
from .wire import Wire

_SIGNED = b"retinue archive\n"


class Damaged(RetinueError):
    """A record is not as it was sealed."""

    def __init__(self, number: int, why: str) -> None:
        super().__init__(f"Record {number} of the archive {why}.")


class Run(Wire):
    workflow_id: str
    run_id: str
    started: datetime
    closed: datetime
    size: int
    sha256: str
    """Of its `size` bytes, as they are stored."""


class Seal(Wire):
    format: Literal[1]
    number: int
    previous: str
    """The digest of the seal before. Empty in the first."""
    time: datetime
    namespace: str
    latest: datetime
    """No run in this record or an earlier one closed after this."""
    exported: dict[str, datetime]
    """For each project on each server, how far its last complete export got."""
    runs: list[Run]


class Sealed(NamedTuple):
    """A seal whose signature has been checked."""

    seal: Seal
    digest: str
    length: int
    """Of the two lines that hold the seal and its signature."""

    def places(self) -> list[tuple[Run, int]]:
        """Each run, with its offset in the record."""
        places: list[tuple[Run, int]] = []
        offset = self.length
        for run in self.seal.runs:
            places.append((run, offset))
            offset += run.size
        return places

    def check(self, run: Run, body: bytes) -> None:
        if sha256(body) != run.sha256:
            raise Damaged(self.seal.number, f"holds a changed copy of {run.workflow_id} (run {run.run_id})")

    def check_all(self, record: bytes) -> None:
        for run, offset in self.places():
            self.check(run, record[offset : offset + run.size])
        if len(record) != self.length + sum(run.size for run in self.seal.runs):
            raise Damaged(self.seal.number, "holds more than its seal lists")


class Head(Wire):
    """The end of a chain, and who signs it."""

    number: int
    digest: str
    key: str


class Exported(Wire):
    runs: int = 0
    """How many this export added."""
    head: Head | None = None


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write(seal: Seal, bodies: list[bytes], key: keys.PrivateKey) -> bytes:
    line = seal.encode()
    return b"".join([line, b"\n", keys.sign(key, _SIGNED + line).encode(), b"\n", *bodies])


def read(record: bytes, number: int, public: str) -> Sealed:
    """The seal at the start of the record that is stored under `number`. Raises Damaged."""
    line, signature, *_ = [*record.split(b"\n", 2), b""]
    if not keys.verifies(public, signature.decode(errors="replace"), _SIGNED + line):
        raise Damaged(number, "was changed, or was not signed with this key")
    try:
        seal = Seal.model_validate_json(line)
    except ValidationError:
        raise Damaged(number, "is in a newer format. Upgrade Retinue to read it") from None
    if seal.number != number:
        raise Damaged(number, f"is out of order: it was sealed as record {seal.number}")
    return Sealed(seal, sha256(line), len(line) + len(signature) + 2)
