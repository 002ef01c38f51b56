"""Chooses the columns to replay, and refuses to guess between equals."""

from collections.abc import Iterable
from dataclasses import dataclass

from guard.errors import UsageError
from guard.replay.logs.names import (
    PARTIAL_LOSS,
    RUN_SEPARATOR,
    Role,
    classify,
    is_adversarial,
    role_of,
    words_of,
)
from guard.replay.logs.table import SPARSE, Column, Table

_MOST_LISTED = 30
_WHOLE = frozenset({"total", "sum", "all", "overall", "combined"})


@dataclass(frozen=True)
class Selection:
    """What the user says about a log. All that is unset is inferred."""

    loss: str | None = None
    step: str | None = None
    grad_norm: str | None = None
    lr: str | None = None
    run: str | None = None
    decimal: str | None = None

    @property
    def names(self) -> dict[Role, str]:
        named = {Role.LOSS: self.loss, Role.STEP: self.step, Role.GRAD_NORM: self.grad_norm, Role.LR: self.lr}
        return {role: name for role, name in named.items() if name is not None}


def choose_losses(table: Table, selection: Selection) -> list[Column]:
    """Return the loss's column, or those of its parts where the log has no total, the shortest first."""
    return _choose_losses(table, selection.run) if selection.loss is None else [_named(table, selection.loss)]


def choose_columns(table: Table, selection: Selection, loss: Column) -> dict[Role, Column]:
    chosen = {Role.LOSS: loss} | {role: _named(table, name) for role, name in selection.names.items()}
    _note_losses_set_aside(table, loss)
    loss_rows = set(loss.rows)
    for role in (Role.STEP, Role.EPOCH, Role.RUN, Role.SPLIT):
        # Such a column must be on the loss's own rows.
        beside = [
            c
            for c in candidates(table, role, _run_of(loss))
            if 2 * len(loss_rows.intersection(c.rows)) > len(loss_rows)
        ]
        if beside:
            chosen.setdefault(role, beside[0])
    for role in (Role.GRAD_NORM, Role.LR, Role.LOSS_SCALE, Role.SPARSITY):
        if found := candidates(table, role, _run_of(loss)):
            chosen.setdefault(role, found[0])
    return chosen


def candidates(table: Table, role: Role, run: str | None = None) -> list[Column]:
    """The columns that may have this role, the likeliest first."""
    found = [
        (_rank(column), column.name.casefold(), column)
        for column in table.columns.values()
        if column.cells
        and column.name not in table.set_aside
        and role_of(column.name) is role
        and (not run or _run_of(column) in ("", run))
    ]
    return [column for *_, column in sorted(found, key=lambda entry: entry[:2])]


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"{name!r:.100}" for name in names[:_MOST_LISTED]) + more


def _note_losses_set_aside(table: Table, loss: Column) -> None:
    aside = {name: lines for name, lines in table.set_aside.items() if name.startswith(f"{loss.name} [")}
    if aside:
        count = sum(lines.how_many for lines in aside.values())
        first = min(lines.first for lines in aside.values())
        table.notes.append(
            f"Ignored lines that print another {loss.name}: {count}, from line {first}. "
            f"--loss reads them as {listed(list(aside)[:3])}."
        )


def _choose_losses(table: Table, run: str | None) -> list[Column]:
    losses = candidates(table, Role.LOSS, run)
    runs = dict.fromkeys(map(_run_of, losses))
    if len(runs) > 1:
        names = listed(column.name for column in losses)
        raise UsageError(f"it holds several runs: {names}; choose one with --run or --loss")
    whole = [column for column in losses if _rank(column) < PARTIAL_LOSS and len(column.cells) > 1]
    losses = whole or losses
    if not losses:
        return [_only_value(table)]
    fullest = max(len(column.cells) for column in losses)
    losses = [column for column in losses if SPARSE * len(column.cells) > fullest]
    losses = [column for column in losses if len(column.cells) > 1] or losses
    best = [column for column in losses if _rank(column) == _rank(losses[0])]
    if all(column.cells == best[0].cells for column in best):
        return best[:1]
    equals = [column.name for column in best]
    if _rank(best[0]) < PARTIAL_LOSS or is_adversarial(equals):
        raise UsageError(f"several columns could be the loss: {listed(equals)}; choose one with --loss")
    totals = [column for column in best if not _WHOLE.isdisjoint(words_of(column.name))]
    if len(totals) == 1:
        return totals
    table.notes.append(f"There is no total loss, so {listed(equals)} were added up. --loss picks one.")
    return sorted(best, key=lambda column: len(column.cells))


def _only_value(table: Table) -> Column:
    """TensorBoard exports one scalar at a time, and calls it `Value`."""
    values = [column for column in table.columns.values() if column.name.lower() == "value" and column.cells]
    if values:
        table.notes.append(f"The file does not say what {values[0].name!r} is. It was taken for the loss.")
        return values[0]
    if any(role_of(column.name) is Role.LOSS for column in table.columns.values() if not column.cells):
        raise UsageError("its loss column has no values")
    if not table.names:
        raise UsageError(
            "found no loss; a log is CSV, TSV, JSON, JSON Lines, console output or an event file"
        )
    raise UsageError(f"found no training loss among {listed(table.names)}; choose a column with --loss")


def _named(table: Table, name: str) -> Column:
    alike = [column for column in table.columns.values() if column.name.casefold() == name.strip().casefold()]
    column = table.columns.get(name) or (alike[0] if len(alike) == 1 else None)
    if column is None:
        raise UsageError(f"it has no column {name!r}, only {listed(table.names)}")
    if not column.cells:
        raise UsageError(f"its column {name!r} has no values")
    return column


def _rank(column: Column) -> int:
    found = classify(column.name)
    return found[1] if found else 0


def _run_of(column: Column) -> str:
    return column.name.rpartition(RUN_SEPARATOR)[0]
