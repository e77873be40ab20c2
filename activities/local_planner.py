"""The planner that needs no language model. It routes, finds inputs, and asks for what it cannot find."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from temporalio.exceptions import ApplicationError

from ..core import answers, phrasing
from ..core.budget import DEFAULT
from ..core.catalog import Catalog
from ..core.errors import RetinueError
from ..core.extraction import Reading, is_free, is_summary, names_in, read_answer
from ..core.handover import TASK
from ..core.mood import mood
from ..core.privacy import MASK
from ..core.protocol import Planned
from ..core.slots import Slot, nested
from ..core.spec import ASK, FINISH, LOCAL, Offer, Spec
from ..core.tools import Tool
from ..core.transcript import Call, Plan, Result, Said
from ..core.wire import Values, Wire
from .planning import View

ATTEMPTS = 3
"""How often one thing is asked for."""

log = logging.getLogger("retinue")


class Task(Wire):
    """One thing that the message asks for."""

    text: str
    name: str
    rival: str = ""
    """Set until the user has said which of the two was meant."""
    follows: bool = False
    confirm: Literal["unsure", "given"] | None = None
    answers: Values = {}
    asking: str = ""
    """The key of the slot that the open question is about."""
    asked: int = 0


class Agenda(Wire):
    """What is left of the turn. It travels in `Plan.opaque`, so that no step depends on routing alike twice."""

    by: Literal["local"]
    todo: list[Task] = []
    notes: list[str] = []


class LocalPlanner:
    async def plan(self, view: View) -> Planned:
        try:
            return Planned(plan=await asyncio.to_thread(lambda: _Step(view).plan()), model=LOCAL)
        except RetinueError as error:
            raise ApplicationError(str(error), non_retryable=True) from error

    async def warm(self, catalog: Catalog, specs: Iterable[Spec]) -> None:
        """Loads the embedding model and each agent's router ahead of the first message. Never raises."""

        def load(spec: Spec) -> None:
            from .routers import router_for

            router_for(catalog, spec).route("hello")

        for spec in specs:
            try:
                await asyncio.to_thread(load, spec)
            except Exception as error:
                log.warning("The local planner is not ready for %s: %s", spec.agent, error)


def agenda_of(plan: Plan) -> Agenda:
    state: Any = plan.opaque
    mine = isinstance(plan.opaque, dict) and state.get("by") == LOCAL
    return Agenda.model_validate(state) if mine else Agenda(by="local")


class _Step:
    def __init__(self, view: View) -> None:
        from .intents import Reader

        self.view, self.spec, self.reader = view, view.spec, Reader(view)
        self.todo: list[Task] = []
        self.notes: list[str] = []
        public = view.mask.public(view.transcript.variables)
        self.variables = {k: v for k, v in public.items() if k not in self.spec.private and MASK not in str(v)}

    def plan(self) -> Plan:
        entries = self.view.transcript.entries
        start, message = max((i, e.text) for i, e in enumerate(entries) if isinstance(e, Said) and e.role == "user")
        plans = [each for each in entries[start:] if isinstance(each, Plan)]
        results = {each.call: each for each in entries[start:] if isinstance(each, Result)}
        done = [(call, results[call.id]) for plan in plans for call in plan.calls if call.id in results]
        if plans:
            agenda = agenda_of(plans[-1])
            self.todo, self.notes = list(agenda.todo), list(agenda.notes)
            self._resume([(call, result) for call, result in done if call in plans[-1].calls])
        else:
            self.todo = self._tasks(message)
        done = [(call, result) for call, result in done if call.name != ASK]
        if calls := self._calls():
            agenda = Agenda(by="local", todo=self.todo, notes=self.notes)
            # With no agenda, these calls' results are the whole answer, and may be passed on directly.
            more = self.todo or self.notes or done
            opaque = agenda.model_dump(mode="json", exclude_defaults=True) if more else None
            return Plan(calls=[self.view.call(i, *call) for i, call in enumerate(calls)], opaque=opaque)
        return self._reply(done)

    def _tasks(self, message: str) -> list[Task]:
        tasks: list[Task] = []
        intents = self.reader.intents(message)
        fallback = next((each.name for each in self.spec.choices if each.name == self.spec.fallback), None)
        for intent in intents:
            text, name = message[intent.piece.start : intent.piece.end], intent.route.name or fallback
            earlier = next((at for at, task in enumerate(tasks) if task.name == name), None)
            if name is None:
                self.notes.append(answers.cannot_help(self.spec, text if intents[1:] else ""))
            elif earlier is not None and self._joins(name, text):
                tasks[earlier] = tasks[earlier].replace(text=f"{tasks[earlier].text}\n{text}")
            else:
                rival = intent.route.rival or ""
                tasks.append(Task(text=text, name=name, rival=rival, follows=intent.piece.follows))
        # "Delete record 4. No, wait, delete record 5" casts doubt on the first part too.
        doubted = {task.name for task in tasks if self.reader.mood(task.text, task.name) != "order"}
        return [task.replace(confirm="unsure") if task.name in doubted else task for task in tasks]

    def _joins(self, name: str, text: str) -> bool:
        """Whether a second request to a choice goes in the first one's call.

        It does if the choice gets the whole message anyway, or is an agent that must see a change of mind.
        """
        offer = self.spec.by_name[name]
        return name == self.spec.fallback or (
            offer.kind == "agent" and (not _takes_task(offer) or phrasing.qualifies(text))
        )

    def _resume(self, last: list[tuple[Call, Result]]) -> None:
        """Takes in the results of the step before."""
        if last and last[0][0].name == ASK and self.todo:
            task, result = self.todo.pop(0), last[0][1]
            if result.status == "ok":
                self.todo[:0] = self._answered(task, result.text)
            else:
                self._drop(task, f"I got no answer ({result.status})")
        elif any(result.status != "ok" for _, result in last):
            while self.todo and self.todo[0].follows:
                self._drop(self.todo.pop(0), "the step before it did not succeed")

    def _answered(self, task: Task, answer: str) -> list[Task]:
        """What takes the task's place, now that its question has this answer."""
        settled = task.replace(asking="", asked=0)
        if phrasing.gives_up(answer):
            return self._drop(task, "you told me to leave it")
        if task.rival:
            if name := answers.picked(answer, [self.spec.by_name[each] for each in (task.name, task.rival)]):
                plain = self.reader.mood(task.text, name) == "order"
                return [settled.replace(name=name, rival="", confirm=None if plain else "unsure")]
        elif not task.asking:
            if (agreed := phrasing.yes_or_no(answer)) is not None:
                return [settled.replace(confirm="given")] if agreed else self._drop(task, "you said no")
        else:
            slot = next(each for each in self.reader.slots(task.name) if each.key == task.asking)
            value = read_answer(answer, slot)
            if value is not None and not (is_free(slot) and self._moves_on(task, answer)):
                return [settled.replace(answers=task.answers | {slot.key: value})]
            value = self.reader.read(answer, task.name).values.get(slot.key)
            restated = mood(answer, self.reader.wording(task.name)) == "order"
            if value is not None and restated:
                return [settled.replace(answers=task.answers | {slot.key: value})]
        if self._moves_on(task, answer):
            return self._drop(task, "you asked for something else. Please send that again")
        return [task] if task.asked < ATTEMPTS else self._drop(task, "I could not use any of the answers")

    def _moves_on(self, task: Task, answer: str) -> bool:
        """Whether the answer is a new request. It cannot be served here: links hand over the turn's message."""
        return phrasing.is_request(answer) and self.reader.route(answer).name not in (None, task.name)

    def _drop(self, task: Task, why: str) -> list[Task]:
        self.notes.append(f"I did not act on {answers.quoted(task.text)}, because {why}.")
        while self.todo and self.todo[0].follows:
            self._drop(self.todo.pop(0), "the step before it was not done")
        return []

    def _calls(self) -> list[tuple[str, Values]]:
        """Takes from the agenda all that can run now, or else asks about its first task."""
        calls: list[tuple[str, Values]] = []
        room = self.spec.budget.fan_out or DEFAULT.fan_out
        while self.todo:
            task = self.todo[0]
            if calls and (task.follows or (task.name != calls[-1][0] and self._leaves_a_mark(calls[-1][0]))):
                break
            put = "order" if task.rival or not task.confirm else self.reader.mood(task.text, task.name)
            if put in ("forbids", "asks"):
                self.notes.append(answers.not_ordered(self.spec.by_name[task.name], put == "asks"))
                del self.todo[0]
                continue
            ready = self._prepare(task)
            if isinstance(ready, tuple):
                if not calls:
                    self.todo[0] = task.replace(asking=ready[0], asked=task.asked + 1)
                return calls or [(ASK, {"question": self.view.mask.text(ready[1])})]
            if len(calls) + len(ready) > room and calls:
                break
            del self.todo[0]
            if len(ready) > room:
                self._drop(task, f"it lists {len(ready)} things, and I can do {room} at once")
                continue
            calls += [(task.name, each) for each in ready if (task.name, each) not in calls]
        return calls

    def _leaves_a_mark(self, name: str) -> bool:
        """Whether a call may set a variable or change something that the next call depends on."""
        offer = self.spec.by_name[name]
        choice = self.view.catalog.choices.get(self.spec.agent, {}).get(name)
        source: Any = choice and choice.source
        has_context = isinstance(source, Tool) and source.context_parameter is not None
        return offer.kind == "topic" or (offer.kind == "tool" and (has_context or offer.effect != "read"))

    def _prepare(self, task: Task) -> list[Values] | tuple[str, str]:
        """The arguments of each of the task's calls, or else a slot's key and the question to ask first."""
        offer, again = self.spec.by_name[task.name], task.asked > 0
        if task.rival:
            return "", answers.which([offer, self.spec.by_name[task.rival]], again)
        if offer.kind == "knowledge":
            return [{"query": task.text}]
        slots, given = self.reader.slots(task.name), {TASK: task.text} if _takes_task(offer) else {}
        if not slots and not task.confirm:
            return [given]
        reading = self.reader.read(task.text, task.name)
        several = {key: each for key, each in reading.several.items() if key not in task.answers}
        # Two lists could pair up in many ways, and an agent would be given the whole list with each value.
        if len(several) > 1 or offer.kind == "agent":
            reading.unclear |= several.keys()
            several = {}
        values = dict(self._values(task, [each for each in slots if each.key not in several], reading))
        missing = [each for each in slots if each.key in values and values[each.key] is None]
        known = {key: value for key, value in values.items() if value is not None}
        if missing:
            return missing[0].key, answers.question(offer, missing[0], again)
        if task.confirm == "unsure" or (not task.confirm and self._stale(task, known, reading)):
            return "", answers.confirmation(offer, known | several, again)
        each_call = [known | {key: value} for key, listed in several.items() for value in listed] or [known]
        return [given | nested(each, slots) for each in each_call]

    def _values(self, task: Task, slots: list[Slot], reading: Reading) -> Iterator[tuple[str, Any]]:
        """Each slot's key and value. None stands for one that must be asked for."""
        careful, stray = self.reader.careful(task.name), self.reader.wording(task.name).stray(reading.rest)
        names = names_in(reading.rest)
        unread = [each for each in slots if each.required and is_free(each) and each.key not in reading.values]
        for slot in slots:
            said, kept = reading.values.get(slot.key), self._variable(slot)
            named = names if slot in unread and not is_summary(slot) else []
            contradicted = said not in (None, kept) or (kept is not None and set(named) - {kept})
            if slot.key in task.answers:
                yield slot.key, task.answers[slot.key]
            elif slot.key in reading.unclear or (careful and kept is not None and contradicted):
                if careful or slot.required:
                    yield slot.key, None
            elif said is not None:
                yield slot.key, said
            elif not careful and len(named) == len(unread) == 1:
                yield slot.key, slot.typed(named[0])
            elif kept is not None and not (slot.identifies and phrasing.OTHER.search(reading.rest)):
                yield slot.key, kept
            elif slot.required:
                # "Open a ticket" says nothing that could stand as the ticket's summary.
                telling = stray or not phrasing.is_request(task.text) or not careful
                yield slot.key, slot.typed(task.text) if is_summary(slot) and telling else None

    def _variable(self, slot: Slot) -> Any:
        value: Any = self.variables
        for name in slot.path:
            value = value.get(name) if isinstance(value, dict) else None  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
        return slot.typed(value) if value not in (None, "") else None

    def _stale(self, task: Task, known: Values, reading: Reading) -> bool:
        """Whether a write would use a variable, while words that were not understood may mean another value."""
        slots = self.reader.slots(task.name)
        unsaid = known.keys() - reading.values.keys() - task.answers.keys()
        kept = any(each.key in unsaid and self._variable(each) is not None for each in slots)
        stray = self.reader.wording(task.name).stray(reading.rest)
        summarised = task.text in known.values()
        return self.reader.writes(task.name) and kept and bool(stray) and not summarised

    def _reply(self, done: list[tuple[Call, Result]]) -> Plan:
        parts = [answers.outcome(self.spec.by_name.get(call.name), call, result) for call, result in done]
        text = self.view.mask.text("\n".join([*parts, *dict.fromkeys(self.notes)])) or "I did nothing."
        if not self.spec.outputs or any(call.name == FINISH for call, _ in done):
            return Plan(text=text)
        outputs = answers.outputs(self.spec.outputs, self.variables, [result for _, result in done])
        if missing := [name for name, each in self.spec.outputs.items() if each.needed and name not in outputs]:
            return Plan(text=f"{text}\nI cannot give a value for {', '.join(missing)}.")
        return Plan(calls=[self.view.call(0, FINISH, {"findings": text} | outputs)])


def _takes_task(offer: Offer) -> bool:
    return offer.kind == "agent" and TASK in offer.parameters.get("properties", {})
