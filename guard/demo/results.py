"""The table with which the demo ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.table import Table


@dataclass
class Result:
    """How one job ended on held-out text, without the guard and with it."""

    title: str
    unguarded_loss: float = math.nan
    guarded_loss: float = math.nan
    actions: list[str] = field(default_factory=list)


def results_table(results: Sequence[Result]) -> Table:
    table = Table(title="Final loss on held-out text", title_justify="left")
    table.add_column("Job")
    table.add_column("Unguarded", justify="right")
    table.add_column("Guarded", justify="right")
    table.add_column("What the guard did")
    for result in results:
        actions = ", ".join(dict.fromkeys(result.actions)) or "nothing"
        table.add_row(
            result.title, format_loss(result.unguarded_loss), format_loss(result.guarded_loss), actions
        )
    return table


def format_loss(loss: float) -> str:
    return "NaN" if math.isnan(loss) else f"{loss:.2f}"
