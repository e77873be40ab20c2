"""The loop of `retinue chat`: what the user types, what the session streams, and Ctrl-C, whichever comes first."""

import asyncio
import contextlib
import signal
from collections.abc import Generator
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text as Styled

from ..client import Discard, OpenRequest, Refused, Text, Turn
from ..client.audit_lines import line, name
from ..client.audit_tree import clipped
from ..client.client import MessageOptions
from ..core import events
from ..core.display import visible
from ..core.events import Event
from ..core.requests import consents
from ..core.spec import ASK
from .chat import ask
from .common import say
from .printing import request_text, sources
from .workspace import Workspace

PROMPT = "you> "


class Conversation:
    def __init__(self, space: Workspace, session: str, sending: MessageOptions) -> None:
        self._space, self._client, self._session, self._sending = space, space.client, session, sending
        self._screen = _Screen(session, space.options.interactive)
        self._turn: asyncio.Task[None] | None = None
        self._waiting: Turn | None = None
        """Set while the turn waits for a person."""
        self._changed = asyncio.Event()
        self._interrupted = False

    async def run(self) -> None:
        typing: asyncio.Task[str | None] | None = None
        with self._catching_interrupts():
            try:
                while True:
                    self._changed.clear()
                    if self._turn and self._turn.done():
                        await self._turn
                        self._turn = self._waiting = None
                    listening = self._turn is None or self._waiting is not None
                    if self._interrupted:
                        if listening or not await self._stop():
                            break
                    elif listening and typing and typing.done():
                        if (text := typing.result()) is None:
                            break
                        typing, self._screen.prompting = None, False
                        await self._take(text)
                    else:
                        if listening:
                            self._screen.prompt()
                            typing = typing or self._watched(ask(""))
                        await self._changed.wait()
            finally:
                for task in filter(None, [typing, self._turn]):
                    task.cancel()
                self._screen.leave()
        if self._waiting:
            await self._space.until_listed(self._waiting)
            say(f"Session {self._session} is still waiting. `retinue inbox` shows for what.", err=True, dim=True)

    async def _take(self, text: str) -> None:
        if not text.strip():
            return
        if request := self._answered_by(text):
            receipt = await self._client.answer(request, text, user=self._sending.get("user"))
            if receipt.status != "counted":
                say(receipt.note, err=True, fg="red")
            elif self._waiting and request in self._waiting.requests:
                self._waiting = None
            return
        # Any other message withdraws what is open, and begins a new turn.
        if self._turn:
            self._turn.cancel()
        self._turn, self._waiting = self._watched(self._stream(text)), None

    def _answered_by(self, text: str) -> OpenRequest | None:
        kinds = ("question",) if consents(text) is None else ("question", "consent")
        return next((each for each in self._waiting.requests if each.kind in kinds), None) if self._waiting else None

    async def _stream(self, text: str) -> None:
        try:
            async with contextlib.aclosing(self._client.stream(text, until_reply=True, **self._sending)) as items:
                async for item in items:
                    self._screen.show(item)
                    if isinstance(item, Turn):
                        self._waiting, self._sending["variables"] = item if item.requests else None, None
                    elif isinstance(item, events.Settled | events.Ended) and self._waiting:
                        waited_for = item.workflow_id in [each.id for each in self._waiting.requests]
                        self._waiting = None if waited_for else self._waiting
                    self._changed.set()
        except Refused as error:
            say(str(error), err=True, fg="red")

    async def _stop(self) -> bool:
        """Cancels the turn. False if the user would rather leave than wait for that."""
        self._interrupted = False
        self._screen.note("Stopping. Ctrl-C again leaves.")
        stopping = self._watched(self._client.cancel(self._session))
        while not (stopping.done() or self._interrupted):
            await self._changed.wait()
            self._changed.clear()
        stopping.cancel()
        return not self._interrupted

    def _watched(self, work: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    @contextlib.contextmanager
    def _catching_interrupts(self) -> Generator[None]:
        loop = asyncio.get_running_loop()

        def interrupt(*_: object) -> None:
            self._interrupted = True
            loop.call_soon_threadsafe(self._changed.set)

        before = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


class _Screen:
    """Steps go to stderr. Only a terminal can take text back, so a pipe gets each reply once it is whole."""

    def __init__(self, session: str, interactive: bool) -> None:
        self._session, self._interactive = session, interactive
        self._console = Console(stderr=not interactive)
        self._live: Live | None = None
        self._text = ""
        self._depths = {session: 1}
        self.prompting = False

    def show(self, item: Text | Discard | Event | Turn) -> None:
        if isinstance(item, Text):
            self._text += item.text
            if self._interactive and not self._live:
                self._clear_prompt()
                self._live = Live(self, console=self._console, transient=True, refresh_per_second=20)
                self._live.start(refresh=True)
        elif isinstance(item, Discard):
            self._drop_text()
        elif isinstance(item, Turn):
            self._drop_text()
            self._clear_prompt()
            if item.reply is not None:
                say(item.reply + sources(item), fg=None if item.status == "replied" else "red")
            for request in item.requests:
                say(request.question or request_text(request, how=request.kind == "approval"))
                if request.kind == "consent":
                    say("Go ahead? yes or no")
        else:
            depth = self._depths.setdefault(item.workflow_id, self._depths.get(item.parent_id or "", 0) + 1)
            if self._tells(item):
                step = line(item)
                whose = f"{name(item.name)} → " if isinstance(item, events.Result) else ""
                self.note(f"{'  ' * depth}{whose}{step.label} {step.text}")

    def note(self, text: str) -> None:
        self._clear_prompt()
        shown = clipped(text, self._console.width) if self._console.is_terminal else text
        self._console.print(Styled(shown, style="dim"), soft_wrap=True)

    def prompt(self) -> None:
        if self._interactive and not self.prompting:
            print(PROMPT, end="", flush=True)
            self.prompting = True

    def leave(self) -> None:
        self._drop_text()
        if self.prompting:
            print()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """The end of the reply so far: what has scrolled off a screen could not be taken back."""
        rows = max(console.height - 2, 1)
        end = visible(self._text[-rows * options.max_width :])
        yield from Styled(end).wrap(console, options.max_width)[-rows:]

    def _tells(self, event: Event) -> bool:
        """Whether a step says something that the rest of the screen does not."""
        if isinstance(event, events.Plan):
            return event.attempts > 1
        if isinstance(event, events.Call | events.Result):
            return event.name != ASK
        if isinstance(event, events.Settled):
            return not event.by
        return event.kind not in ("session", "message", "turn", "reply", "request", "answer", "interrupted") and not (
            event.kind == "ended" and event.workflow_id == self._session
        )

    def _drop_text(self) -> None:
        live, self._live, self._text = self._live, None, ""
        if live:
            live.stop()

    def _clear_prompt(self) -> None:
        if self.prompting:
            print("\r\x1b[K", end="", flush=True)
            self.prompting = False
