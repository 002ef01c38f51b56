"""Follows progress bars through a log, which holds every drawing of them, and picks those that are points."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from guard.replay.logs.console_lines import Draw, Line

_ENOUGH_BARS = 50
"""This many make a curve by themselves."""


class Drawing(Enum):
    """What one drawing of a bar means for the curve."""

    POINT = auto()
    WHOLE_BAR = auto()
    """It is a point that stands for the whole bar, so its count is no step."""
    REDRAWN = auto()


@dataclass(slots=True)
class _Bar:
    number: int
    last: Draw
    epoch: str | None
    loss: str
    counts: int = 0
    """How many different ones it has shown, from 1 on."""
    last_row: int = 0
    """The row that last drew one of them."""


class ProgressBars:
    def __init__(self) -> None:
        self._bars: list[_Bar] = []
        self._open: dict[tuple[str, ...], _Bar] = {}
        """By the words of its description."""
        self._is_last_of_count = bytearray()
        """For each row."""

    def end_all(self) -> None:
        self._open.clear()

    def add(self, row: int, line: Line, draw: Draw, heading: str | None) -> tuple[int, bool]:
        """Return the bar's number, and whether it begins here after a like one with no heading between."""
        loss = line.values[line.loss or ""]
        bar = before = self._open.get(line.words)
        if bar is None or line.epoch != bar.epoch or _starts_again(bar, draw, loss, heading):
            bar = self._open[line.words] = _Bar(len(self._bars), draw, line.epoch, loss)
            self._bars.append(bar)
        self._is_last_of_count += bytes(row + 1 - len(self._is_last_of_count))
        if draw.count:  # before the first step a bar shows a placeholder, or the last epoch's loss
            if bar.counts and draw.count == bar.last.count:
                self._is_last_of_count[bar.last_row] = False
            else:
                bar.counts += 1
            self._is_last_of_count[row] = True
            bar.last_row = row
        bar.last = draw
        bar.loss = loss
        return bar.number, before is not None and bar is not before

    def meanings(self) -> Callable[[int, int], Drawing]:
        """Return a function of a bar's number and a row. Call this at the end of the log."""
        counts = [bar.counts for bar in self._bars if bar.counts]
        # Where the bars outnumber the drawings of each, those are a few glimpses of an epoch.
        are_glimpses = len(counts) >= _ENOUGH_BARS and sum(counts) < len(counts) ** 2

        def meaning_of(number: int, row: int) -> Drawing:
            bar = self._bars[number]
            if are_glimpses or bar.last.is_running_mean:
                return Drawing.WHOLE_BAR if row == bar.last_row else Drawing.REDRAWN
            return Drawing.POINT if self._is_last_of_count[row] else Drawing.REDRAWN

        return meaning_of


def _starts_again(bar: _Bar, draw: Draw, loss: str, heading: str | None) -> bool:
    if draw.count < bar.last.count or bar.last.total not in ("", draw.total):
        return True
    # A log may keep only the last drawing of each bar.
    is_complete = str(draw.count) == draw.total and bar.counts == 1 and bar.last.count == draw.count
    return is_complete and heading is None and bar.epoch is None and loss != bar.loss
