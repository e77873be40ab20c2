"""A project's archive: where its records and its key are, and how a record is read and added."""

import asyncio
import contextlib
import gzip
import tempfile
from collections.abc import AsyncIterator, Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from temporalio.api.history.v1 import History
from temporalio.client import Client

from ..core import keys, seals
from ..core.definitions import Archive
from ..core.errors import RetinueError
from ..core.seals import Damaged, Run, Seal, Sealed
from ..core.wire import digest
from .home import home
from .keyfiles import read_key, read_public, write_key
from .loopback import is_loopback
from .storage import open_store

if TYPE_CHECKING:
    from obstore.store import ObjectStore

LAST = "last"
"""Holds the number of a recent record, so that the end is found without a listing."""

Place = tuple[Run, Sealed, int]
"""A run, the seal that lists it, and its offset in that record."""


def record_path(number: int) -> str:
    return f"chain/{number:012}"


def index_path(workflow_id: str, number: int | str = "") -> str:
    """An empty file there says that the record may hold runs of the workflow."""
    return f"index/{digest(workflow_id)}/{number}"


class Records:
    """Every seal that it returns was signed with the trusted key, which is never taken from the archive.

    Args:
        folder: Where relative paths in `settings` start.
        address: Temporal's. Each namespace of each remote server has a default folder of its own.
        trusted: A public key or its file, in place of the project's.
    """

    def __init__(
        self, settings: Archive, folder: Path, address: str, namespace: str, trusted: str | None = None
    ) -> None:
        self._settings, self._folder, self._trusted = settings, folder, trusted
        self._default = digest("" if is_loopback(address) else address, namespace)[:8]

    @classmethod
    def of(cls, client: Client, settings: Archive, folder: Path) -> Self:
        return cls(settings, folder, client.service_client.config.target_host, client.namespace)

    @cached_property
    def location(self) -> str:
        return self._settings.location or str(home("archive", self._default))

    @cached_property
    def public(self) -> str:
        if self._trusted:
            return read_public(self._trusted, Path.cwd())
        if (public := Path(f"{self._key_file}.pub")).exists():
            return read_public(str(public), self._folder)
        if not self._key_file.exists():
            raise RetinueError(f"The archive's seals cannot be checked without its public key, {public}.")
        return keys.public_line(read_key(self._key_file))

    def private(self) -> keys.PrivateKey:
        """The default key is made on first use."""
        if self._settings.key is None and not self._key_file.exists():
            # A link appears whole or not at all, so two exporters that start at once end up with one key.
            with tempfile.TemporaryDirectory(dir=home("keys")) as drafts, contextlib.suppress(FileExistsError):
                write_key(Path(drafts, "archive"), "retinue-archive")
                for name in ("archive", "archive.pub"):
                    (home("keys") / name).hardlink_to(Path(drafts, name))
        key = read_key(self._key_file)
        self.public = keys.public_line(key)
        return key

    async def seal(self, number: int) -> Sealed | None:
        """None if there is no such record. The runs after the seal are not fetched."""
        start = b""
        try:
            async for chunk in (await self.store.get_async(record_path(number))).stream(64 * 1024):
                if (start := start + bytes(chunk)).count(b"\n") > 1:
                    break
        except FileNotFoundError:
            return None
        return seals.read(start, number, self.public)

    async def existing(self, number: int) -> Sealed:
        if sealed := await self.seal(number):
            return sealed
        raise Damaged(number, "is missing")

    async def last(self) -> int:
        """The archive has had at least this many records."""
        try:
            return max(int(await self.get(LAST)), 0)
        except (FileNotFoundError, ValueError):
            return 0

    async def add(self, seal: Seal, bodies: list[bytes], key: keys.PrivateKey) -> bool:
        """False if another exporter took that number first. One write makes the record, so it is never partial."""
        from obstore.exceptions import AlreadyExistsError

        paths = {index_path(run.workflow_id, seal.number) for run in seal.runs}
        await asyncio.gather(*(self.store.put_async(path, b"") for path in paths))
        try:
            record = seals.write(seal, bodies, key)
            await self.store.put_async(record_path(seal.number), record, mode="create", use_multipart=False)
        except AlreadyExistsError:
            return False
        await self.store.put_async(LAST, str(seal.number).encode())
        return True

    async def runs(self, workflow_id: str) -> dict[str, Place]:
        """The workflow's runs, by their IDs."""
        found: list[Place] = []
        names = [path.rpartition("/")[2] async for path in self.paths(index_path(workflow_id))]
        last = await self.last() if names else 0
        for number in map(int, filter(str.isdecimal, names)):
            # An export that was cut short may have named a record that is yet to be written.
            if sealed := await (self.existing(number) if number <= last else self.seal(number)):
                found += [(run, sealed, offset) for run, offset in sealed.places() if run.workflow_id == workflow_id]
        return {place[0].run_id: place for place in found}

    async def history(self, place: Place) -> History:
        """Raises Damaged unless it is what the seal lists."""
        run, sealed, offset = place
        path = record_path(sealed.seal.number)
        whole = (await self.store.head_async(path))["size"] >= offset + run.size
        body = bytes(await self.store.get_range_async(path, start=offset, length=run.size)) if whole else b""
        sealed.check(run, body)
        return History.FromString(gzip.decompress(body))

    async def get(self, path: str) -> bytes:
        return bytes(await (await self.store.get_async(path)).bytes_async())

    async def paths(self, prefix: str) -> AsyncIterator[str]:
        async for page in self.store.list(prefix.rstrip("/"), chunk_size=1000):  # pyright: ignore[reportUnknownMemberType]
            for each in page:
                yield each["path"]

    @contextlib.contextmanager
    def explained(self) -> Generator[None]:
        """Turns a store's faults into errors that say where."""
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError) as error:
            where, why = self._settings.location or "RETINUE_HOME", str(error).partition("\n")[0].rstrip(".")
            raise RetinueError(f"Cannot use the archive in {where}: {why}.") from None

    @cached_property
    def store(self) -> "ObjectStore":
        return open_store(self.location, self._folder)

    @cached_property
    def _key_file(self) -> Path:
        named = self._settings.key
        return self._folder / Path(named).expanduser() if named else home("keys") / "archive"
