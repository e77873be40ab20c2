"""Runs a step topic from where it stopped until it needs a call, or ends."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from . import limits
from .definitions import Step
from .errors import ToolError
from .expressions import fill, holds, names_in, render
from .extraction import read_answer
from .phrasing import cancels
from .privacy import Mask
from .protocol import Move, StepJob
from .schemas import Value, conform, object_schema
from .slots import Slot
from .spec import ASK, PROMPT
from .transcript import Call, Citation, Result, Status, merged
from .validation import RESERVED_VARIABLES
from .wire import Values, Wire, as_text, cut, size

WORK = 10_000
"""The most instructions that one move runs."""
_RECENT = 5
_CITATIONS = 20


class _Loop(Wire):
    index: int = 0
    items: list[Any] | None = None
    """The current item and those after it. None for a list that can be worked out again."""


class _Cursor(Wire):
    """What a topic keeps between moves. History records it each time."""

    at: int = 0
    locals: Values = {}
    loops: list[_Loop] = []
    asked: int = 0
    said: list[str] = []
    text: str = ""
    """That of the last call."""
    calls: int = 0
    recent: list[str] = []
    citations: list[Citation] = []


@dataclass(frozen=True)
class _Op:
    """Nested steps are laid out flat, so that a place in a topic is one number."""

    kind: Literal["do", "skip", "again"]
    step: Step
    jump: int = 0


def advance(job: StepJob) -> Move:
    """The topic's next call, or its result. Every failure is a result that says what was already done."""
    run = _Run(job)
    try:
        return run.move()
    except ToolError as error:
        return run.fail("error", str(error))
    except Exception as error:  # A fault would be retried, and lose the account of the calls made so far.
        return run.fail("error", f"{type(error).__name__}: {error}")


def _flatten(steps: list[Step], start: int = 0) -> list[_Op]:
    ops: list[_Op] = []
    for step in steps:
        here = start + len(ops)
        body = _flatten(step.then or step.do, here + 1)
        after = here + len(body) + 2
        if step.if_ is not None:
            other = _flatten(step.else_, after)
            ops += [_Op("do", step, after), *body, _Op("skip", step, after + len(other)), *other]
        elif step.for_each is not None:
            ops += [_Op("do", step, after), *body, _Op("again", step, here + 1)]
        else:
            ops.append(_Op("do", step))
    return ops


def _reads(step: Step) -> set[str]:
    templates = [step.say, step.ask, step.set, step.for_each, step.with_, step.prompt]
    return names_in(templates) | set(re.findall(r"\w+", step.if_ or ""))


class _Run:
    def __init__(self, job: StepJob) -> None:
        self.job = job
        self.ops = _flatten(job.topic.steps or [])
        self.changes: Values = {}
        self.lists: dict[int, list[Any]] = {}
        self.stored = ""
        self._restore(_Cursor())
        asked = {op.step.into or "" for op in self.ops if op.step.expect.private}
        given = {name for name, value in job.topic.inputs.items() if value.private}
        self.private = {*job.private, *asked, *given}

    def _restore(self, cursor: _Cursor) -> None:
        self.at, self.asked, self.text, self.calls = cursor.at, cursor.asked, cursor.text, cursor.calls
        self.locals, self.loops, self.said = dict(cursor.locals), list(cursor.loops), list(cursor.said)
        self.recent, self.citations = list(cursor.recent), list(cursor.citations)

    def move(self) -> Move:
        if self.job.cursor is not None:
            self._restore(_Cursor.model_validate(self.job.cursor))
            if self.job.last is None:
                raise ToolError("The result of its last call is missing.")
            if move := self._take(self.ops[self.at].step, self.job.last):
                return move
        for _ in range(WORK):
            if self.at == len(self.ops):
                return self._finish()
            if move := self._run(self.ops[self.at]):
                return move
        raise ToolError(f"It ran {WORK:,} steps without a call. Do such work in a tool.")

    def _take(self, step: Step, last: Result) -> Move | None:
        """Uses the result of the call that the topic stopped for."""
        self.citations += [each for each in last.citations if each not in self.citations]
        del self.citations[_CITATIONS:]
        if last.status != "ok":
            return self.fail(last.status, f"{step.call}: {last.text}" if step.call else last.text)
        if step.ask is not None:
            slot = Slot((step.into or "",), step.expect.json_schema())
            value = read_answer(last.text, slot) if last.text.strip() else step.expect.default
            if cancels(last.text) and (value is None or not slot.item.enum):
                raise ToolError("It was told to leave the request.")
            if value is None and self.asked >= step.attempts:
                raise ToolError(f"It got no valid answer for {step.into} in {self.asked} tries.")
            if value is None:
                self.said.append(f"I need {slot.hint or 'an answer'}.")
                return self._ask(step)
        else:
            value = last.text if last.data is None else last.data
            self.text, self.stored = last.text, last.stored
            if step.call is not None:
                self.calls += 1
                self.recent = [*self.recent, f"{step.call} ({cut(self._mask().text(last.text), 80)})"][-_RECENT:]
            if step.into and last.stored and last.data is None:
                raise ToolError(f"The result is too long to keep in {step.into}. Return less.")
        if step.into:
            self.locals[step.into] = value
        self.at, self.asked = self.at + 1, 0
        return None

    def _run(self, op: _Op) -> Move | None:
        step, following = op.step, self.at + 1
        if op.kind == "skip":
            following = op.jump
        elif op.kind == "again":
            self._values()  # Works out the lists that the cursor left out.
            loop = self.loops.pop()
            if loop.items[1:] if loop.items else loop.index + 1 < len(self.lists[op.jump - 1]):
                self.loops.append(_Loop(index=loop.index + 1, items=loop.items and loop.items[1:]))
                following = op.jump
        elif step.say is not None:
            self.said.append(render(step.say, self._values()))
            _bounded("What it says", self.said)
        elif step.set is not None:
            for name, template in step.set.items():
                self._set(name, fill(template, self._values()))
        elif step.if_ is not None:
            # A condition has no way to ask whether a name exists, so an input that was left out is null.
            values = dict.fromkeys(self.job.topic.inputs) | self._values()
            if not holds(step.if_, {name: values[name] for name in _reads(step) & values.keys()}):
                following = op.jump
        elif step.for_each is not None:
            if items := self._list(step, self._values()):
                self.lists[self.at] = items
                self.loops.append(_Loop(items=None if self._is_fixed(step) else items))
            else:
                following = op.jump
        elif step.call is not None:
            return self._call(step.call, fill(step.with_, self._values()))
        elif step.prompt is not None:
            mask = self._mask()
            prompt = mask.text(render(step.prompt, mask.variables(self._values())))
            return self._call(PROMPT, {"topic": self.job.name, "prompt": prompt})
        elif (known := self._known(step.into or "", step.expect)) is not None:
            self.locals[step.into or ""] = known
        else:
            return self._ask(step)
        self.at = following
        return None

    def _variables(self) -> Values:
        return merged(self.job.variables, self.changes)

    def _values(self) -> Values:
        """What templates and conditions see here."""
        fixed = {"user": self.job.user.facts(), "message": self.job.message}
        values = self._variables() | self.job.inputs | self.locals | fixed
        for start, loop in zip(self._enclosing() if self.loops else [], self.loops, strict=True):
            step = self.ops[start].step
            if loop.items is None and start not in self.lists:
                self.lists[start] = self._list(step, values)
            values[step.as_] = loop.items[0] if loop.items else self.lists[start][loop.index]
        return values

    def _enclosing(self) -> list[int]:
        """Where each loop that is running starts, the outermost first."""
        earlier = enumerate(self.ops[: self.at])
        return [at for at, op in earlier if op.kind == "do" and op.step.for_each and op.jump > self.at]

    def _list(self, step: Step, values: Values) -> list[Any]:
        items: list[Any] | object = fill(step.for_each, values)
        if not isinstance(items, list):
            found = cut(as_text(items), 60)
            raise ToolError(f'for_each needs a list, such as "{{{{ orders }}}}", and got {found!r}.')
        return items  # pyright: ignore[reportUnknownVariableType]

    def _is_fixed(self, step: Step) -> bool:
        """Whether the loop's list will be the same at every move, so that the cursor need not hold it."""
        steps = [op.step for op in self.ops]
        written = {
            name
            for each in steps
            for name in (each.into, each.for_each and each.as_, *(each.set or ()))
            if isinstance(name, str)
        }
        fixed = {*self.job.inputs, *RESERVED_VARIABLES} - written
        return names_in(step.for_each) <= fixed and "random" not in as_text(step.for_each)

    def _set(self, name: str, value: Any) -> None:
        if name in RESERVED_VARIABLES:
            raise ToolError(f"The name {name!r} is reserved. Set another.")
        _bounded("The agent's variables", self._variables() | {name: value})
        self.changes[name] = value
        if name in self.locals or name in self.job.inputs:
            self.locals[name] = value

    def _known(self, name: str, expect: Value) -> Any:
        slot = Slot((name,), expect.json_schema())
        given = (slot.typed(each.get(name)) for each in (self.job.inputs, self._variables()))
        return next((value for value in given if value not in (None, "")), None)

    def _mask(self) -> Mask:
        return Mask(self.private, [self.job.variables, self.changes, self.job.inputs, self.locals])

    def _ask(self, step: Step) -> Move:
        question = "\n".join(filter(None, [*self.said, render(step.ask or "", self._values())]))
        self.said, self.asked = [], self.asked + 1
        return self._call(ASK, {"question": self._mask().text(question)})

    def _call(self, name: str, arguments: Values) -> Move:
        ahead = self.ops[min([self.at, *(start + 1 for start in self._enclosing())]) :]
        # Only a loop, or a question that is asked again, comes back to this step.
        ahead = ahead if self.loops or name == ASK else ahead[1:]
        read = set[str]().union(*(_reads(op.step) for op in ahead if op.kind == "do"))
        # A private local is kept even where no step reads it, so that its value stays masked.
        needed = read | self.private | self.job.topic.outputs.keys()
        cursor = _Cursor(
            at=self.at,
            locals={key: value for key, value in self.locals.items() if key in needed},
            loops=self.loops,
            asked=self.asked,
            said=self.said,
            text=self.text if name == ASK else "",
            calls=self.calls,
            recent=self.recent,
            citations=self.citations,
        ).model_dump(mode="json", exclude_defaults=True)
        _bounded("What it keeps between steps", cursor)
        _bounded(f"The arguments of {name}", arguments, limits.PLAN)
        call = Call(id=self.job.next_call, name=name, arguments=arguments)
        return Move(topic_call=self.job.call, call=call, cursor=cursor, variables=self.changes)

    def _finish(self) -> Move:
        wanted, values = self.job.topic.outputs, self._values()
        try:
            outputs = conform({name: values[name] for name in wanted if name in values}, object_schema(wanted))
        except ToolError as error:
            raise ToolError(f"Its outputs are not valid: {error}.") from None
        _bounded("Its outputs", outputs)
        text = "\n".join(filter(None, self.said))
        data = outputs if wanted else None
        return self._end("ok", text or self.text or as_text(data or ""), data, "" if text else self.stored)

    def fail(self, status: Status, why: str) -> Move:
        lines = [*self.said[-_RECENT:], f"{self.job.name} stopped. {why}"]
        if self.calls:
            more = f"{self.calls} calls, ending with " if self.calls > len(self.recent) else ""
            lines.append(f"Already done: {more}{'; '.join(self.recent)}.")
        mask = self._mask()
        return self._end(status, "\n".join(cut(mask.text(line), 4 * limits.KB) for line in lines))

    def _end(self, status: Status, text: str, data: Any = None, stored: str = "") -> Move:
        text = self._mask().text(text)
        result = Result(
            call=self.job.call, status=status, text=text, data=data, citations=self.citations, stored=stored
        )
        return Move(topic_call=self.job.call, variables=self.changes, result=result)


def _bounded(what: str, value: Any, limit: int = limits.VARIABLES) -> None:
    if size(value) > limit:
        raise ToolError(f"{what} would be over {limit // limits.KB} KB. Keep large data in a tool.")
