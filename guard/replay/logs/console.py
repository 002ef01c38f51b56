"""Reads console output with lines such as `step 10/500 | loss 2.31 | lr 3e-4`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from guard.replay.logs.console_lines import (
    COUNTER,
    LEADING_NUMBER,
    Line,
    epoch_heading,
    is_evaluation_heading,
    is_numbered_evaluation_heading,
    is_training_heading,
    parse_line,
)
from guard.replay.logs.names import Role, role_of
from guard.replay.logs.progress_bars import Drawing, ProgressBars
from guard.replay.logs.spool import Spool
from guard.replay.logs.statements import Position, PrintedLoss, Renaming, Statement, separate_statements
from guard.replay.logs.table import Table

LOSSES_IN_A_TABLE = 10_000
_SAMPLED_LINES = 300
_MOST_LOCAL_RANKS = 16


class _Entry(NamedTuple):
    """A line that holds numbers."""

    row: int
    values: dict[str, str]
    statement: int | None
    """The number of the print statement, if the line has a loss."""
    position: Position
    bar: int | None


class ConsoleLog:
    """Takes a log's lines in order, and then gives its tables.

    Only the whole log shows which lines are points of which curve, so the parsed ones wait in a file.
    """

    def __init__(self) -> None:
        self._entries = Spool(_Entry._make)
        self._rows = 0
        self._names: set[str] = set()
        self._statements: dict[Statement, int] = {}
        self._bars = ProgressBars()
        self._leading = _LeadingNumbers()
        self._epoch: str | None = None
        """From the last heading."""
        self._reached: Position = (None, None)
        self._is_evaluating = False

    @property
    def has_counter(self) -> bool:
        """Whether a line so far has given a step or an epoch."""
        return any(role_of(name) in (Role.STEP, Role.EPOCH) for name in self._names)

    def add(self, lines: Iterable[str]) -> None:
        self._entries.extend(filter(None, map(self._entry_for, lines)))

    def fill(self, table: Table) -> None:
        """Put the whole log into this table."""
        self._fill(table, self._points(), self._renamings())

    def tables(self, new_table: Callable[[], Table]) -> Iterator[Table]:
        """Yield the log in pieces. Each begins at a loss, and none is short."""
        renamings = self._renamings()
        held: list[_Entry] = []
        starts: list[int] = []
        for entry in self._points():
            if len(starts) == 2 * LOSSES_IN_A_TABLE:
                cut = starts[LOSSES_IN_A_TABLE]
                yield self._fill(new_table(), held[:cut], renamings)
                del held[:cut]
                starts = [start - cut for start in starts[LOSSES_IN_A_TABLE:]]
            if entry.statement is not None:
                starts.append(len(held))
            held.append(entry)
        yield self._fill(new_table(), held, renamings)

    def _entry_for(self, text: str) -> _Entry | None:
        self._rows += 1
        line = parse_line(text)
        if line.loss is None:
            self._follow_heading(line, text)
            entry = _Entry(self._rows, line.values, None, (None, None), None)
        else:
            entry = self._entry_with_loss(line)
        if not line.values:
            return None
        if line.epoch is None and self._epoch is not None:
            line.values["epoch"] = self._epoch
        if LEADING_NUMBER in line.values:
            self._leading.add(int(line.values[LEADING_NUMBER]))
        self._names.update(line.values)
        return entry

    def _follow_heading(self, line: Line, text: str) -> None:
        if line.epoch is not None and (number := epoch_heading(text)):
            self._epoch = number
            self._is_evaluating = False
            self._bars.end_all()
        if is_numbered_evaluation_heading(text):
            self._is_evaluating = True
        elif not line.values and (self._is_evaluating or is_evaluation_heading(text)):
            self._is_evaluating = is_evaluation_heading(text) or not is_training_heading(text)

    def _entry_with_loss(self, line: Line) -> _Entry:
        bar = None
        if line.draw:
            bar, follows_a_like_one = self._bars.add(self._rows, line, line.draw, self._epoch)
            if follows_a_like_one and line.draw.is_running_mean:  # a second Keras bar is that of `evaluate`
                self._epoch = None
        position = (line.epoch or self._epoch, line.step)
        words = line.words
        if self._is_evaluating and _is_behind(position, self._reached):
            words = (*words, "evaluation")
            # With no step, only the next heading can show where it ends.
            self._is_evaluating = line.step is not None or line.epoch is None
        else:
            self._is_evaluating = False
            self._reached = position
        statement = Statement(words, line.step is not None, position[0] is not None, line.total)
        number = self._statements.setdefault(statement, len(self._statements))
        return _Entry(self._rows, line.values, number, position, bar)

    def _points(self) -> Iterator[_Entry]:
        """Yield the entries, less the drawings that are no points and the counts that are no steps."""
        meaning_of = self._bars.meanings()
        is_leading_a_step = self._leading.counts_up
        for entry in self._entries:
            meaning = Drawing.POINT if entry.bar is None else meaning_of(entry.bar, entry.row)
            if meaning is Drawing.WHOLE_BAR:
                entry.values.pop(COUNTER, None)
            if not is_leading_a_step:
                entry.values.pop(LEADING_NUMBER, None)
            if meaning is not Drawing.REDRAWN:
                yield entry

    def _renamings(self) -> dict[tuple[str, int | None], Renaming]:
        """Return the losses that get a column of their own, by their name and their statement's number."""
        statements = list(self._statements)
        losses = {name for name in self._names if role_of(name) is Role.LOSS}

        def printed() -> Iterator[PrintedLoss]:
            for entry in self._points():
                if entry.statement is not None:
                    for name in filter(losses.__contains__, entry.values):
                        yield PrintedLoss(name, statements[entry.statement], entry.row, entry.position)

        renamings = separate_statements(printed, self._names) if len(statements) > 1 else {}
        return {(name, self._statements[statement]): new for (name, statement), new in renamings.items()}

    def _fill(
        self, table: Table, entries: Iterable[_Entry], renamings: dict[tuple[str, int | None], Renaming]
    ) -> Table:
        table.format = "console output"
        for (name, _), new in renamings.items():
            table.column(name)
            table.keep(new.name)
            if new.is_set_aside:
                table.set_aside[new.name] = new.lines
        for entry in entries:
            for name, value in entry.values.items():
                new_column = renamings.get((name, entry.statement))
                table.add(entry.row, new_column.name if new_column else name, value)
        return table


class _LeadingNumbers:
    """The numbers that open the lines, which are steps only if they count up."""

    def __init__(self) -> None:
        self._different: set[int] = set()
        self._last: int | None = None
        self._count = 0
        self._rises = 0

    def add(self, number: int) -> None:
        if len(self._different) <= _MOST_LOCAL_RANKS:
            self._different.add(number)
        self._rises += self._last is not None and number > self._last
        self._count += 1
        self._last = number

    @property
    def counts_up(self) -> bool:
        return len(self._different) > _MOST_LOCAL_RANKS and self._rises > 0.8 * self._count


def read_console(lines: Sequence[str], table: Table) -> None:
    log = ConsoleLog()
    log.add(lines)
    log.fill(table)


def prints_losses(lines: Sequence[str]) -> bool:
    """Whether line after line names its loss, as console output does and the rows of a table do not."""
    filled = list(filter(str.strip, lines))  # first, or a stride could meet only the blank of double spacing
    sample = filled[:: 1 + len(filled) // _SAMPLED_LINES]
    found = sum(parse_line(text).loss is not None for text in sample)
    return found >= 3 or 2 * found > len(sample)


def prints_some_losses(lines: Sequence[str]) -> bool:
    """Whether two lines print a loss in the same words, as a run does that ends soon after its start."""
    mentions = list(islice((text for text in reversed(lines) if "loss" in text.lower()), _SAMPLED_LINES))
    statements = Counter((line.loss, line.words) for line in map(parse_line, mentions) if line.loss)
    return any(count > 1 for count in statements.values())


def _is_behind(position: Position, reached: Position) -> bool:
    """A heading such as `Validation:` holds until training gets further than it was."""
    if position[0] is None or position[0] != reached[0]:
        return False
    step, furthest = position[1] or "", reached[1] or ""
    return (len(step), step) <= (len(furthest), furthest)
