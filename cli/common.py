"""What every command shares: its options, its output and its errors. Importing this must stay cheap."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

FAILED, WAITING = 1, 3
"""Exit codes."""


@dataclass(frozen=True)
class Options:
    """They may come before or after the command's name."""

    file: Annotated[Path | None, typer.Option("--file", "-f", help="The agents file.", show_default="agents.yaml")] = (
        None
    )
    output: Annotated[
        Literal["text", "json"] | None,
        typer.Option("--output", "-o", help="json prints one document and never prompts.", show_default="text"),
    ] = None
    address: Annotated[str | None, typer.Option(help="Temporal's host:port.", show_default="the embedded server")] = (
        None
    )
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Temporal's namespace.")] = None
    profile: Annotated[str | None, typer.Option(help="A profile in Temporal's configuration file.")] = None

    @property
    def agents_file(self) -> Path:
        return self.file or Path("agents.yaml")

    @property
    def json(self) -> bool:
        return self.output == "json"

    @property
    def interactive(self) -> bool:
        return not self.json and sys.stdin.isatty() and sys.stdout.isatty()

    def show(self, document: Any, text: str) -> None:
        """Prints the one JSON document, or the text."""
        if self.json:
            from pydantic_core import to_jsonable_python

            print(json.dumps(to_jsonable_python(document), indent=2), flush=True)
        elif text:
            say(text)


def say(text: str, *, err: bool = False, **style: Any) -> None:
    """Prints text that may hold anything, as text. `style` goes to `typer.secho`."""
    from ..core.display import visible

    typer.secho(visible(text), err=err, **style)


def command(function: Callable[..., Any], offline: bool = False) -> Callable[..., None]:
    """Adapts a function, sync or async, whose first parameter is `Options` and which may return an exit code.

    An `offline` command needs no server, so it takes no connection flags. A function with a parameter
    `output` of its own has its own formats.
    """
    own = list(inspect.signature(function).parameters.values())[1:]
    shared = [
        each
        for each in fields(Options)
        if each.name not in [parameter.name for parameter in own] and (not offline or each.name in ("file", "output"))
    ]

    @functools.wraps(function)
    def run(context: typer.Context, **values: Any) -> None:
        given = {each.name: value for each in shared if (value := values.pop(each.name)) is not None}
        if "output" in values:
            given["output"] = values["output"] = values["output"] or context.obj.output
        options: Options = replace(context.obj or Options(), **given)
        if context.parent is None:
            context.obj = options
        try:
            outcome = function(options, **values)
            if inspect.iscoroutine(outcome):
                import uvloop

                outcome = uvloop.run(outcome)
        except Exception as error:
            if (message := _explain(error)) is None:
                raise
            options.show({"error": message}, "")
            say(f"Error: {message}", err=True)
            outcome = FAILED
        if outcome:
            raise typer.Exit(outcome)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        *(each.replace(kind=keyword) for each in own),
        *(inspect.Parameter(each.name, keyword, default=None, annotation=each.type) for each in shared),
    ]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    del run.__dict__["__wrapped__"]
    return run


def _explain(error: Exception) -> str | None:
    """The message for a fault that is no bug."""
    from temporalio.service import RPCError

    from ..core.errors import RetinueError

    if isinstance(error, RPCError):
        return f"Temporal answered {error.status.name}: {error.message}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) if isinstance(error, RetinueError) else None
