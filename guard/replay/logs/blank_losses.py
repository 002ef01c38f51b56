"""Finds where a blank stands for NaN, as pandas, spreadsheets and strict JSON write it."""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

from guard.detectors.robust import median
from guard.replay.logs.names import Role, role_of
from guard.replay.logs.numbers import is_blank
from guard.replay.logs.table import Table

_FEWEST_MISSED = 3
"""Losses that were due and did not come."""
_ROWS_COMPARED = 20

Positions = Mapping[int, tuple[float, float]]
"""Each row's epoch and step."""


def blank_nan_rows(table: Table, name: str, losses: Collection[int], steps: Positions) -> list[int]:
    """The rows with which a run goes on to its end, just as it was logged before but for a blank loss.

    A blank among losses is an evaluation's row, or a step that was not logged.
    """
    rows = list(steps)
    logged = [place for place, row in enumerate(rows) if row in losses]
    spacing = median([after - before for before, after in pairwise(logged)] or [1])
    found: list[int] = []
    for number, (start, end) in enumerate(pairwise([*logged, len(rows)])):
        if end - start <= _FEWEST_MISSED * spacing:
            continue
        if end == len(rows) or steps[rows[end]] < steps[rows[end - 1]]:
            before = [rows[place] for place in logged[max(number - _ROWS_COMPARED, 0) : number + 1]]
            alike = list(_training_rows(table, name, before, rows[start + 1 : end], steps))
            found += alike if len(alike) >= _FEWEST_MISSED else []
    return found


def _training_rows(
    table: Table, name: str, before: list[int], after: list[int], steps: Positions
) -> Iterator[int]:
    usual = [_filled(table.record_at(row)) for row in before]
    rates = {each for each in set.intersection(*usual) if role_of(each) is Role.LR}  # no NaN reaches a rate
    allowed = {each for each in set.union(*usual) if role_of(each) is not Role.EVALUATION}
    allowed |= set.intersection(*usual) if len(usual) > 1 else set()  # a result that is carried along
    reached = steps[before[-1]]
    for row in after:
        record = table.record_at(row)
        if steps[row] > reached and name in record and rates <= _filled(record) <= allowed:
            reached = steps[row]
            yield row


def _filled(record: Mapping[str, object]) -> set[str]:
    return {name for name, cell in record.items() if not is_blank(cell)}
