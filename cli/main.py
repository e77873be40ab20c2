"""The `retinue` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Callable
from typing import Annotated

import typer

from . import archive, audit, chat, check, codec, evaluate, indexing, requests, serve, sessions, starting, workers
from .common import Options, command
from .leaving import leave_threads_behind


def build() -> typer.Typer:
    app = typer.Typer(name="retinue", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(command(retinue))

    def add(*functions: Callable[..., object], offline: bool = False) -> None:
        for function in functions:
            app.command()(command(function, offline))

    # `--help` keeps this order: define, converse, decide, inspect, operate.
    add(starting.demo)
    add(starting.init, check.check, offline=True)
    app.command("eval")(command(evaluate.evaluate, offline=True))
    add(indexing.index, starting.schema, offline=True)
    add(chat.chat, sessions.run, sessions.start, sessions.wait)
    add(requests.inbox, requests.approve, requests.reject, requests.answer)
    add(sessions.sessions, sessions.status, audit.audit, sessions.cancel, sessions.resolve)
    add(workers.dev, workers.worker, serve.serve)
    add(codec.codec, codec.encryption_key, offline=True)

    sealed = typer.Typer(help="Export to the sealed archive, and verify it.", no_args_is_help=True)
    for function in (archive.export, archive.verify):
        sealed.command()(command(function))
    app.add_typer(sealed, name="archive")

    keys = typer.Typer(help="Make approvers' keys.", no_args_is_help=True)
    keys.command("new")(command(requests.new_key, offline=True))
    app.add_typer(keys, name="keys")

    tokens = typer.Typer(help="Make bearer tokens for `serve`.", no_args_is_help=True)
    tokens.command("new")(command(serve.new_token, offline=True))
    app.add_typer(tokens, name="tokens")
    return app


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("retinue"))
        raise typer.Exit


def retinue(
    options: Options,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Agents that call other agents safely, on Temporal."""


def main() -> None:
    try:
        build()()
    except SystemExit as ending:
        leave_threads_behind(ending.code if isinstance(ending.code, int) else 1)
        raise
