"""`retinue index`."""

from typing import TYPE_CHECKING

from .common import Options, say

if TYPE_CHECKING:
    from ..activities.knowledge import Refreshed
    from ..activities.project import Project


def index(options: Options) -> None:
    """Bring the knowledge indexes up to date. Workers do this by themselves; this shows how it goes."""
    from ..activities.project import Project

    done = refresh(Project(options.agents_file))
    lines = [
        f"{folder}: {each.added} added, {each.changed} changed, {each.removed} removed, {each.unchanged} unchanged"
        for folder, each in done.items()
    ]
    options.show(done, "\n".join(lines) or "No agent has knowledge.")


def refresh(project: "Project") -> dict[str, "Refreshed"]:
    """Shows a progress bar at a terminal, and names each file that was skipped."""
    if not (folders := project.current().knowledge_folders):
        return {}
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    from ..activities.home import home
    from ..activities.knowledge import Index
    from ..core.display import one_line

    console, done = Console(stderr=True), dict[str, "Refreshed"]()
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        for folder in folders:
            bar = progress.add_task(f"Indexing {one_line(folder)}", total=None)
            done[folder] = Index(project.folder / folder, home("knowledge")).refresh(
                lambda files, total, bar=bar: progress.update(bar, completed=files, total=total)
            )
    for folder, refreshed in done.items():
        for source, cause in refreshed.skipped.items():
            say(one_line(f"Skipped {folder}/{source}: {cause}"), err=True)
    return done
