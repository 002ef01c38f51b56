import typer

from guard.cli.run_options import AsJson, Dir, Name


def incidents(name: Name, dir: Dir = None, as_json: AsJson = False) -> None:
    """List a run's incidents and what was done about each. It needs no coordinator."""
    from guard.cli.output import terminal, to_json
    from guard.cli.run_tables import incidents_view
    from guard.coordinator.history import load_history

    found = load_history(dir, name, incidents_only=True).incidents
    if as_json:
        typer.echo(to_json(found, indent=2))
    else:
        terminal().print(incidents_view(found))
