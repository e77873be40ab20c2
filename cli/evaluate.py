"""`retinue eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .common import FAILED, Options, say

if TYPE_CHECKING:
    from ..client.evaluation import Scores


async def evaluate(
    options: Options,
    cases: Annotated[
        Path, typer.Argument(help="CSV with the columns message and expected, which is empty if nothing fits.")
    ],
    agent: Annotated[str | None, typer.Option(help="Whose planner to score.", show_default="the first")] = None,
    min_accuracy: Annotated[
        float | None, typer.Option(ge=0, le=1, help="Exit with 1 if accuracy is below this fraction.")
    ] = None,
) -> int:
    """Score an agent's routing on labelled messages. No tool runs."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ..activities.project import Project
    from ..client import evaluation

    project, read = Project(options.agents_file), evaluation.read_cases(cases)
    console = Console(stderr=True)
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Learning the choices", total=len(read))
        scores = await evaluation.evaluate(
            project, read, agent, lambda: progress.update(bar, advance=1, description="Routing")
        )
    options.show(scores.model_dump(), _text(scores))
    if min_accuracy is None or (scores.accuracy is not None and scores.accuracy >= min_accuracy):
        return 0
    found = "No case is in scope" if scores.accuracy is None else f"Accuracy is {scores.accuracy:.4f}"
    say(f"{found}, and --min-accuracy asks for {min_accuracy:g}.", err=True)
    return FAILED


def _text(scores: "Scores") -> str:
    from ..core.display import one_line
    from ..core.limits import CHOICES

    figures = [
        ("Accuracy", scores.accuracy, scores.in_scope),
        ("Out-of-scope recall", scores.out_of_scope_recall, scores.out_of_scope),
        (f"Shortlist recall at {CHOICES}", scores.shortlist_recall, scores.in_scope),
    ]
    lines = [f"Agent {scores.agent}, planner {scores.planner}"]
    for label, value, count in figures:
        lines.append(f"{label:<24}{'no cases' if value is None else f'{value:.3f} of {count}'}")
    if scores.confused:
        lines += ["", "Most confused (expected → chosen)"]
    for each in scores.confused:
        lines.append(f'{each.count:>5}  {each.expected} → {each.chosen}, such as "{one_line(each.example[:70])}"')
    return "\n".join(lines)
