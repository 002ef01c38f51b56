import sys
from pathlib import Path
from typing import Annotated

import typer

from guard.cli.run_options import AsJson, Dir, Name
from guard.errors import GuardError, UsageError
from guard.system.paths import user_path
from guard.text.display import one_line

_STDOUT = Path("-")


def report(
    name: Name,
    dir: Dir = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The file to write, or - for stdout.", show_default="NAME-report.html"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's curves, incidents and checkpoints as one HTML file. It needs no coordinator."""
    from guard.cli.output import to_json
    from guard.coordinator.history import load_history
    from guard.report.page import render_page
    from guard.report.summary import summarise

    history = load_history(dir, name)
    summary = summarise(history, None if history.outcome else _live_state(dir, name))
    text = to_json(summary) if as_json else render_page(summary)
    content = f"{text}\n".encode()
    target = output or (_STDOUT if as_json else Path(f"{name}-report.html"))
    if target == _STDOUT:
        sys.stdout.buffer.write(content)
    else:
        typer.echo(one_line(str(_write(user_path(target), content))))


def _live_state(dir: str | None, name: str) -> str | None:
    from guard.cli.operator import statuses

    try:
        return statuses(dir, name)[0].state
    except GuardError:  # a report is most wanted when things are down
        return None


def _write(path: Path, content: bytes) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file with --output") from None
    return path
