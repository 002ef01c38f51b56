"""Writes reproductions in the background, and deletes old ones to make room."""

import logging
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from guard.runs import reproductions
from guard.runs.run_folder import RunFolder
from guard.system import deadline

log = logging.getLogger("guard")

_CLOSING_SECONDS = 30.0
_MOST_WAITING = 8
_MANY_FILES, _KEPT_OF_MANY = 100, 0.9
"""A folder full of small files gets room for the next few as well."""


class ReproFiles:
    """One rank's writes to the run's `repro` folder, one after the other."""

    def __init__(self, folder: RunFolder, max_size: int) -> None:
        self._folder, self._max_size = folder, max_size
        self._writes: list[Future[None]] = []
        self._most_used = math.inf
        """At the last listing, with all that any rank has added since."""

    @property
    def is_backed_up(self) -> bool:
        return sum(not write.done() for write in self._writes) >= _MOST_WAITING

    def takes_data(self, configured: bool | None) -> bool:
        """Whether a batch may be written. Unless the user says so, none is sent to a remote folder."""
        if configured is None:
            return self._folder.local_path is not None
        return configured

    def wait(self, seconds: float = _CLOSING_SECONDS) -> bool:
        """Returns whether all is written."""
        return not wait(self._writes, seconds).not_done

    def in_background(self, step: int, work: Callable[[], None]) -> None:
        earlier = [write for write in self._writes if not write.done()]

        def write() -> None:
            wait(earlier)
            try:
                work()
            except Exception as error:  # each fsspec backend has errors of its own
                log.warning("could not save a reproduction of step %d: %s", step, error)

        self._writes = [*earlier, deadline.start(write)]

    def write(self, name: str, content: bytes) -> None:
        self._folder.write_file(name, content)

    def count(self, size: int) -> None:
        """Of a new reproduction, on all ranks together."""
        self._most_used += size

    def make_room(self, stem: str, size: int, stems: Iterable[str]) -> None:
        """Files of no incident in `stems` go first, then the oldest weights, then the oldest of the rest."""
        if self._most_used <= self._max_size:  # a listing costs more with each incident
            return
        age = {each: place for place, each in enumerate(stems)}
        groups: dict[tuple[bool, bool, int, str], list[reproductions.ReproFile]] = {}
        for file in reproductions.list_files(self._folder):
            if file.stem != stem:
                order = file.stem in age, not file.has_weights, age.get(file.stem, 0), file.stem
                groups.setdefault(order, []).append(file)
                size += file.size
        is_crowded = size > self._max_size and len(groups) > _MANY_FILES
        goal = self._max_size * (_KEPT_OF_MANY if is_crowded else 1)
        for order in sorted(groups):
            if size <= goal:
                break
            for file in groups[order]:
                self._folder.remove_file(file.name)
                size -= file.size
        self._most_used = size
