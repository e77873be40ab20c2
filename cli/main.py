"""The `retinue` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from . import archive, audit, chat, check, codec, evaluate, indexing, requests, serve, sessions, starting, workers
from .common import Options, command
from .leaving import leave_threads_behind


def build() -> typer.Typer:
    app = typer.Typer(name="retinue", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(command(retinue))
    for function in (starting.demo, workers.dev, workers.worker, serve.serve):
        app.command()(command(function))
    for function in (starting.init, starting.schema, check.check, indexing.index):
        app.command()(command(function, offline=True))
    app.command("eval")(command(evaluate.evaluate, offline=True))
    for function in (
        *(sessions.run, sessions.start, sessions.wait, chat.chat),
        *(requests.inbox, requests.approve, requests.reject, requests.answer),
        *(sessions.sessions, sessions.status, sessions.cancel, sessions.resolve, audit.audit),
    ):
        app.command()(command(function))

    for function in (codec.encryption_key, codec.codec):
        app.command()(command(function, offline=True))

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
