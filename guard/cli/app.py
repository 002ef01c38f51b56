"""Assembles the subcommands and turns the guard's errors into exit codes."""

import importlib
import pkgutil
import sys

import typer
from rich.console import Console
from rich.text import Text

from guard.cli import commands
from guard.errors import GuardError, UsageError


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Keeps PyTorch jobs from going NaN, diverging or losing their checkpoints.")(
        lambda: None
    )
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="guard")
    except GuardError as error:
        Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), str(error)))
        sys.exit(2 if isinstance(error, UsageError) else 1)
