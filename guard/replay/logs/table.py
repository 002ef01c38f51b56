"""What every format is read into: sparse columns of cells that are not yet parsed."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from guard.replay.logs.names import classify

_TAGS = ("tag", "key", "metric", "metricname", "variable", "name")
_VALUES = ("value", "metricvalue")
_DEEPEST = 3


@dataclass
class Column:
    name: str
    rows: "array[int]" = field(default_factory=lambda: array("q"))
    cells: list[Any] = field(default_factory=list)


class Table:
    """Keeps only the columns that may matter, because exports can have thousands."""

    def __init__(self, asked_for: Iterable[str] = ()) -> None:
        self.columns: dict[str, Column] = {}
        self.names: dict[str, Column | None] = {}
        self.notes: list[str] = []
        self.format = ""
        self.row_word = "line"
        """What a row number counts, for messages."""
        self._asked_for = {name.strip().casefold() for name in asked_for}

    def column(self, name: str) -> Column | None:
        """The column of this name, or None if it is not kept."""
        if name not in self.names:
            self.names[name] = None
            if classify(name) or name.casefold() in self._asked_for or _squashed(name) in _VALUES:
                self.names[name] = self.columns[name] = Column(name)
        return self.names[name]

    def add(self, row: int, name: str, cell: Any) -> None:
        if cell is not None and cell != "" and (column := self.columns.get(name) or self.column(name)):
            column.rows.append(row)
            column.cells.append(cell)

    def add_record(self, row: int, record: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> None:
        if len(record) <= 16 and ("value" in record or "metricValue" in record or "Value" in record):
            record = _widened(record)
        for key, cell in record.items():
            if not isinstance(cell, dict):
                self.add(row, prefix + key, cell)
            elif depth < _DEEPEST:
                is_wrapper = key in ("data", "logs", "log", "values", "history", "metrics")
                self.add_record(row, cell, prefix if is_wrapper else f"{prefix}{key}/", depth + 1)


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
