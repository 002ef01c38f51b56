"""Keeps a second coordinator off a journal."""

import errno
import fcntl
import logging
import os
import threading
from pathlib import Path

from guard.wire.methods import NameTaken

log = logging.getLogger(__name__)

# A POSIX lock dies with its process and no forked child inherits it. But it does not exclude its own
# process, where closing any descriptor of the file would even release it. Hence this registry.
_held: set[Path] = set()
_mutex = threading.Lock()
os.register_at_fork(after_in_child=_held.clear)


class FolderLock:
    def __init__(self, dir: Path) -> None:
        self._path = dir.resolve() / "journal.lock"
        taken = NameTaken(f"the run is already live: another coordinator holds the journal in {dir}")
        with _mutex:
            if self._path in _held:
                raise taken
            self._file = self._path.open("ab")
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    self._file.close()
                    raise taken from None
                log.warning("%s does not support locks, so a second job there would go unnoticed", dir)
            _held.add(self._path)

    def release(self) -> None:
        with _mutex:
            if not self._file.closed:
                self._file.close()
                _held.discard(self._path)
