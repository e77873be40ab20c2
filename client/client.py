"""The Python client."""

import asyncio
import contextlib
import getpass
import secrets
import time
from collections.abc import AsyncGenerator, Collection, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import temporalio.client
from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import RawValue
from temporalio.service import RPCError

from ..activities.archive import Records
from ..activities.encryption import require_encryption
from ..activities.keyfiles import read_key
from ..activities.payloads import pack
from ..core import keys, limits, protocol
from ..core.definitions import Archive, valid_name
from ..core.events import Event
from ..core.inbox import OpenRequest
from ..core.protocol import Message, Resolution
from ..core.requests import consents
from ..core.schemas import explain
from ..core.wire import Values
from . import deciding, inbox, status, waiting
from .archive_source import WithArchive
from .audit import audit
from .audit_sources import TemporalSource
from .connection import Target, connect
from .deciding import Receipt
from .errors import NotFound, NoWorker, Refused
from .lookup import describe_session, found, is_served, memo_of, outlast
from .sending import Address
from .status import SessionInfo, SessionStatus
from .streaming import Item, stream
from .waiting import Turn

CHECK_EVERY = 3
"""Seconds between checks, during a long turn, that some worker is still there."""


class MessageOptions(TypedDict, total=False):
    session: str | None
    """By default, a new one."""
    agent: str | None
    """By default, the first in the worker's agents file."""
    user: str | None
    """By default, the OS login. Your application vouches for it."""
    permissions: Sequence[str] | None
    """If given, the user is the first link of every chain. They hold until a later message gives others."""
    variables: Values | None
    message_id: str | None
    """A message that is sent again with the same ID is handled once."""


@dataclass(frozen=True)
class Sent:
    session: str
    message_id: str


class Client:
    """Sessions, requests and audits, over a Temporal client."""

    def __init__(
        self,
        temporal: temporalio.client.Client,
        task_queue: str = protocol.DEFAULT_QUEUE,
        archive: Archive | None = None,
    ) -> None:
        """`archive` is where the audit looks for runs that Temporal has deleted, if not in the default place."""
        require_encryption(temporal)
        self.temporal, self.task_queue = temporal, task_queue
        self.archive = Records.of(temporal, archive or Archive(), Path())

    @classmethod
    async def connect(
        cls,
        address: str | None = None,
        *,
        task_queue: str = protocol.DEFAULT_QUEUE,
        archive: Archive | None = None,
        **options: Any,
    ) -> Self:
        """Uses Temporal's own variables and profiles. `options` go to Temporal's `Client.connect`."""
        return cls(await connect(Target(address).load(), **options), task_queue, archive)

    async def run(self, text: str, **options: Unpack[MessageOptions]) -> Turn:
        """Sends a message, and waits until its turn ends or waits for a person."""
        return await self._run(*self._prepare(text, options))

    def stream(
        self, text: str, *, until_reply: bool = False, **options: Unpack[MessageOptions]
    ) -> AsyncGenerator[Item]:
        """As `run`, but yields the reply's text and the whole tree's steps as they come, and last the `Turn`.

        With `until_reply`, it goes on after a `Turn` that waits for a person. Leaving early stops no work.
        """
        address, message = self._prepare(text, options)
        send = partial(self._run, address, message.replace(stream=True))
        return stream(self.temporal, address.session, message.id, send, until_reply)

    async def _run(self, address: Address, message: Message) -> Turn:
        update = asyncio.create_task(address.update(message))
        served, unserved = False, None
        try:
            while not (await asyncio.wait([update], timeout=CHECK_EVERY))[0]:
                if not (served := await self._alive(address, message, served)):
                    break
            state = update.result() if update.done() else None
        except NoWorker as error:
            state, unserved = None, error
        finally:
            update.cancel()
        since = time.monotonic()
        while state is None:
            # An update that no worker took is not stored. A signal is, and the ID keeps it from counting twice.
            try:
                await self._signal(address, message)
                break
            except RPCError as error:
                await outlast(error, since)
        if unserved:
            raise unserved
        # If the update was lost, the server may have just restarted, and know of no worker yet.
        return await waiting.wait(self.temporal, address.session, message.id, state, served=True)

    async def start(self, text: str, **options: Unpack[MessageOptions]) -> Sent:
        """Sends a message, and returns once Temporal has stored it."""
        address, message = self._prepare(text, options)
        await self._signal(address, message)
        return Sent(address.session, message.id)

    async def wait(self, session: str, message_id: str = "") -> Turn:
        """Waits for the turn that took the message, or by default for the session's latest."""
        return await waiting.wait(self.temporal, session, message_id)

    async def inbox(
        self, session: str | None = None, *, limit: int | None = None, task_queues: Collection[str] = ()
    ) -> list[OpenRequest]:
        """Open requests at any depth, oldest first. With a limit, the newest so many."""
        if session is not None:
            return await inbox.session_requests(self.temporal, session)
        return await inbox.open_requests(self.temporal, limit, task_queues)

    async def request(self, request_id: str) -> OpenRequest:
        """One request, open or not, by its ID or by a start or end of it that only one open request has."""
        return (await inbox.read_request(self.temporal, await inbox.full_id(self.temporal, request_id))).shown

    async def approve(self, request: OpenRequest | str, key: keys.PrivateKey | str | Path) -> Receipt:
        """Give the `OpenRequest` that the approver was shown, so that they sign exactly that."""
        return await self._decide(request, key, "approve", "")

    async def reject(self, request: OpenRequest | str, key: keys.PrivateKey | str | Path, reason: str = "") -> Receipt:
        return await self._decide(request, key, "reject", reason)

    async def answer(self, request: OpenRequest | str, text: str, *, user: str | None = None) -> Receipt:
        """Answers a question, or a consent with yes or no, as the session's user."""
        request = await self.request(request) if isinstance(request, str) else request
        log = await inbox.read_request(self.temporal, request.id)
        _, message = self._prepare(text, {"user": user})
        message = message.replace(answers=request.id, to="")
        why = None
        if log.ending:
            why = f"The request was already {log.ending}."
        elif request.kind == "approval":
            why = "An approval needs a signed decision. Use `retinue approve` or `retinue reject`."
        elif message.user.name != request.user:
            why = f"Only the session's user may answer, and that is not {message.user.name}."
        elif request.kind == "consent" and consents(text) is None:
            why = "Answer yes or no."
        if why:
            return Receipt(request=request.id, status="refused", note=why)
        await self.temporal.get_workflow_handle(request.session).signal(protocol.MESSAGE, pack(message))
        return await deciding.receipt(
            self.temporal, request, lambda judged: bool(judged.answer and judged.answer.message == message.id)
        )

    async def resolve(self, call: str, *, done: bool, note: str = "", by: str | None = None) -> None:
        """Records whether a write with an unknown outcome took effect, which lets the same call run again."""
        session = call.rpartition("#")[0].partition("/")[0]
        described = await describe_session(self.temporal, session or call)
        if all(each.id != call for each in await waiting.unknown(self.temporal, described)):
            raise NotFound(f"{call!r} is not an unknown outcome. `retinue status` lists them.")
        with _checked():
            resolution = Resolution(id=call, by=by or getpass.getuser(), done=done, note=note)
        await Address(self.temporal, session, described.task_queue, "", "").signal(protocol.RESOLVE, resolution)

    async def cancel(self, session: str, *, patience: float = 15) -> bool:
        """Stops the whole tree and closes the session, which a later message resumes.

        Returns whether it closed within `patience` seconds. If not, it does so when a worker is up.
        """
        described = await describe_session(self.temporal, session)
        handle = self.temporal.get_workflow_handle(session, result_type=RawValue)
        if described.status == WorkflowExecutionStatus.RUNNING:
            try:
                await found(handle.cancel(), "It has closed meanwhile.")
                await asyncio.wait_for(handle.result(), patience)
            except (NotFound, WorkflowFailureError):
                return True
            except TimeoutError:
                return False
        return True

    async def audit(self, workflow_id: str, *, only: bool = False) -> list[Event]:
        """The whole tree that holds a session, agent or request. With `only`, that agent and its requests."""
        return await audit(self.temporal, WithArchive(TemporalSource(self.temporal), self.archive), workflow_id, only)

    async def sessions(self, *, limit: int | None = None, task_queues: Collection[str] = ()) -> list[SessionInfo]:
        return await status.sessions(self.temporal, limit, task_queues)

    async def status(self, session: str) -> SessionStatus:
        """What the session is doing, or why it is stuck."""
        return await status.status(self.temporal, session)

    def _prepare(self, text: str, options: MessageOptions) -> tuple[Address, Message]:
        session, user, permissions = options.get("session"), options.get("user"), options.get("permissions")
        agent = options.get("agent") or ""
        with _checked():
            session = new_session_id() if session is None else valid_name(session, limits.SESSION_ID)
            message = Message.model_validate(
                {
                    "id": options.get("message_id") or secrets.token_urlsafe(9),
                    "user": {"name": getpass.getuser() if user is None else user, "permissions": permissions},
                    "text": text,
                    "variables": to_jsonable_python(options.get("variables") or {}),
                    "to": f"{self.task_queue}/{agent}",
                }
            )
            if why := message.fault():
                raise Refused(why)
        return Address(self.temporal, session, self.task_queue, agent, message.user.name), message

    async def _signal(self, address: Address, message: Message) -> None:
        await self._check_address(address, message)
        await address.signal(protocol.MESSAGE, message)

    async def _check_address(self, address: Address, message: Message) -> None:
        """The session would refuse these too, but only once it has a worker, and a signal's sender would not hear."""
        with contextlib.suppress(NotFound):
            described = await found(self.temporal.get_workflow_handle(address.session).describe(), "It is new.")
            if described.workflow_type != protocol.AGENT:
                raise Refused(f"Another kind of workflow has the ID {address.session}. Choose another session ID.")
            memo = await memo_of(self.temporal, described)
            if memo and (why := message.misdirected(memo.user, memo.task_queue, memo.agent)):
                raise Refused(why)

    async def _alive(self, address: Address, message: Message, served: bool) -> bool:
        """Whether the update is still worth waiting for. Raises NoWorker if nobody answers for it."""
        try:
            if not served:
                await self._check_address(address, message)
            await waiting.ask(self.temporal, address.session, message.id, served=served)
        except (Refused, RPCError):
            return False
        except NotFound:
            return await is_served(self.temporal, address.task_queue)
        return True

    async def _decide(
        self,
        request: OpenRequest | str,
        key: keys.PrivateKey | str | Path,
        verdict: Literal["approve", "reject"],
        reason: str,
    ) -> Receipt:
        key = read_key(key) if isinstance(key, str | Path) else key
        request = await self.request(request) if isinstance(request, str) else request
        with _checked():
            return await deciding.send_decision(self.temporal, request, key, verdict, reason)


def new_session_id() -> str:
    return f"s-{secrets.token_hex(5)}"


@contextlib.contextmanager
def _checked() -> Generator[None]:
    try:
        yield
    except ValueError as error:
        raise Refused(f"{explain(error) if isinstance(error, ValidationError) else error}.") from None
