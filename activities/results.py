"""Makes a result fit for history: masked, and stored by digest outside it if it is long."""

import hashlib
import logging
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from ..core import limits
from ..core.errors import ToolError
from ..core.privacy import Mask
from ..core.spec import READ
from ..core.transcript import Result
from ..core.wire import cut, digest, size
from .home import home
from .payloads import plain
from .storage import open_store

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = logging.getLogger("retinue")


class Results:
    def __init__(self, location: str | None, folder: Path) -> None:
        self._location, self._folder = location, folder

    async def fit(self, result: Result, mask: Mask) -> Result:
        """Never raises: by now the call has had its effect, which must be reported whatever else fails."""
        data = mask.text(result.text).encode(errors="replace")
        citations = [each.replace(text=mask.text(each.text)) for each in result.citations]
        result = result.replace(text=data.decode(), citations=citations)
        if result.data is not None and size(result.data) > limits.VARIABLES:
            result = result.replace(data=None)
        if len(data) <= limits.RESULT:
            return result
        preview, name = cut(result.text, limits.PREVIEW), hashlib.sha256(data).hexdigest()[:32]
        try:
            raw = RawValue(Payload(metadata={"encoding": b"binary/plain"}, data=data))
            [payload] = await activity.client().data_converter.encode([raw])
            await self._store.put_async(self._path(name), payload.SerializeToString())
        except Exception as error:
            log.exception("A long result could not be stored")
            return result.replace(text=f"{preview}\n[The rest could not be stored: {type(error).__name__}.]")
        return result.replace(text=preview + _more(name, len(preview), len(result.text)), stored=name)

    async def read(self, name: str, offset: int) -> str:
        """One page of a result that this same agent got. Raises ToolError."""
        missing = ToolError(f"There is no stored result {name[:64]!r}. It may have been removed.")
        if not (name.isalnum() and name.isascii() and len(name) == 32):
            raise missing
        try:
            stored = await (await self._store.get_async(self._path(name))).bytes_async()
        except FileNotFoundError:
            raise missing from None
        [raw] = await activity.client().data_converter.decode([Payload.FromString(bytes(stored))], [RawValue])
        if hashlib.sha256(plain(raw).data).hexdigest()[:32] != name:
            raise ToolError(f"The stored result {name} is damaged.")
        text: str = raw.payload.data.decode()
        if not 0 <= offset < len(text):
            raise ToolError(f"The offset must be from 0 to {len(text) - 1}.")
        page = cut(text[offset : offset + limits.RESULT], limits.RESULT - limits.KB)
        return page + _more(name, offset + len(page), len(text))

    @cached_property
    def _store(self) -> "ObjectStore":
        return open_store(self._location or home("results"), self._folder)

    def _path(self, name: str) -> str:
        """Under the workflow that got it, so that knowing the name gives no other agent access."""
        info = activity.info()
        return f"{digest(info.namespace, info.task_queue, info.workflow_id or '')}/{name}"


def _more(name: str, offset: int, length: int) -> str:
    if offset >= length:
        return ""
    return f'\n[Shown to character {offset} of {length}. Read on with {READ}(result="{name}", offset={offset}).]'
