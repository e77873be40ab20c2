"""Scores an agent's routing on labelled messages. Its planner takes one step for each, and nothing is called."""

import asyncio
import csv
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from temporalio.exceptions import ApplicationError

from ..activities.local_planner import agenda_of
from ..activities.planning import Planner, View
from ..activities.project import Project
from ..activities.resources import Resources
from ..activities.routers import router_for
from ..core import limits
from ..core.catalog import Catalog
from ..core.errors import RetinueError, suggest
from ..core.privacy import Mask
from ..core.requests import User
from ..core.spec import BUILTINS, LOCAL, Spec
from ..core.transcript import Said, Transcript
from ..core.wire import Wire

NOTHING = "(nothing)"
_COLUMNS = ("message", "expected")
_AT_ONCE = 4
_ATTEMPTS = 4
_PAIRS = 10
_SHOWN_PROBLEMS = 10


@dataclass(frozen=True)
class Case:
    place: str
    """`file:line`."""
    message: str
    expected: str
    """Empty if nothing fits."""


class Confusion(Wire):
    expected: str
    chosen: str
    count: int
    example: str


class Scores(Wire):
    """Fractions are None where there is no case to take them over."""

    agent: str
    planner: str
    in_scope: int
    out_of_scope: int
    accuracy: float | None
    out_of_scope_recall: float | None
    shortlist_recall: float | None
    confused: list[Confusion]


def read_cases(path: Path) -> list[Case]:
    """Reads CSV as spreadsheets save it. Raises RetinueError, with the line where there is one."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise RetinueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RetinueError(f"{path}:{line}: This is not UTF-8 text. Save it as CSV UTF-8.") from None
    lines = io.StringIO(text, newline="").readlines()
    skipped, delimiter, header = _header(path, lines)
    rows = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    cases: list[Case] = []
    line = skipped + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            message, expected = (cells[header.index(name)] for name in _COLUMNS)
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header. Quote a message that holds {delimiter!r}")
            if expected and not message:
                raise csv.Error("it has no message")
            if message and (message.casefold(), expected.casefold()) != _COLUMNS:
                cases.append(Case(f"{path}:{line}", message, expected))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        hint = ". Check its quotation marks" if "expected" in str(error) else ""
        raise RetinueError(f"{path}:{line}: Cannot read this row: {error}{hint}.") from None
    if not cases:
        raise RetinueError(f"{path} has no cases. Add a row for each message below the header.")
    return cases


def _header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names. Title rows may stand above it."""
    for number, line in enumerate(lines[:50], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [""])
            names = [cell.strip().casefold() for cell in cells]
            if all(name in names for name in _COLUMNS):
                if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise RetinueError(f"{path}:{number}: Two columns are called {twice[0]}. Rename one.")
                return number, delimiter, names
    raise RetinueError(f"{path} needs a header row with the columns message and expected, in UTF-8.")


async def evaluate(
    project: Project, cases: Sequence[Case], agent: str | None = None, on_case: Callable[[], None] = lambda: None
) -> Scores:
    """Needs no Temporal server. An MCP server is asked only for its list of tools. Raises RetinueError."""
    resources = Resources(project, project.current().task_queue)
    try:
        catalog = await resources.catalog()
        agent = agent or catalog.entries[0]
        if agent not in catalog.agents:
            raise RetinueError(f"There is no agent {agent!r}. {suggest(agent, catalog.agents)}")
        spec = await resources.spec(catalog, agent)
        _check(cases, spec)
        router = await asyncio.to_thread(router_for, catalog, spec)
        planner = resources.models if spec.model else resources.local_planner
        wanted = ["" if case.expected == spec.fallback else case.expected for case in cases]
        chosen, listed = [""] * len(cases), [False] * len(cases)
        waiting = iter(enumerate(cases))

        async def work() -> None:
            for index, case in waiting:
                chosen[index] = await _choose(planner, catalog, spec, case)
                listed[index] = bool(wanted[index])
                if wanted[index] and len(router.names) > limits.CHOICES:
                    ranked = await asyncio.to_thread(router.rank, case.message)
                    listed[index] = wanted[index] in dict(ranked[: limits.CHOICES])
                on_case()

        workers = [asyncio.create_task(work()) for _ in range(_AT_ONCE if spec.model else 2)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
    finally:
        await resources.close()
    return _scores(spec, cases, wanted, chosen, listed)


def _check(cases: Sequence[Case], spec: Spec) -> None:
    names = dict.fromkeys(each.name for each in spec.choices)
    wrong = [case for case in cases if case.expected not in ("", spec.fallback) and case.expected not in names]
    lines: list[str] = []
    for case in wrong[:_SHOWN_PROBLEMS]:
        name = case.expected[:80]
        hidden = name in spec.by_name and spec.by_name[name].hidden
        why = "It is hidden, or needs a language model." if hidden else suggest(name, names)
        lines.append(f"{case.place}: {spec.agent} is offered no choice {name!r}. {why}")
    if wrong[_SHOWN_PROBLEMS:]:
        lines.append(f"There are {len(wrong) - _SHOWN_PROBLEMS} more like these.")
    if lines:
        raise RetinueError("\n".join(lines))


async def _choose(planner: Planner, catalog: Catalog, spec: Spec, case: Case, attempt: int = 1) -> str:
    """What the planner sets out to do: one name, several joined by "+" or "or", or nothing."""
    transcript = Transcript().plus([Said(role="user", text=case.message)])
    view = View(spec, transcript, Mask([], []), User(name="eval"), spec.agent in catalog.entries, catalog)
    try:
        planned = await planner.plan(view)
    except ApplicationError as error:
        if error.non_retryable or attempt == _ATTEMPTS:
            raise RetinueError(f"{case.place}: The planner failed: {error.message}") from None
        await asyncio.sleep(error.next_retry_delay.total_seconds() if error.next_retry_delay else attempt)
        return await _choose(planner, catalog, spec, case, attempt + 1)
    if planned.status != "ok":
        raise RetinueError(f"{case.place}: The planner failed: {planned.why}")
    names = [call.name for call in planned.plan.calls]
    names += [" or ".join(filter(None, [task.name, task.rival])) for task in agenda_of(planned.plan).todo]
    return " + ".join(name for name in dict.fromkeys(names) if name not in (*BUILTINS, spec.fallback))


def _scores(spec: Spec, cases: Sequence[Case], wanted: list[str], chosen: list[str], listed: list[bool]) -> Scores:
    pairs = list(zip(wanted, chosen, strict=True))
    inside = [want == got for want, got in pairs if want]
    outside = [not got for want, got in pairs if not want]
    confused = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(_PAIRS)
    return Scores(
        agent=spec.agent,
        planner=spec.model.name if spec.model else LOCAL,
        in_scope=len(inside),
        out_of_scope=len(outside),
        accuracy=sum(inside) / len(inside) if inside else None,
        out_of_scope_recall=sum(outside) / len(outside) if outside else None,
        shortlist_recall=sum(listed) / len(inside) if inside else None,
        confused=[
            Confusion(
                expected=want or NOTHING,
                chosen=got or NOTHING,
                count=count,
                example=cases[pairs.index((want, got))].message,
            )
            for (want, got), count in confused
        ],
    )
