"""TensorBoard, through torch's or tensorboardX's `SummaryWriter`."""

import re
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from guard_agents.model.heap import alive
from guard_agents.trackers.tracker import Entry, Tracker

_HOMES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_FOR_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation|test|dev)(?![a-z])")


class TensorBoard(Tracker):
    """Scalars, and each incident as text."""

    name = "TensorBoard"

    def __init__(self, writers: list[Any]) -> None:
        self._writers = writers

    @classmethod
    def among(cls, things: Iterable[Any] | None) -> Self | None:
        """With None, among all objects."""
        kinds = [kind for home in _HOMES if (kind := getattr(sys.modules.get(home), "SummaryWriter", None))]
        things = None if things is None else list(things)
        writers = [writer for kind in kinds for writer in alive(kind, things) if _is_open(writer)]
        return cls(writers) if writers else None

    @classmethod
    def active(cls) -> Self | None:
        """Writers are listed nowhere, so this goes through the heap."""
        return cls.among(None)

    @property
    def is_open(self) -> bool:
        return any(map(_is_open, self._writers))

    def write(self, entry: Entry) -> None:
        if not (writers := list(filter(_is_open, self._writers))):  # a write would open a new file
            return
        writer = writers[0] if len(writers) == 1 else max(writers, key=_preference)
        for tag, value in entry.scalars.items():
            writer.add_scalar(tag, value, entry.step)
        if entry.incident is not None:
            # Indented, or Markdown would take `__init__` and `<lambda>` for markup.
            text = textwrap.indent("\n".join(map(_wrapped, str(entry.incident).splitlines())), "    ")
            writer.add_text("guard/incident", text, entry.step)
        writer.flush()


def _wrapped(line: str) -> str:
    return textwrap.fill(line, 110, subsequent_indent="    ", break_on_hyphens=False)


def _is_open(writer: Any) -> bool:
    return getattr(writer, "file_writer", None) is not None


def _preference(writer: Any) -> tuple[bool, str]:
    """That of training, and the newest: a sweep may leave its earlier trials' writers open."""
    folder = Path(writer.file_writer.get_logdir())
    newest = max((path.name for path in folder.glob("events.out.tfevents.*")), default="")
    return not _FOR_EVALUATION.search(folder.name.lower()), newest
