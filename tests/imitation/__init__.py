"""An imitation of the CUDA runtime and NCCL, on which torch's real CUDA build runs with no GPU.

`native/` stands in for NVIDIA's libraries, and `kernels.py` for torch's kernels. torch's allocators, streams,
graphs, autograd threads, ProcessGroupNCCL and its watchdog are the real ones. This module is what a test
uses to watch the imitation and to make trouble. docs/internals/imitation.md says what it can show.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

IS_ACTIVE = "IMITATION_FOLDER" in os.environ
ECC_ERROR = 214
LAUNCH_FAILURE = 719

refusals = []
"""The stack of each operator that mixed devices. The guard goes on past its own errors, which hides them."""

_MOST_DEVICES = 8
_NOT_CALLERS = ("torch", __name__)


class Counts(NamedTuple):
    """What this process has done so far, in all of its threads."""

    kernels: int
    """Operators on the device. One that works on a list of tensors in one pass counts once."""
    waits: int
    """Times that the host waited for work that it had not seen end, or polled for a copy of a result."""
    communicators: int
    collectives: int
    pinned_bytes: int
    """Held now, by tensors or by torch's cache."""
    device_bytes: int
    """Held now, by torch's allocator or by NCCL."""
    bytes_to_pageable: int
    """Copied from a device to memory that is not pinned, which blocks the host."""


@functools.cache
def library():
    native = ctypes.CDLL("libcuda.so.1")
    native.imitation_counts.restype = ctypes.POINTER(ctypes.c_long)
    native.imitation_has_context.restype = ctypes.c_bool
    native.imitation_launch.restype = ctypes.c_bool
    native.imitation_set_capacity.restype = ctypes.c_long
    return native


def counts():
    return Counts(*library().imitation_counts()[: len(Counts._fields)])


def contexts():
    """Return the devices on which this process has a context. On a GPU, each takes hundreds of megabytes."""
    return [device for device in range(_MOST_DEVICES) if library().imitation_has_context(device)]


@contextlib.contextmanager
def waits():
    """Give a list that grows by the caller's `module.function` whenever this thread or autograd's waits."""
    places, thread = [], threading.get_ident()

    @ctypes.CFUNCTYPE(None)
    def note():
        if threading.get_ident() == thread or "autograd" in Path("/proc/thread-self/comm").read_text():
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
            places.append(next((name for name in names if not name.startswith(_NOT_CALLERS)), "torch"))

    library().imitation_listen_to_waits(note)
    try:
        yield places
    finally:
        library().imitation_listen_to_waits(None)


@contextlib.contextmanager
def device_memory(size):
    """Give each device this many bytes in all. An NCCL communicator takes 600 MiB of them."""
    before = library().imitation_set_capacity(ctypes.c_long(size))
    try:
        yield
    finally:
        library().imitation_set_capacity(ctypes.c_long(before))


@contextlib.contextmanager
def noise(share=1.0):
    """Flip last bits in this share of the matrix products, convolutions' gradients and unordered sums.

    No seed repeats the noise, and `torch.use_deterministic_algorithms` switches it off.
    """
    from tests.imitation import kernels

    before, kernels.noisy_share = kernels.noisy_share, share
    try:
        yield
    finally:
        kernels.noisy_share = before


def break_device(error=ECC_ERROR):
    """Make every later call of CUDA in this process fail with this `cudaError_t`."""
    library().imitation_break_device(error)


def fall_silent():
    """Answer no collective from now on, like a host that is cut off, or a killed or stopped rank."""
    library().imitation_fall_silent()
