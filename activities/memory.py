"""The worker's cache of settings and transcripts, which lets history hold each message once."""

from datetime import timedelta

from cachetools import LRUCache
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..core import limits, protocol
from ..core.protocol import Recall, Recalled, Reference, Setting
from ..core.transcript import Plan, Result, Transcript, key_of
from .payloads import pack, unpack

MB = limits.KB * limits.KB
ROOM = 24 * MB
MOVED_ON = "The workflow has moved on from this step."


class Memory:
    def __init__(self) -> None:
        self._settings = LRUCache[str, Setting](1000)
        self._transcripts = LRUCache[str, Transcript](ROOM, _weight)
        """Both hold the latest of each workflow."""
        self._returned = LRUCache[tuple[str, str], Plan | Result](8 * MB, lambda each: len(each.text) + limits.KB)
        """What activities have returned since, by workflow."""

    def keep_setting(self, setting: Setting) -> None:
        self._settings[_workflow()] = setting

    def keep_entry(self, entry: Plan | Result) -> None:
        self._returned[_workflow(), key_of(entry)] = entry

    def keep_transcript(self, transcript: Transcript) -> None:
        self._transcripts[_workflow()] = transcript

    async def setting(self, reference: Reference) -> Setting:
        setting = self._settings.get(_workflow())
        if setting is None or setting.digest != reference.setting:
            setting = (await _recall(Recall(setting=True))).setting
            if setting is None or setting.digest != reference.setting:
                raise ApplicationError(MOVED_ON)
            self.keep_setting(setting)
        return setting

    async def transcript(self, reference: Reference) -> Transcript:
        """From the cache if that gives the right digest, and otherwise from the workflow."""
        workflow = _workflow()
        transcript = self._transcripts.get(workflow) or Transcript()
        if transcript.digest != reference.digest:
            new = [self._returned.pop((workflow, e), None) if isinstance(e, str) else e for e in reference.new]
            transcript = (transcript if len(new) < reference.length else Transcript()).plus(filter(None, new))
        if transcript.digest != reference.digest:
            transcript = Transcript()
        while len(transcript.entries) < reference.length:
            page = (await _recall(Recall(start=len(transcript.entries), end=reference.length))).entries
            if not page:
                raise ApplicationError(MOVED_ON)
            transcript = transcript.plus(page)
        self.keep_transcript(transcript)
        return transcript


def _weight(transcript: Transcript) -> int:
    return min(transcript.size + limits.KB * len(transcript.entries), ROOM)


def _workflow() -> str:
    return activity.info().workflow_id or ""


async def _recall(recall: Recall) -> Recalled:
    handle = activity.client().get_workflow_handle(_workflow(), run_id=activity.info().workflow_run_id)
    raw = await handle.query(protocol.RECALL, pack(recall), result_type=RawValue, rpc_timeout=timedelta(seconds=30))
    return unpack(Recalled, raw)
