"""Finds the log in a folder, tells its format from its content, and reads it into a table."""

import gzip
import io
import re
import zlib
from pathlib import Path

from guard.errors import UsageError
from guard.replay.logs.console import prints_losses, read_console
from guard.replay.logs.delimited import Layout, find_layout, has_losses, read_delimited
from guard.replay.logs.events import is_event_file, read_events
from guard.replay.logs.json_logs import is_json_lines, read_json, read_json_lines
from guard.replay.logs.table import Table
from guard.text.text_files import decode_text, without_preamble

MAX_BYTES = 2**30
_HEAD_LINES = 200
_EVENT_FILES = "*tfevents*"
_KNOWN_FILES = ("trainer_state.json", "metrics.csv", _EVENT_FILES)
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{\]"]|(-?[\d.]+(e[-+]?\d+)?|NaN|-?Infinity|null)\s*,))')
_COUNTER_START = re.compile(r"\s*+\[[^\[\]{}\n]*+\][^\w\n/]*+\w")
"""Such as `[1, 200] loss`."""
_CONTROL = re.compile(r"[\0-\x07\x0e-\x1a]")
_BINARY = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"PAR1": "Parquet", b":W&B": "W&B's own format"}


def read_table(path: Path, table: Table) -> None:
    paths = _logs_in(path, table) if path.is_dir() else [path]
    content = _read_bytes(paths[0])
    if len(paths) > 1 or is_event_file(paths[0], content):
        read_events([content, *map(_read_bytes, paths[1:])], table)
        return
    for magic, kind in _BINARY.items():
        if content.startswith(magic):
            raise UsageError(f"it is {kind}; export the log as CSV or JSON Lines")
    text = decode_text(content).replace("\0", "")  # a crash can leave a hole of zeros in a file
    if not text.strip():
        raise UsageError("the file is empty")
    if len(_CONTROL.findall(text, 0, 1000)) > 20:
        raise UsageError("it is neither text nor a TensorBoard event file")
    _read_text(text.replace("\N{NO-BREAK SPACE}", " "), table)  # as copied from a web page


def _read_text(text: str, table: Table) -> None:
    lines = text.split("\n")
    document = without_preamble(text)
    if is_json_lines(document.split("\n", _HEAD_LINES)[:_HEAD_LINES]):
        read_json_lines(lines, table)
    elif _JSON_START.match(document) and not _COUNTER_START.match(document):
        read_json(document, table)
    elif (layout := find_layout(lines)) and _is_table(lines, layout, table):
        read_delimited(lines, layout, table)
    else:
        read_console(lines, table)


def _is_table(lines: list[str], layout: Layout, table: Table) -> bool:
    """Any sentence can pass for a header whose cells are words, so there a named loss counts for more."""
    if layout.delimiter != " " and has_losses(lines, layout, table):
        return True
    return not prints_losses(lines[layout.start :])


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
