"""The worker's cache of specs and transcripts, which lets history hold each message once."""

from collections import OrderedDict
from datetime import timedelta
from typing import Generic, TypeVar

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..core import limits, protocol
from ..core.protocol import Recall, Recalled, Reference
from ..core.spec import Spec
from ..core.transcript import Entry, Transcript
from ..core.wire import digest
from .payloads import pack, unpack

T = TypeVar("T")
MB = limits.KB * limits.KB


class Recent(Generic[T]):
    """Keeps what was put in last, up to a total size."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._items: OrderedDict[str, tuple[T, int]] = OrderedDict()

    def get(self, key: str) -> T | None:
        found = self._items.get(key)
        return found[0] if found else None

    def put(self, key: str, item: T, size: int) -> None:
        self._room += self._items.pop(key, (None, 0))[1] - size
        self._items[key] = item, size
        while self._room < 0 and len(self._items) > 1:
            self._room += self._items.popitem(last=False)[1][1]


class Memory:
    def __init__(self) -> None:
        self._specs = Recent[Spec](2000)
        self._transcripts = Recent[Transcript](24 * MB)
        """The latest of each workflow."""
        self._entries = Recent[Entry](4 * MB)

    def keep_spec(self, spec: Spec) -> None:
        self._specs.put(spec.digest, spec, 1)

    def keep_entry(self, entry: Entry) -> None:
        encoded = entry.encode()
        self._entries.put(digest(encoded), entry, len(encoded) + limits.KB)

    def keep_transcript(self, transcript: Transcript) -> None:
        size = transcript.size + limits.KB * len(transcript.entries)
        self._transcripts.put(activity.info().workflow_id or "", transcript, size)

    async def spec(self, reference: Reference) -> Spec:
        if (spec := self._specs.get(reference.spec)) is None:
            spec = (await _recall(Recall(spec=True))).spec
            assert spec
            self.keep_spec(spec)
        return spec

    async def transcript(self, reference: Reference) -> Transcript:
        """From the cache as far as it goes, and from the workflow for the rest."""
        cached = self._transcripts.get(activity.info().workflow_id or "")
        transcript = cached if cached and cached.digest == reference.base else Transcript()
        if transcript.digest == reference.base:
            new = [self._entries.get(each) if isinstance(each, str) else each for each in reference.new]
            transcript = transcript.plus(_until_missing(new))
        while len(transcript.entries) < reference.length:
            page = (await _recall(Recall(start=len(transcript.entries), end=reference.length))).entries
            if not page:
                raise ApplicationError("The workflow has moved on from this step.")
            transcript = transcript.plus(page)
        self.keep_transcript(transcript)
        return transcript


def _until_missing(entries: list[Entry | None]) -> list[Entry]:
    known: list[Entry] = []
    for entry in entries:
        if entry is None:
            break
        known.append(entry)
    return known


async def _recall(recall: Recall) -> Recalled:
    info = activity.info()
    handle = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    raw = await handle.query(protocol.RECALL, pack(recall), result_type=RawValue, rpc_timeout=timedelta(seconds=30))
    return unpack(Recalled, raw)
