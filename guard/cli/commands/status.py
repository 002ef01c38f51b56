from typing import Annotated

import typer

from guard.cli.run_options import AsJson, Dir


def status(
    dir: Dir = None,
    name: Annotated[str | None, typer.Option(help="Show this run alone, with its ranks.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show runs: their ranks, step, loss, overrides and last healthy checkpoint."""
    from guard.cli import run_tables
    from guard.cli.operator import statuses
    from guard.cli.output import terminal, to_json

    runs = statuses(dir, name)
    if watch:
        run_tables.watch(runs, lambda: statuses(dir, name), as_json)
    elif as_json:
        typer.echo(to_json(runs, indent=2))
    else:
        terminal().print(run_tables.runs_view(runs))
