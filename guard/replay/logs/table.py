"""What every format is read into: sparse columns of cells that are not yet parsed."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from guard.replay.logs.names import classify, is_split_label

_TAGS = ("tag", "key", "metric", "metricname", "variable", "name")
_VALUES = ("value", "metricvalue")
_DEEPEST = 3
SPARSE = 4
"""A loss with this many times fewer values than another is a summary of it."""


@dataclass
class Column:
    name: str
    rows: "array[int]" = field(default_factory=lambda: array("q"))
    cells: list[Any] = field(default_factory=list)


class Lines(NamedTuple):
    """Some of a file's lines."""

    how_many: int
    first: int


class Table:
    """Keeps only the columns that may matter, because exports can have thousands."""

    def __init__(self, asked_for: Iterable[str] = (), lines_before: int = 0) -> None:
        self.lines_before = lines_before
        """Of the file, where the table holds only a piece of it."""
        self.columns: dict[str, Column] = {}
        self.names: dict[str, Column | None] = {}
        self.splits: list[Column] = []
        """Columns of other names that hold labels such as `train` and `test`."""
        self.set_aside: dict[str, Lines] = {}
        """The columns that are read only when the user names them, with their lines in the whole file."""
        self.notes: list[str] = []
        self.format = ""
        self.row_word = "line"
        """What a row number counts, for messages."""
        self.record_at: Callable[[int], Mapping[str, object]] = lambda row: {}
        """Reads a row again, with its blank cells and the columns that were not kept."""
        self._asked_for = {name.strip().casefold() for name in asked_for}

    def column(self, name: str) -> Column | None:
        """The column of this name, or None if it is not kept."""
        if name not in self.names:
            self.names[name] = None
            if classify(name) or self.is_asked_for(name) or _squashed(name) in _VALUES:
                self.names[name] = self.columns[name] = Column(name)
        return self.names[name]

    def keep(self, name: str) -> Column:
        """Begin a column, whatever its name says."""
        column = self.names[name] = self.columns[name] = Column(name)
        return column

    def keep_as_split(self, name: str) -> Column:
        column = self.keep(name)
        self.splits.append(column)
        return column

    def is_asked_for(self, name: str) -> bool:
        return name.casefold() in self._asked_for

    def add(self, row: int, name: str, cell: Any) -> None:
        if cell is None or cell == "":
            return
        column = self.columns.get(name) or self.column(name)
        if column is None and is_split_label(cell):
            column = self.keep_as_split(name)
        if column is not None:
            column.rows.append(row)
            column.cells.append(cell)

    def add_record(self, row: int, record: Mapping[str, Any]) -> None:
        for name, cell in flattened(record).items():
            self.add(row, name, cell)


def flattened(record: Mapping[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """A JSON object's cells by column: `{"train": {"loss": 2}}` has the column `train/loss`."""
    if len(record) <= 16 and ("value" in record or "metricValue" in record or "Value" in record):
        record = _widened(record)
    cells = {}
    for key, cell in record.items():
        if not isinstance(cell, dict):
            cells[prefix + key] = cell
        elif depth < _DEEPEST:
            is_wrapper = key in ("data", "logs", "log", "values", "history", "metrics")
            cells |= flattened(cell, prefix if is_wrapper else f"{prefix}{key}/", depth + 1)
    return cells


@lru_cache(maxsize=64)
def long_form(names: tuple[Any, ...]) -> tuple[Any, Any] | None:
    """The tag and the value column, if each row holds one named metric, as MLflow's do."""
    squashed = {_squashed(str(name)): name for name in names}
    tag = next((squashed[name] for name in _TAGS if name in squashed), None)
    value = next((squashed[name] for name in _VALUES if name in squashed), None)
    return None if tag is None or value is None else (tag, value)


def _widened(record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if (pair := long_form(tuple(record))) is None:
        return record
    tag, value = pair
    return {**{key: cell for key, cell in record.items() if key not in pair}, str(record[tag]): record[value]}


def _squashed(name: str) -> str:
    return name.lower().replace("_", "").replace(" ", "")
