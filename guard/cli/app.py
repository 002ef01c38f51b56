"""Assembles the subcommands and turns the guard's errors into exit codes."""

import io
import logging
import sys

import typer

from guard.cli.commands.check import check
from guard.cli.commands.demo import demo
from guard.cli.commands.exec import exec_
from guard.cli.commands.export import export
from guard.cli.commands.incidents import incidents
from guard.cli.commands.replay import replay
from guard.cli.commands.report import report
from guard.cli.commands.repro import repro
from guard.cli.commands.rollback import rollback
from guard.cli.commands.run import run
from guard.cli.commands.serve import serve
from guard.cli.commands.set import set_
from guard.cli.commands.status import status
from guard.cli.commands.stop import stop
from guard.errors import GuardError, UsageError
from guard.text.display import printable


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Keeps PyTorch jobs from going NaN, diverging or losing their checkpoints.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.command(rich_help_panel="Train")(demo)
    # Whatever follows the script is the script's, even --help or --name.
    passes_on = {"allow_interspersed_args": False}
    app.command("exec", rich_help_panel="Train", context_settings=passes_on)(exec_)
    app.command(rich_help_panel="Train", context_settings=passes_on)(run)
    app.command(rich_help_panel="Train")(serve)
    for command in (status, incidents, report, rollback, set_, stop):
        app.command(command.__name__.rstrip("_"), rich_help_panel="Operate")(command)
    app.command(rich_help_panel="Operate", context_settings=passes_on)(repro)
    for tool in (check, export, replay):
        app.command(rich_help_panel="Inspect files")(tool)
    return app


def main() -> None:
    _make_output_safe()
    try:
        build_app()(prog_name="guard")
    except GuardError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except OSError as error:  # such as a full disk or a denied folder: the message has the cause and the path
        _fail(str(error), 1)


def _fail(message: str, code: int) -> None:
    from rich.console import Console  # slow to import, and `guard exec` needs it for nothing else
    from rich.text import Text

    Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), printable(message)))
    sys.exit(code)


class _PrintableLogRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())


def _make_output_safe() -> None:
    """Log lines quote users' text, and a terminal may lack some of its letters."""
    logging.setLogRecordFactory(_PrintableLogRecord)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
