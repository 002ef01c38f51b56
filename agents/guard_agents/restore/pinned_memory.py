"""Pins the guard's own pages for as long as a tensor uses them, so that a GPU can copy to them directly.

torch's pinned allocator rounds sizes up to a power of two, keeps what is freed, and cannot share memory
between ranks. This calls CUDA's driver, since an error of the runtime would surface in the script's kernels.
"""

import ctypes
import functools
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

log = logging.getLogger("guard")

_FOR_ALL_DEVICES = 1
"""CU_MEMHOSTREGISTER_PORTABLE."""
_RELAXED = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED."""
_MOST_SECONDS_TO_UNPIN = 1.0

_pinned: dict[int, torch.Tensor] = {}
"""By address. Pages stay mapped until they are unpinned, or a later copy to that address would be lost."""


def pinned(pages: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor of the same bytes, which stay pinned until it and all its views are dropped.

    `pages` must begin at a page. Where `device` is no GPU or the driver refuses, they come back as they are:
    copies to them are then as right, but slower.
    """
    address = pages.data_ptr()
    if device.type != "cuda" or torch.version.hip or address in _pinned:
        return pages
    try:
        with _in_context_of(device):
            size = ctypes.c_size_t(pages.nbytes)
            _call("cuMemHostRegister_v2", ctypes.c_void_p(address), size, _FOR_ALL_DEVICES)
    except OSError as error:
        log.debug("could not pin %d bytes: %s", pages.nbytes, error)
        return pages
    _pinned[address] = pages
    in_use = pages.numpy()
    weakref.finalize(in_use, _give_back, address, device, os.getpid()).atexit = False
    return torch.from_numpy(in_use)


def _give_back(address: int, device: torch.device, owner: int) -> None:
    """Unpin in another thread, since the driver first waits for the device, which may be stuck for good."""
    if os.getpid() != owner:  # a loader's forked worker
        return
    thread = threading.Thread(target=_unpin, args=(address, device), name="guard-unpin", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # there is no thread to spare
        _unpin(address, device)
    else:
        thread.join(_MOST_SECONDS_TO_UNPIN)


def _unpin(address: int, device: torch.device) -> None:
    with suppress(OSError), _in_context_of(device):  # a device that has failed takes no more calls
        _call("cuMemHostUnregister", ctypes.c_void_p(address))
        del _pinned[address]


@contextmanager
def _in_context_of(device: torch.device) -> Iterator[None]:
    """Let any thread call the driver, with no context on another device and no harm to a graph's capture."""
    handle = ctypes.c_int()
    context = ctypes.c_void_p()
    capture_mode = ctypes.c_int(_RELAXED)
    _call("cuDeviceGet", ctypes.byref(handle), device.index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    _call("cuCtxPushCurrent_v2", context)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(capture_mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(capture_mode))
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", handle)


def _call(function: str, *arguments: object) -> None:
    if code := _driver()[function](*arguments):
        raise OSError(f"{function} gave CUDA's error {code}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
