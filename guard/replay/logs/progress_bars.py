"""Follows progress bars through a log, which holds every drawing of them, and picks those that are points."""

from dataclasses import dataclass, field

from guard.replay.logs.console_lines import Draw, Line

_ENOUGH_BARS = 50
"""This many make a curve by themselves."""


@dataclass
class _Bar:
    last: Draw
    epoch: str | None
    loss: str
    rows: dict[int, int] = field(default_factory=dict)
    """For each count, the row that last drew it."""


class ProgressBars:
    def __init__(self) -> None:
        self._bars: list[_Bar] = []
        self._open: dict[tuple[str, ...], _Bar] = {}
        """By the words of its description."""
        self._rows: set[int] = set()

    def end_all(self) -> None:
        self._open.clear()

    def add(self, row: int, line: Line, draw: Draw, heading: str | None) -> bool:
        """Whether this drawing begins a bar that follows a like one, with no heading between them."""
        loss, before = line.values[line.loss or ""], self._open.get(line.words)
        bar = before
        if bar is None or line.epoch != bar.epoch or _starts_again(bar, draw, loss, heading):
            bar = self._open[line.words] = _Bar(draw, line.epoch, loss)
            self._bars.append(bar)
        bar.last, bar.loss = draw, loss
        self._rows.add(row)
        if draw.count:  # before the first step a bar shows a placeholder, or the last epoch's loss
            bar.rows[draw.count] = row
        return before is not None and bar is not before

    def redrawn_rows(self) -> tuple[set[int], set[int]]:
        """The rows that are no points, and those that stand for a whole bar, whose count is then no step."""
        bars = [bar for bar in self._bars if bar.rows]
        counts = sum(len(bar.rows) for bar in bars)
        # Where the bars outnumber the drawings of each, those are a few glimpses of an epoch.
        are_glimpses = len(bars) >= _ENOUGH_BARS and counts < len(bars) ** 2
        points: set[int] = set()
        whole: set[int] = set()
        for bar in bars:
            if are_glimpses or bar.last.is_running_mean:
                whole.add(max(bar.rows.values()))
            else:
                points.update(bar.rows.values())
        return self._rows - points - whole, whole


def _starts_again(bar: _Bar, draw: Draw, loss: str, heading: str | None) -> bool:
    if draw.count < bar.last.count or bar.last.total not in ("", draw.total):
        return True
    # A log may keep only the last drawing of each bar.
    is_complete = str(draw.count) == draw.total and list(bar.rows) == [draw.count]
    return is_complete and heading is None and bar.epoch is None and loss != bar.loss
