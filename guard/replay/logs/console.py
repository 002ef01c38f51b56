"""Reads console output with lines such as `step 10/500 | loss 2.31 | lr 3e-4`."""

from collections import defaultdict
from collections.abc import Sequence

from guard.replay.logs.console_lines import COUNTER, Line, epoch_heading, parse_line
from guard.replay.logs.progress_bars import ProgressBars
from guard.replay.logs.statements import Position, Statement, separate_statements
from guard.replay.logs.table import Table

_SAMPLED_LINES = 300


def read_console(lines: Sequence[str], table: Table) -> None:
    table.format = "console output"
    printed: defaultdict[Statement, dict[int, Position]] = defaultdict(dict)
    bars = ProgressBars()
    heading: str | None = None
    for row, text in enumerate(lines, 1):
        line = parse_line(text)
        if line.loss is None and line.epoch is not None and (number := epoch_heading(text)):
            heading = number
            bars.end_all()
        if line.loss is not None:
            # A second Keras bar under one heading is that of `evaluate`.
            if line.draw and bars.add(row, line, line.draw, heading) and line.draw.is_running_mean:
                heading = None
            statement = _statement(line, heading)
            printed[statement][row] = (line.epoch or heading, line.step)
        if line.epoch is None and heading is not None and line.values:
            line.values["epoch"] = heading
        for name, value in line.values.items():
            table.add(row, name, value)
    redrawn, uncounted = bars.redrawn_rows()
    table.drop(redrawn)
    table.drop(uncounted, only=COUNTER)
    separate_statements(printed, table)


def prints_losses(lines: Sequence[str]) -> bool:
    """Whether line after line names its loss, as console output does and the rows of a table do not."""
    sample = [text for text in lines[:: 1 + len(lines) // _SAMPLED_LINES] if text.strip()]
    found = sum(parse_line(text).loss is not None for text in sample)
    return found >= 3 or 2 * found > len(sample)


def _statement(line: Line, heading: str | None) -> Statement:
    has_epoch = line.epoch is not None or heading is not None
    return Statement(line.words, line.step is not None, has_epoch, line.total)
