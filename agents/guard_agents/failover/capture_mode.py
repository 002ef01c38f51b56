"""Lets a helper thread ask CUDA about an event while the script's thread may be capturing a graph."""

import ctypes
import functools
from typing import Any

_RELAXED = 2
"""`cudaStreamCaptureModeRelaxed`. In the default mode, a query on any thread breaks a capture."""


def can_spare_captures() -> bool:
    """Whether the runtime that torch has loaded offers that. torch has no function for it."""
    return _switch() is not None


def spare_captures() -> None:
    """Keep the calls of this thread from breaking another thread's capture."""
    _switch()(ctypes.byref(ctypes.c_int(_RELAXED)))


@functools.cache
def _switch() -> Any:
    return getattr(ctypes.CDLL(None), "cudaThreadExchangeStreamCaptureMode", None)
