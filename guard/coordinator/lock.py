"""Keeps a second coordinator off a journal."""

import errno
import fcntl
import logging
import os
import threading
from contextlib import ExitStack
from pathlib import Path

from guard.wire.methods import NameTaken

log = logging.getLogger(__name__)

# A POSIX lock dies with its process and no forked child inherits it. But it does not exclude its own
# process, where closing any descriptor of the file would even release it. Hence this registry.
_held: set[Path] = set()
_mutex = threading.Lock()
os.register_at_fork(after_in_child=_held.clear)


class FolderLock:
    """An exclusive lock on a journal's folder. Raises `NameTaken` if another coordinator has it."""

    def __init__(self, dir: Path) -> None:
        path = dir.resolve() / "journal.lock"
        taken = NameTaken(f"the run is already live: another coordinator holds the journal in {dir}")
        with _mutex:  # never held during a call to storage, which may stall
            if path in _held:
                raise taken
            _held.add(path)
        with ExitStack() as stack:
            stack.callback(_held.discard, path)
            file = stack.enter_context(path.open("ab"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise taken from None
                log.warning("%s does not support locks, so a second coordinator would go unnoticed", dir)
            self._resources = stack.pop_all()

    def release(self) -> None:
        self._resources.close()
