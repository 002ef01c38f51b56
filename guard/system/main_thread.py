"""Looks at the main thread from another one, without stopping it or slowing it down."""

import ctypes
import functools
import os
import re
import zlib
from pathlib import Path

_SEMAPHORE_BYTES = 128  # more than any C library's sem_t
_STACK = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) .*\[stack\]$", re.MULTILINE)


class BytecodeProbe:
    """Tells one long native call from a loop that is found at the same line whenever it is looked at.

    It leaves the interpreter a pending call, which the main thread makes at its next bytecode. That call is
    the C library's `sem_post`, so no Python code runs inside the user's.
    """

    def __init__(self) -> None:
        self._is_pending = False
        self._semaphore: ctypes.c_void_p | None = None

    def has_run(self) -> bool:
        """Return whether the main thread has run Python code since the last call. True if unknown."""
        libc = _libc()
        if self._semaphore is None:
            semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))  # a pending call may outlive us
            if not semaphore or libc.sem_init(semaphore, 0, 0) != 0:  # macOS has no unnamed semaphores
                libc.free(semaphore)
                return True
            self._semaphore = semaphore
        if self._is_pending and libc.sem_trywait(self._semaphore) != 0:
            return False
        self._is_pending = ctypes.pythonapi.Py_AddPendingCall(libc.sem_post, self._semaphore) == 0
        return True


def stack_checksum() -> int | None:
    """Return a checksum of the main thread's native stack, or None where it cannot be read.

    A computation keeps counters and intermediate results there. A thread that spins on a lock does not.
    """
    try:
        found = _STACK.search(Path("/proc/self/maps").read_text(errors="replace"))
        if found is None:
            return None
        start = int(found[1], 16)
        with Path("/proc/self/mem").open("rb", buffering=0) as memory:
            return zlib.crc32(os.pread(memory.fileno(), int(found[2], 16) - start, start))
    except OSError:
        return None


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc
