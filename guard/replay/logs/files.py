"""Finds the log in a folder, tells its format from its content, and reads it into a table."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from guard.errors import UsageError
from guard.replay.logs.console import ConsoleLog, prints_losses, prints_some_losses, read_console
from guard.replay.logs.delimited import Layout, find_layout, has_losses, read_delimited
from guard.replay.logs.events import is_event_file, read_events
from guard.replay.logs.json_logs import is_json_lines, read_json, read_json_lines
from guard.replay.logs.table import Table
from guard.text.text_files import decode_text, without_preamble

MAX_BYTES = 2**30
PIECE_BYTES = 2**19
_LONGEST_ROW = 2**24
_HEAD_LINES = 200
_EVENT_FILES = "*tfevents*"
_KNOWN_FILES = ("trainer_state.json", "metrics.csv", _EVENT_FILES)
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{\]"]|(-?[\d.]+(e[-+]?\d+)?|NaN|-?Infinity|null)\s*,))')
_COUNTER_START = re.compile(r"\s*+\[[^\[\]{}\n]*+\][^\w\n/]*+\w")
"""Such as `[1, 200] loss`."""
_JSON_LINE = re.compile(r'[\s\[]*["{]')
_JSON_LOSS = re.compile(r'(?i)^\s*\{.*loss\w*"\s*:')
_CONTROL = re.compile(r"[\0-\x07\x0e-\x1a]")
_BINARY = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"PAR1": "Parquet", b":W&B": "W&B's own format"}


class _Reader(NamedTuple):
    """How the lines of one format go into a table."""

    first: Callable[[list[str], Table], None]
    later: Callable[[list[str], Table], None] | None = None
    """For any further piece of the file. None if its lines do not stand alone."""


def find_logs(path: Path, table: Table) -> list[Path]:
    return _logs_in(path, table) if path.is_dir() else [path]


def read_table(paths: list[Path], table: Table) -> None:
    content = _read_bytes(paths[0])
    if len(paths) > 1 or is_event_file(paths[0], content):
        read_events([content, *map(_read_bytes, paths[1:])], table)
        return
    text = _as_text(content)
    lines = text.split("\n")
    _reader_for(text, lines, table).first(lines, table)


def read_pieces(path: Path, asked_for: Collection[str]) -> Iterator[Table]:
    """Yield a table for each piece of a long log. For one that has to be read whole, yield none."""
    pieces = _pieces_of(path)
    content = next(pieces, None)
    if content is None or b"\0" in content[:1000] or is_event_file(path, content):
        return  # UTF-16 cannot be cut at a byte
    text = _as_text(content)
    lines = text.split("\n")
    later_pieces = (_as_text(piece).split("\n") for piece in pieces)
    table = Table(asked_for)
    reader = _reader_for(text, lines, table)
    if reader.first is read_console:
        yield from _console_tables(lines, later_pieces, asked_for)
    elif reader.later is not None:
        reader.first(lines, table)
        yield table
        lines_before = len(lines) - 1
        for lines in later_pieces:
            table = Table(asked_for, lines_before)
            reader.later(lines, table)
            lines_before += len(lines) - 1
            yield table


def _console_tables(
    first_piece: list[str], later_pieces: Iterator[list[str]], asked_for: Collection[str]
) -> Iterator[Table]:
    log = ConsoleLog()
    log.add(first_piece[:-1])  # what follows a piece's last line end is no line
    if log.has_counter:
        for lines in later_pieces:
            log.add(lines if lines[-1] else lines[:-1])
        yield from log.tables(partial(Table, asked_for))


def _as_text(content: bytes) -> str:
    for magic, kind in _BINARY.items():
        if content.startswith(magic):
            raise UsageError(f"it is {kind}; export the log as CSV or JSON Lines")
    text = decode_text(content).replace("\0", "")  # a crash can leave a hole of zeros in a file
    if not text.strip():
        raise UsageError("the file is empty")
    if len(_CONTROL.findall(text, 0, 1000)) > 20:
        raise UsageError("it is neither text nor a TensorBoard event file")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page


def _reader_for(text: str, lines: list[str], table: Table) -> _Reader:
    document = without_preamble(text)
    if is_json_lines(document.split("\n", _HEAD_LINES)[:_HEAD_LINES]) and not _goes_on_as_console(lines):
        return _Reader(read_json_lines, read_json_lines)
    if _JSON_START.match(document) and not _COUNTER_START.match(document):
        is_console = _goes_on_as_console(lines)
        return _Reader(read_console if is_console else lambda _, table: read_json(document, table))
    layout = find_layout(lines)
    if layout is None or not _is_table(lines, layout, table):
        return _Reader(read_console)
    rows_only = replace(layout, start=0)
    return _Reader(
        lambda lines, table: read_delimited(lines, layout, table),
        lambda lines, table: read_delimited(lines, rows_only, table),
    )


def _is_table(lines: list[str], layout: Layout, table: Table) -> bool:
    """Any sentence can pass for a header whose cells are words, so there a named loss counts for more."""
    rest = lines[layout.start :]
    if has_losses(lines, layout, table):
        return layout.delimiter != " " or not prints_losses(rest)
    return not (prints_losses(rest) or prints_some_losses(rest))  # a dump of settings lines up too


def _goes_on_as_console(lines: list[str]) -> bool:
    """Tell whether the JSON is only a dump of settings, and the losses are printed after it."""
    if sum(bool(_JSON_LOSS.search(line)) for line in lines[-_HEAD_LINES:]) > 1:
        return False
    return prints_some_losses([line for line in lines if not _JSON_LINE.match(line)])


def _logs_in(folder: Path, table: Table) -> list[Path]:
    """The one log under a folder. Event files side by side are one log, written across restarts."""
    for pattern in _KNOWN_FILES:
        found = sorted(folder.glob(pattern)) or sorted(folder.rglob(pattern))
        found = [path for path in found if path.is_file()]
        if pattern == "trainer_state.json":
            found = _newest_checkpoint(found)
        places = sorted({str(path.parent) for path in found})
        if len(places) > 1:
            raise UsageError(f"it holds several logs; choose one of {', '.join(places[:20])}")
        if found:
            table.notes.append("Read " + ", ".join(str(path.relative_to(folder)) for path in found) + ".")
            return found
    raise UsageError("the folder holds no trainer_state.json, metrics.csv or event file; name the log itself")


def _newest_checkpoint(states: list[Path]) -> list[Path]:
    """Each of a run's checkpoints holds the whole history up to it."""
    steps = [path.parent.name.removeprefix("checkpoint-") for path in states]
    if len({path.parent.parent for path in states}) != 1 or not all(map(str.isdecimal, steps)):
        return states
    return [max(zip(map(int, steps), states, strict=True))[1]]


def _pieces_of(path: Path) -> Iterator[bytes]:
    """Cut a file at line ends outside quotation marks. A short one yields nothing, and no piece is short."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        pieces = iter(partial(_next_piece, file), b"")
        held = next(pieces, b"")
        is_long = False
        for piece in pieces:
            if len(piece) < PIECE_BYTES:
                held += piece
            else:
                is_long = True
                yield held
                held = piece
        if is_long:
            yield held


def _next_piece(file: io.BufferedIOBase) -> bytes:
    lines = [file.read(PIECE_BYTES) + file.readline(_LONGEST_ROW)]
    quotes = lines[0].count(b'"')
    while quotes % 2 and len(lines) < _HEAD_LINES and lines[-1]:
        lines.append(file.readline(_LONGEST_ROW))
        quotes += lines[-1].count(b'"')
    piece = b"".join(lines)
    if not piece.endswith(b"\n") and file.read(1):
        raise UsageError("its lines are too long to be read in pieces")
    return piece


def _read_bytes(path: Path) -> bytes:
    too_large = UsageError("it is larger than 1 GiB, the limit for a log")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            content = _up_to_limit(file)
        if content.startswith(b"\x1f\x8b"):
            content = _up_to_limit(gzip.GzipFile(fileobj=io.BytesIO(content)))
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(getattr(error, "strerror", None) or str(error)) from None
    if len(content) > MAX_BYTES:
        raise too_large
    return content


def _up_to_limit(file: io.BufferedIOBase) -> bytes:
    content = io.BytesIO()
    while content.tell() <= MAX_BYTES and (chunk := file.read(2**24)):
        content.write(chunk)
    return content.getvalue()
