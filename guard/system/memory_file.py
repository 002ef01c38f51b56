"""A file in memory that has no name, and is freed with its last descriptor. It needs Linux."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(label: str) -> int:
    """From the C library, since conda's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
