"""Keeps apart the losses that different print statements of a script call by one name.

A script prints `loss` for a step, for an epoch's summary and for an evaluation. Only one is the curve.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from guard.replay.logs.names import Role, is_evaluation, role_of, words_of
from guard.replay.logs.table import SPARSE, Column, Table

Position = tuple[str | None, str | None]
"""The epoch and the step that a line gives."""

_FEWEST_LINES = 3
_MOST_SERIES = 50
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


@dataclass
class _Series:
    statement: Statement
    rows: dict[int, Position]

    def __post_init__(self) -> None:
        self.first, self.last = min(self.rows), max(self.rows)
        self.positions = set(self.rows.values())
        self.epochs = {epoch for epoch, _ in self.positions}
        self.label: list[str] = []

    def is_continued_by(self, other: "_Series", last_row: int) -> bool:
        """The words of one statement vary too, with an optional field or a warning in front of the line."""
        ours, theirs = self.statement, other.statement
        if (ours.has_step, ours.has_epoch) != (theirs.has_step, theirs.has_epoch):
            return False
        if any(
            _is_summary(word) or (word.isalpha() and is_evaluation(word)) for word in self._new_words(other)
        ):
            return False
        if len(other.rows) >= _FEWEST_LINES and (other.first > self.last or other.last < self.first):
            return True
        if ours.total != theirs.total:  # another loader's length
            return None not in other.epochs and self.epochs.isdisjoint(other.epochs)
        if not ours.has_step and len(other.rows) < _FEWEST_LINES:
            return other.last < last_row  # an odd line at the very end is a result
        return 2 * len(other.positions & self.positions) < len(other.positions)

    def absorb(self, other: "_Series") -> None:
        self.rows |= other.rows
        self.positions |= other.positions
        self.epochs |= other.epochs
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)

    def _new_words(self, other: "_Series") -> set[str]:
        return set(other.statement.words) ^ set(self.statement.words)


def separate_statements(printed: Mapping[Statement, Mapping[int, Position]], table: Table) -> None:
    """Split each loss column by statement. The likeliest keeps the name, and the others get a label."""
    if len(printed) < 2:
        return
    statement_of = {row: statement for statement, rows in printed.items() for row in rows}
    for column in [column for column in table.columns.values() if role_of(column.name) is Role.LOSS]:
        groups: dict[Statement, dict[int, Position]] = {}
        for row in column.rows:
            if statement := statement_of.get(row):
                groups.setdefault(statement, {})[row] = printed[statement][row]
        series = _joined([_Series(*group) for group in groups.items()])
        if len(series) > 1:
            _split(column, series, table)


def _joined(groups: list[_Series]) -> list[_Series]:
    series: list[_Series] = []
    last_row = max((group.last for group in groups), default=0)
    for group in sorted(groups, key=lambda group: -len(group.rows)):
        if whole := next((each for each in series if each.is_continued_by(group, last_row)), None):
            whole.absorb(group)
        elif len(series) < _MOST_SERIES:
            series.append(group)
        else:
            series[-1].absorb(group)
    return series


def _split(column: Column, series: list[_Series], table: Table) -> None:
    shared = set.intersection(*(set(each.statement.words) for each in series))
    for each in series:
        each.label = [word for word in each.statement.words if word not in shared]
    likeliest = _likeliest(series)
    for each in series:
        is_likeliest = any(each is other for other in likeliest)
        if is_likeliest and len(likeliest) == 1:
            continue
        name = f"{column.name} [{' '.join(each.label[-4:])}]"
        if not each.label or name in table.columns:
            name = f"{column.name} [line {each.first}]"
        table.move(column, each.rows.keys(), name).is_set_aside = not is_likeliest


def _likeliest(series: list[_Series]) -> list[_Series]:
    def narrow(test: Callable[[_Series], bool]) -> None:
        series[:] = list(filter(test, series)) or series

    series = list(series)
    narrow(lambda each: len(each.rows) >= _FEWEST_LINES)
    narrow(lambda each: not any(map(is_evaluation, each.label)))
    fullest = max(len(each.rows) for each in series)
    narrow(lambda each: SPARSE * len(each.rows) > fullest)
    narrow(lambda each: each.statement.has_step)
    narrow(lambda each: each.statement.has_epoch)
    narrow(lambda each: not any(map(_is_summary, each.label)))
    narrow(lambda each: not {"train", "training", "训练"}.isdisjoint(words_of(" ".join(each.label))))
    longest = max(each.statement.length for each in series)
    narrow(lambda each: each.statement.length == longest)  # the training set has the most batches
    return series


def _is_summary(word: str) -> bool:
    return bool(_SUMMARY.fullmatch(word))
