"""The one budget for the guard's files on local disks, which give way to the script's own.

Files that a run can do without are removed when a volume has no room left for two copies of the state. The
rest go only when a save of the script's has failed for want of the room that they take.
"""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from guard.errors import GuardError

log = logging.getLogger("guard")

T = TypeVar("T")

_SAVES_RESERVED = 2
"""Scripts often write two files at once, such as the latest and the best."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_PROBE_BYTES = 1 << 20


class Worth(IntEnum):
    """What the run loses with a file. The lowest goes first."""

    SURPLUS = 0
    """No rollback or resume needs it."""
    WAY_BACK = 1
    """A rollback may have to go further back without it."""
    LAST = 2
    """The run cannot be resumed without it, or not from a healthy state."""


class OwnFile(NamedTuple):
    """A file or folder that would not be there without the guard."""

    path: Path
    worth: Worth
    description: str
    """For the user, who is told once of all that are described alike."""
    remove: Callable[[], object]


class Holder(Protocol):
    """Keeps such files. Any thread may call it."""

    def own_files(self) -> list[OwnFile]:
        """Return them. Of those that are worth the same, the first goes first."""


class Writer(Protocol):
    """Writes such files in the background."""

    @property
    def is_writing(self) -> bool: ...

    def wait_for_writes(self) -> None: ...


class DiskBudget:
    """Removes the files of all this process's runs, finished ones too, to make room on a volume."""

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._writers: weakref.WeakSet[Writer] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._told: set[str] = set()
        self.state_bytes = 0
        """The size of the state in training, which is about what a save of the script's takes."""

    def add(self, holder: Holder) -> None:
        with self._lock:
            self._holders.add(holder)

    def add_writer(self, writer: Writer) -> None:
        with self._lock:
            self._writers.add(writer)

    def keep_free(self, place: Path, size: int = 0) -> bool:
        """Make room for the script's next saves, and for `size` bytes of ours. Return whether there is."""
        wanted = size + _SAVES_RESERVED * self.state_bytes
        try:
            if _free_at(place) >= wanted:
                return True
            for file in self._files_at(place, Worth.WAY_BACK):
                self._remove(file)
                if _free_at(place) >= wanted:
                    return True
        except OSError:  # a volume that cannot be measured is taken to have room
            return True
        return False

    def save(
        self, path: Path, write: Callable[[], T], size: Callable[[], int], up_to: Worth = Worth.LAST
    ) -> T:
        """Call the script's `write` of at least `size()` bytes, and again while our files are in its way.

        This goes by the failure, so it also serves a quota, which the volume's free space does not show.
        """
        while True:
            with self._lock:
                writers = list(self._writers)
            was_writing = any(writer.is_writing for writer in writers)
            try:
                return write()
            except Exception as error:
                is_full = is_out_of_room(error, path)
                # A write of ours that has failed too has cleared up, and left no sign of the full disk.
                may_have_collided = was_writing and isinstance(error, OSError | RuntimeError)
                if not (is_full or may_have_collided):
                    raise
                for writer in writers:
                    writer.wait_for_writes()
                has_made_room = is_full and self._give_way(path, size(), up_to)
                if not (has_made_room or was_writing):
                    raise

    def _give_way(self, path: Path, size: int, up_to: Worth) -> bool:
        """Remove all files of the lowest worth, or one that is among the last. Return whether any went."""
        files = self._files_at(path, up_to)
        for worth in (Worth.SURPLUS, Worth.WAY_BACK):
            removed = [file for file in files if file.worth is worth and self._remove(file)]
            if removed:
                return True
        last = [file for file in files if file.worth is Worth.LAST]
        # A save that would fail without the guard too must not take the run's last checkpoint with it.
        if last and room_for(path) + sum(_size_on_disk(file.path) for file in last) < size:
            return False
        return any(self._remove(file) for file in last)

    def _files_at(self, place: Path, up_to: Worth) -> list[OwnFile]:
        with self._lock:
            holders = list(self._holders)
        volume = _volume_of(_nearest_existing(place))
        files: list[OwnFile] = []
        for holder in holders if volume is not None else ():
            with contextlib.suppress(OSError):
                files += holder.own_files()
        here = [file for file in files if file.worth <= up_to and _volume_of(file.path) == volume]
        return sorted(here, key=lambda file: file.worth)

    def _remove(self, file: OwnFile) -> bool:
        try:
            file.remove()
        except (OSError, GuardError) as error:
            log.debug("could not remove %s: %s", file.path, error)
            return False
        if file.description not in self._told:
            self._told.add(file.description)
            log.warning("the disk is nearly full, so the guard has removed %s", file.description)
        return _volume_of(file.path) is None


def is_out_of_room(error: BaseException, path: Path) -> bool:
    """Return whether a write failed for a full disk or quota. Call it before clearing up after that write."""
    if any(os.strerror(code) in str(error) for code in _NO_ROOM):
        return True
    # torch's writer gives no reason.
    return isinstance(error, OSError | RuntimeError) and not _takes_a_write(path)


def room_for(path: Path) -> int:
    """Return how large a file could be written to this path, in place of the one that is there."""
    free = 0
    if _takes_a_write(path):
        with contextlib.suppress(OSError):
            free = _free_at(path)
    return _size_on_disk(path) + free


def _takes_a_write(path: Path) -> bool:
    try:
        with tempfile.TemporaryFile(prefix=".guard-", dir=_nearest_existing(path.parent)) as probe:
            probe.write(os.urandom(_PROBE_BYTES))  # zeros would take no room where files are compressed
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.errno not in _NO_ROOM
    return True


def _free_at(place: Path) -> int:
    usage = shutil.disk_usage(_nearest_existing(place))
    if not usage.total:
        raise OSError(f"the volume of {place} does not tell its size")
    return usage.free


def _nearest_existing(place: Path) -> Path:
    return next((each for each in (place, *place.parents) if _volume_of(each) is not None), place)


def _volume_of(path: Path) -> int | None:
    try:
        return path.stat().st_dev
    except OSError:
        return None


def _size_on_disk(path: Path) -> int:
    try:
        files = [each for each in (path, *path.rglob("*")) if each.is_file()]
        return sum(file.stat().st_size for file in files)
    except OSError:
        return 0


DISK = DiskBudget()
