"""Writes reproductions in the background, and deletes old ones to make room."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from guard import deadline, reproductions
from guard.run_folder import RunFolder

log = logging.getLogger("guard")

_CLOSING_SECONDS = 30.0
_MOST_WAITING = 8


class ReproFiles:
    """One rank's writes to the run's `repro` folder, one after the other."""

    def __init__(self, folder: RunFolder, max_size: int) -> None:
        self._folder, self._max_size = folder, max_size
        self._writes: list[Future[None]] = []

    @property
    def is_backed_up(self) -> bool:
        return sum(not write.done() for write in self._writes) >= _MOST_WAITING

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

    def make_room(self, stem: str, size: int, stems: Sequence[str]) -> None:
        """Files of no incident in `stems` go first, then the oldest weights, then the oldest of the rest."""
        age = {each: place for place, each in enumerate(stems)}
        groups: dict[tuple[bool, bool, int, str], list[reproductions.ReproFile]] = {}
        for file in reproductions.list_files(self._folder):
            if file.stem != stem:
                order = file.stem in age, not file.has_weights, age.get(file.stem, 0), file.stem
                groups.setdefault(order, []).append(file)
                size += file.size
        for order in sorted(groups):
            if size <= self._max_size:
                return
            for file in groups[order]:
                self._folder.remove_file(file.name)
                size -= file.size
