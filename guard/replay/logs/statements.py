"""Keeps apart the losses that different print statements of a script call by one name.

A script prints `loss` for a step, for an epoch's summary and for an evaluation. Only one is the curve.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from guard.replay.logs.names import is_evaluation, words_of
from guard.replay.logs.table import SPARSE, Lines

Position = tuple[str | None, str | None]
"""The epoch and the step that a line gives."""

_FEWEST_LINES = 3
_MOST_SERIES = 50
_POSITIONS_COMPARED = 5000
_SUMMARY = re.compile(r"finish(ed)?|done|completed?|end(ed)?|averaged?|avg|mean|total|best|saved|saving")


class Statement(NamedTuple):
    """What the lines from one print statement have in common."""

    words: tuple[str, ...]
    has_step: bool
    has_epoch: bool
    total: str
    """Of the steps, as in `40/500`."""

    @property
    def length(self) -> float:
        return float(self.total or 0)


class PrintedLoss(NamedTuple):
    name: str
    statement: Statement
    row: int
    position: Position


class Renaming(NamedTuple):
    """The column that a statement's losses go to, in place of the one that they name."""

    name: str
    is_set_aside: bool
    lines: Lines


class _Series:
    """The lines on which one statement, or several like ones, print one loss."""

    def __init__(self, statement: Statement, row: int) -> None:
        self.statement = statement
        self.statements = [statement]
        self.count = 0
        self.first = row
        self.last = row
        self.first_positions: set[Position] = set()
        self.positions: set[Position] = set()
        """Those of its positions that are among the first ones of any series."""
        self.epochs: set[str | None] = set()
        self.label: list[str] = []

    def add(self, row: int, position: Position) -> None:
        self.count += 1
        self.last = row
        self.epochs.add(position[0])
        if len(self.first_positions) < _POSITIONS_COMPARED:
            self.first_positions.add(position)

    def is_continued_by(self, other: "_Series", last_row: int) -> bool:
        """The words of one statement vary too, with an optional field or a warning in front of the line."""
        ours, theirs = self.statement, other.statement
        if (ours.has_step, ours.has_epoch) != (theirs.has_step, theirs.has_epoch):
            return False
        if any(
            _is_summary(word) or (word.isalpha() and is_evaluation(word)) for word in self._new_words(other)
        ):
            return False
        if other.count >= _FEWEST_LINES and (other.first > self.last or other.last < self.first):
            return True
        if ours.total != theirs.total:  # another loader's length
            return None not in other.epochs and self.epochs.isdisjoint(other.epochs)
        if not ours.has_step and other.count < _FEWEST_LINES:
            return other.last < last_row  # an odd line at the very end is a result
        return 2 * len(other.first_positions & self.positions) < len(other.first_positions)

    def absorb(self, other: "_Series") -> None:
        self.statements += other.statements
        self.count += other.count
        self.positions |= other.positions
        self.epochs |= other.epochs
        self.first = min(self.first, other.first)
        self.last = max(self.last, other.last)

    def _new_words(self, other: "_Series") -> set[str]:
        return set(other.statement.words) ^ set(self.statement.words)


def separate_statements(
    printed: Callable[[], Iterable[PrintedLoss]], names: Iterable[str]
) -> dict[tuple[str, Statement], Renaming]:
    """Split each loss by statement. The likeliest keeps the name, and the others get one with a label.

    `printed` goes through the log, and is called twice. `names` are all that the log has.
    """
    groups: defaultdict[str, dict[Statement, _Series]] = defaultdict(dict)
    for name, statement, row, position in printed():
        if statement not in groups[name]:
            groups[name][statement] = _Series(statement, row)
        groups[name][statement].add(row, position)
    compared = set().union(*(each.first_positions for group in groups.values() for each in group.values()))
    for name, statement, _, position in printed():
        if position in compared:
            groups[name][statement].positions.add(position)

    taken = set(names)
    renamings: dict[tuple[str, Statement], Renaming] = {}
    for name, group in groups.items():
        for series, renaming in _split(name, _joined(list(group.values())), taken):
            renamings |= {(name, statement): renaming for statement in series.statements}
    return renamings


def _joined(groups: list[_Series]) -> list[_Series]:
    series: list[_Series] = []
    last_row = max((group.last for group in groups), default=0)
    for group in sorted(groups, key=lambda group: -group.count):
        if whole := next((each for each in series if each.is_continued_by(group, last_row)), None):
            whole.absorb(group)
        elif len(series) < _MOST_SERIES:
            series.append(group)
        else:
            series[-1].absorb(group)
    return series


def _split(loss: str, series: list[_Series], taken: set[str]) -> Iterator[tuple[_Series, Renaming]]:
    shared = set.intersection(*(set(each.statement.words) for each in series))
    for each in series:
        each.label = [word for word in each.statement.words if word not in shared]
    likeliest = _likeliest(series)
    for each in series:
        is_likeliest = any(each is other for other in likeliest)
        if is_likeliest and len(likeliest) == 1:
            continue
        name = f"{loss} [{' '.join(each.label[-4:])}]"
        if not each.label or name in taken:
            name = f"{loss} [line {each.first}]"
        taken.add(name)
        yield each, Renaming(name, not is_likeliest, Lines(each.count, each.first))


def _likeliest(series: list[_Series]) -> list[_Series]:
    def narrow(test: Callable[[_Series], bool]) -> None:
        series[:] = list(filter(test, series)) or series

    series = list(series)
    narrow(lambda each: each.count >= _FEWEST_LINES)
    narrow(lambda each: not any(map(is_evaluation, each.label)))
    fullest = max(each.count for each in series)
    narrow(lambda each: SPARSE * each.count > fullest)
    narrow(lambda each: each.statement.has_step)
    narrow(lambda each: each.statement.has_epoch)
    narrow(lambda each: not any(map(_is_summary, each.label)))
    narrow(lambda each: not {"train", "training", "训练"}.isdisjoint(words_of(" ".join(each.label))))
    longest = max(each.statement.length for each in series)
    narrow(lambda each: each.statement.length == longest)  # the training set has the most batches
    return series


def _is_summary(word: str) -> bool:
    return bool(_SUMMARY.fullmatch(word))
