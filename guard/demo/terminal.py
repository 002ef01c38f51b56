"""Launches the demo's job, and shows its progress in the terminal."""

import math
import time
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from guard.demo.scenarios import SCENARIOS, Update
from guard.launch.script import launch_script

WORKERS = 2


def run_demo(dir: str, console: Console) -> str:
    """Returns what the names of its runs begin with."""
    prefix = time.strftime("demo-%Y%m%d-%H%M%S")
    console.print(
        f"A small GPT learns Python's language reference on {WORKERS} Ray workers.\n"
        "It meets four faults, each twice from the same seed: unguarded, and guarded."
    )
    columns = (TextColumn("  {task.description}"), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        view = ProgressView(progress)
        launch_script(
            Path(__file__).with_name("job.py"),
            [prefix],
            workers=WORKERS,
            gpus_per_worker=0,
            ray_address="local",
            dir=dir,
            on_line=view.on_line,
        )
    console.print(Padding(view.results(), (1, 0)))
    return prefix


class ProgressView:
    """Turns the job's output into a progress bar, incidents and a table of results."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._console = progress, progress.console
        self._bar = progress.add_task("starting Ray", total=None)
        self._losses: dict[tuple[str, bool], float] = {}
        self._actions: dict[str, list[str]] = {}

    def on_line(self, rank: int, line: str) -> None:
        try:
            update = Update.model_validate_json(line)
        except ValidationError:
            self._console.print(Text(line, style="dim"))
            return
        title, mistake, steps = SCENARIOS[update.scenario]
        if update.scenario not in self._actions:
            self._actions[update.scenario] = []
            self._console.print(Text.assemble("\n", (f"{title}. ", "bold"), mistake))
        side = "guarded" if update.guarded else "unguarded"
        self._progress.update(
            self._bar, description=f"{side:<9}  loss {update.loss:6.3f}", completed=update.step, total=steps
        )
        for incident in update.incidents:
            self._actions[update.scenario] += incident.actions
            self._say(Text(str(incident), style="yellow"))
        if update.is_final:
            self._losses[update.scenario, update.guarded] = update.loss
            self._say(Text(f"{side}, it ends with a loss of {_format_loss(update.loss)}"))

    def _say(self, text: Text) -> None:
        self._console.print(Padding(text, (0, 0, 0, 2), expand=False))

    def results(self) -> Table:
        table = Table(title="Final loss on held-out text", title_justify="left")
        table.add_column("Fault")
        table.add_column("Unguarded", justify="right")
        table.add_column("Guarded", justify="right")
        table.add_column("What the guard did")
        for scenario, actions in self._actions.items():
            losses = (_format_loss(self._losses[scenario, guarded]) for guarded in (False, True))
            table.add_row(SCENARIOS[scenario].title, *losses, ", ".join(dict.fromkeys(actions)) or "nothing")
        return table


def _format_loss(loss: float) -> str:
    return "NaN" if math.isnan(loss) else f"{loss:.2f}"
