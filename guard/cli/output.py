"""How the commands print. Users' text never reaches the terminal as markup or as an escape sequence."""

import json
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from guard.records import Record
from guard.text.display import printable


def terminal() -> Console:
    """Into a pipe, lines are not wrapped, so that `grep` finds them whole."""
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=10_000)


def plain(value: object, style: str = "") -> Text:
    return Text("-" if value is None else printable(str(value)), style)


def to_json(records: Record | Sequence[Record], indent: int | None = None) -> str:
    """Write JSON in ASCII, because pydantic's own leaves the control characters above 127 as they are."""
    if isinstance(records, Record):
        return json.dumps(json.loads(records.model_dump_json()), indent=indent)
    return json.dumps([json.loads(record.model_dump_json()) for record in records], indent=indent)
