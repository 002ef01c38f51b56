"""Turns a column's cells into numbers, in the spellings of loggers and spreadsheets."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

_MISSING = {"", "-", "--", "–", "—", "null", "none", "nil", "na", "n/a", "#n/a", "<na>", "\\n", "undefined"}  # noqa: RUF001
_NAN = re.compile(r"[-+]?(\.?[qs]?nan(\(\w*\))?|1\.#(qnan|snan|ind)0*|#num!|#div/0!|not a number)")
_INFINITY = re.compile(r"([-+]?)(\.?inf|infinity|∞|1\.#inf0*)")
_WRAPPED = re.compile(
    r"(?:(?:tf\.)?tensor\(|(?:np|numpy)\.(?:float|int)\d+\(|array\()"
    r"\[?([^,()\[\]]+)\]?(?:, .*)?\)|\[([^,]+)\]"
)
_PADDING = re.compile(r"[\s'’\"\u200b\ufeff]")  # noqa: RUF001
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_LONGEST_CELL = 200


class BadCell(ValueError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def parse_numbers(cells: Sequence[object], decimal: str | None = None) -> list[float | None]:
    """One value per cell, None where it is blank. Without `decimal`, the cells must show their mark."""
    if decimal != "," and (plain := _all_plain(cells)) is not None:
        return plain
    decimal = decimal or _decimal_mark(cells)
    if decimal == "," and set(map(type, cells)) == {str} and "." not in "".join(map(str, cells)):
        plain = _all_plain([str(cell).replace(",", ".") for cell in cells])
        if plain is not None:
            return plain
    values: list[float | None] = []
    for index, cell in enumerate(cells):
        try:
            values.append(parse_number(cell, decimal))
        except ValueError:
            raise BadCell(index, f"{cell!r:.40} is not a number") from None
    return values


def parse_steps(cells: Sequence[object]) -> list[int | None]:
    """Whole numbers, so that `1,000` and `1.000` are both a thousand. None for a label such as `Total`."""
    try:
        if set(map(type, cells)) in ({str}, {int}):
            return list(map(int, cells))  # type: ignore[arg-type]
    except ValueError:
        pass
    texts = [_PADDING.sub("", str(cell)).partition("/")[0] for cell in cells]
    is_padded = any(re.search(r"\d{4}[.,]000$|^0[.,]000$", text) for text in texts)
    return [_step(text, is_padded) for text in texts]


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def parse_number(cell: object, decimal: str = ".") -> float | None:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, float):
        return cell
    if isinstance(cell, int) and not isinstance(cell, bool):
        return float(str(cell))  # infinite, not an error, past the largest float
    if not isinstance(cell, str) or len(cell) > _LONGEST_CELL:
        raise ValueError(cell)
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\u2212", "-")
    if text in _MISSING:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        text, decimal = wrapped[1] or wrapped[2], "."
    try:
        return float(_plain(text, decimal))
    except ValueError:
        return _unusual(text, decimal)


def _all_plain(cells: Sequence[Any]) -> list[float | None] | None:
    """The quick way, for the usual column in which every cell is an ordinary number."""
    try:
        return None if bool in map(type, cells) else list(map(float, cells))
    except (TypeError, ValueError, OverflowError):
        return None


def _plain(text: str, decimal: str) -> str:
    grouping = "." if decimal == "," else ","
    if grouping in text:
        whole = text.partition(decimal)[0]
        if _GROUPED[grouping].fullmatch(whole):
            text = text.replace(grouping, "")
    return text.replace(",", ".") if decimal == "," else text


def _unusual(text: str, decimal: str) -> float:
    if _NAN.fullmatch(text):
        return math.nan
    if infinity := _INFINITY.fullmatch(text):
        return -math.inf if infinity[1] == "-" else math.inf
    text = _PADDING.sub("", text)
    if text.endswith("%"):
        return float(_plain(text[:-1], decimal)) / 100
    return float(_plain(text, decimal))


def _decimal_mark(cells: Sequence[object]) -> str:
    """A comma is the decimal mark unless some cell shows that a point is."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str) and not cell.endswith((")", "]"))]
    for text in texts:
        mark = max(".,", key=text.rfind)
        if mark in text and text[-1].isdigit() and not _GROUPED[mark].fullmatch(text):
            return mark
    has_comma, has_point = (any(mark in text for text in texts) for mark in ",.")
    if has_comma and has_point:
        index = next(index for index, cell in enumerate(cells) if isinstance(cell, str) and "," in cell)
        raise BadCell(index, f"{cells[index]!r} has two readings; pass --decimal . or --decimal ,")
    return "," if has_comma else "."


def _step(text: str, is_padded: bool) -> int | None:
    if not is_padded and any(grouped.fullmatch(text) for grouped in _GROUPED.values()):
        text = re.sub("[.,]", "", text)
    try:
        value = parse_number(text, max(".,", key=text.rfind))
    except ValueError:
        return None
    return round(value) if value is not None and math.isfinite(value) else None
