"""Rewrites the generated part of cli.md from the typer app. Run it with `make docs`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from retinue.cli.main import build

PAGE = Path(__file__).with_name("cli.md")
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def commands(group: Any, path: str = "retinue") -> Iterator[tuple[str, Any]]:
    """Each command that is not a group, with its full name, in the order of `--help`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def page() -> str:
    """The page as it should be: its written head, and then the reference."""
    root: Any = typer.main.get_command(build())
    shared = _rows(root)
    parts = ["## Shared options", "They go before the command's name or, if the command uses them, after it."]
    parts += [_table(shared), "## Commands"]
    seen: dict[object, str] = {}
    for name, command in commands(root):
        usage = [_argument(each) for each in command.params if each.param_type_name == "argument"]
        parts += [f"### `{' '.join([name, *usage])}`", inspect.cleandoc(command.help)]
        own = [row for row in _rows(command) if row not in shared]
        if len(own) > 1 and (first := seen.setdefault(tuple(own), name)) != name:
            parts.append(f"Its options are those of `{first}`.")
        elif own:
            parts.append(_table(own))
    head = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return head + MARK + "\n" + "\n\n".join(parts) + "\n"


def _argument(parameter: Any) -> str:
    name = (parameter.metavar or parameter.name).upper()
    return name if parameter.required else f"[{name}]"


def _rows(command: Any) -> list[tuple[str, str]]:
    rows: list[tuple[str, str]] = []
    for each in command.params:
        if each.param_type_name == "option":
            rows.append(each.get_help_record(typer.Context(command)))
        elif each.help:
            rows.append((_argument(each), each.help))
    return rows


def _table(rows: list[tuple[str, str]]) -> str:
    lines = ["| Option | Meaning |", "|---|---|"]
    for name, meaning in rows:
        meaning = re.sub(r"default: \((.*?)\)", r"default: \1", " ".join(meaning.split()))
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", meaning)) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
