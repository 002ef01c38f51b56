"""Launches the demo's jobs, and shows their progress in the terminal."""

import time
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from guard.demo.results import Result, format_loss, results_table
from guard.demo.scenarios import SCENARIOS, Update
from guard.demo.unedited import SCRIPT, compare_unedited
from guard.launch.script import launch_script

WORKERS = 2


def run_demo(dir: str, console: Console) -> str:
    """Run both parts of the demo, and return what the names of its runs begin with."""
    prefix = time.strftime("demo-%Y%m%d-%H%M%S")
    console.print(
        "A small GPT learns Python's language reference.\n"
        "Each job is trained twice from the same seed: unguarded, and guarded."
    )
    results = [_show_unedited(prefix, dir, console), *_show_scenarios(prefix, dir, console)]
    console.print(Padding(results_table(results), (1, 0)))
    return prefix


def _show_unedited(prefix: str, dir: str, console: Console) -> Result:
    console.rule("Part 1: a script with no edits", align="left")
    console.print("One batch is nothing but padding, and the learning-rate schedule has a typo.")
    console.print(f"$ guard exec -- python -m {SCRIPT}", style="bold")
    with console.status("training"):
        result = compare_unedited(f"{prefix}-unedited", dir, lambda line: _say(console, line, "yellow"))
    _say_final_loss(console, "unguarded", result.unguarded_loss)
    _say_final_loss(console, "guarded", result.guarded_loss)
    return result


def _show_scenarios(prefix: str, dir: str, console: Console) -> list[Result]:
    console.print()
    console.rule(f"Part 2: guard.watch on {WORKERS} Ray workers", align="left")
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
    return list(view.results.values())


class ProgressView:
    """Turns the Ray job's output into a progress bar, incidents and a result for each scenario."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._console = progress.console
        self._bar = progress.add_task("starting Ray", total=None)
        self.results: dict[str, Result] = {}

    def on_line(self, rank: int, line: str) -> None:
        try:
            update = Update.model_validate_json(line)
        except ValidationError:
            self._console.print(Text(line, style="dim"))
            return
        title, mistake, steps = SCENARIOS[update.scenario]
        if update.scenario not in self.results:
            self.results[update.scenario] = Result(title)
            self._console.print(Text.assemble("\n", (f"{title}. ", "bold"), mistake))
        result = self.results[update.scenario]
        side = "guarded" if update.guarded else "unguarded"
        self._progress.update(
            self._bar, description=f"{side:<9}  loss {update.loss:6.3f}", completed=update.step, total=steps
        )
        for incident in update.incidents:
            result.actions += incident.actions
            _say(self._console, str(incident), "yellow")
        if update.is_final:
            if update.guarded:
                result.guarded_loss = update.loss
            else:
                result.unguarded_loss = update.loss
            _say_final_loss(self._console, side, update.loss)


def _say_final_loss(console: Console, side: str, loss: float) -> None:
    _say(console, f"{side}, it ends with a loss of {format_loss(loss)}")


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(Padding(Text(text, style=style), (0, 0, 0, 2), expand=False))
