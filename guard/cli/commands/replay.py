"""`guard replay`: what the guard would have done on a past run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from guard.system.paths import user_path
from guard.text.display import one_line


def _hint(text: str, metavar: str = "NAME") -> object:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="When the log is ambiguous")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the collector: a log makes millions of objects and no cycles, and scanning them is slow."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def replay(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A training log, or the folder that holds it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Write a plot.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The config to judge by.")] = None,
    loss: Annotated[str | None, _hint("The column of the training loss.")] = None,
    step: Annotated[str | None, _hint("The column of the step.")] = None,
    grad_norm: Annotated[str | None, _hint("The column of the gradient norm.")] = None,
    lr: Annotated[str | None, _hint("The column of the learning rate.")] = None,
    run: Annotated[str | None, _hint("The run, in a log of several.")] = None,
    decimal: Annotated[str | None, _hint("The decimal mark: . or ,", "MARK")] = None,
) -> None:
    """Show what the guard would have done on a past run.

    Reads CSV, TSV, JSON, JSON Lines, trainer_state.json, TensorBoard event files and console output.
    """
    from rich.console import Console

    from guard import replay as replaying
    from guard.config import load_config
    from guard.errors import UsageError
    from guard.replay import output
    from guard.text.progress import SlowWork

    if plot is not None and plot.suffix.lower() != ".svg":
        raise UsageError(f"the plot is an SVG image, so {plot} should end in .svg")
    settings = load_config(config)
    with _collector_paused(), SlowWork(f"replaying {log}") as work:
        work.now_at("reading it")
        points = replaying.read_log(log, replaying.Selection(loss, step, grad_norm, lr, run, decimal))
        findings = replaying.replay(points, settings, work.advance)
    if as_json:
        typer.echo(output.as_json(points, findings))
        for note in points.notes:
            typer.echo(one_line(note), err=True)
    else:
        Console(soft_wrap=True).print(output.as_text(points, findings))
    if plot is not None:
        try:
            user_path(plot).write_text(output.as_svg(points, findings), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write the plot to {plot}: {error.strerror}") from None
