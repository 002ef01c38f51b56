from typing import Annotated

import typer

from guard.cli.run_options import DEFAULT_TIMEOUT, AsJson, Dir, Name, Timeout


def rollback(
    name: Name,
    dir: Dir = None,
    to_step: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**62,
            metavar="STEP",
            help="Go back to this step or the restore point before it.",
            show_default="the newest healthy checkpoint",
        ),
    ] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Take a live run back to an earlier state."""
    from guard.cli.operator import LiveRun
    from guard.records import Command

    LiveRun(dir, name).order(Command(verb="rollback", to_step=to_step), timeout, as_json)
