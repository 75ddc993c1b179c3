"""The `comeagain` command."""

import atexit
import gc
import importlib
import io
import sys
from typing import Annotated

import typer

from ..engine.errors import ComeAgainError

COMMANDS = (
    "serve",
    "ask",
    "rewrite",
    "score",
    "calibrate",
    "replay",
    "train",
    "tune",
    "eval",
    "index",
    "export",
    "models",
    "doctor",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"comeagain {version('comeagain')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible proxy that flags hallucinations."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    """Build the Typer app, importing only the named commands."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in names:
        command = importlib.import_module(f".commands.{name}", __package__).command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An answer can hold any character, and a terminal cannot always show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing only the command that was named keeps start-up quick.
    named = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    # What imports make lasts as long as the process, so searching it for garbage is wasted time, at exit too.
    gc.disable()
    app = build_app(named or COMMANDS)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    try:
        app(prog_name="comeagain")
    except ComeAgainError as error:
        sys.exit(f"Error: {error}")
