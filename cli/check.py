"""`retinue check`."""

import contextlib
import gc
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .common import FAILED, Options, say

if TYPE_CHECKING:
    from .check_report import Report


class FailOn(StrEnum):
    warning = "warning"
    change = "change"


def check(
    options: Options,
    diff: Annotated[
        Path | None, typer.Option(metavar="OLD.yaml", help="Show what is allowed now and was not in this file.")
    ] = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Draw the agent graph as Mermaid.")] = False,
    fail_on: Annotated[
        list[FailOn] | None, typer.Option(help="Also exit 1 on a warning, or on a change that --diff shows.")
    ] = None,
) -> int:
    """Show what each entry agent can cause, and find mistakes. Needs no server and no model."""
    failing = {"error", *(fail_on or [])}
    if "change" in failing and diff is None:
        raise typer.BadParameter("`change` needs --diff OLD.yaml.", param_hint="--fail-on")
    gc.disable()  # A large file makes many objects and no garbage.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A tool's module may print when it is imported.
            report = _examine(options.agents_file, diff, mermaid)
    finally:
        gc.enable()
    failed = any(each.level in failing for each in report.findings) or ("change" in failing and report.changes)
    if options.json:
        options.show({"ok": not failed, **report.data()}, "")
    else:
        if report.diagram:
            say(report.diagram)
        say(report.text(), err=mermaid)
    return FAILED if failed else 0


def _examine(file: Path, diff: Path | None, mermaid: bool) -> "Report":
    from ..activities.earlier import Earlier
    from ..activities.project import Project
    from ..core import advice, changes, diagram, reach
    from ..core.chains import Graph
    from ..core.errors import DefinitionError, Problem, RetinueError
    from .check_report import Report

    report = Report()
    try:
        project = Project(file)
        report.catalog, report.source = project.current(), project.source
        graph = Graph(report.catalog)
        report.reached = reach.survey(graph, reach.grantees(graph.catalog))
        report.findings = advice.findings(graph, report.reached)
        report.diagram = diagram.mermaid(graph) if mermaid else None
        if diff:
            if not diff.exists():
                raise RetinueError(f"There is no {diff}. Write it with `git show main:agents.yaml > {diff}`.")
            earlier = Earlier(diff, project)
            report.changes = changes.newly_allowed(earlier.last, graph.catalog, report.reached)
            report.notes = list(earlier.notes)
    except RetinueError as error:
        problems = error.problems if isinstance(error, DefinitionError) else [Problem((), str(error))]
        report.findings[:0] = [advice.Finding("definition", each) for each in problems]
    return report
