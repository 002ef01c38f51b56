"""The one place where the training thread waits for its device, or for a collective of the guard's."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch

_POLL_EVERY = timedelta(milliseconds=50)
_SHARE_SLEPT = 0.001
"""Each pause is this share of the wait so far, which bounds how late its end is noticed."""
_LONGEST_PAUSE_SECONDS = 0.005


class Fetch:
    """A copy of a tensor that is on its way to the host."""

    def __init__(self, tensor: torch.Tensor, wait: Callable[[], None] | None = None) -> None:
        self._tensor = tensor
        self._wait = wait

    def result(self) -> torch.Tensor:
        """Return the copy, and wait for it if it has not arrived."""
        if self._wait is not None:
            self._wait()
            self._wait = None
        if not self._tensor.is_cpu:  # a device without pinned memory
            self._tensor = self._tensor.cpu()
        return self._tensor


class Waiter:
    """Waits by polling, so that Python's signal handlers still run.

    NCCL raises nothing when a peer is gone. Its stream stays stuck, and a plain read from the device then
    spins in native code for good.
    """

    def __init__(self) -> None:
        self.device_waits = 0
        """How many waits for a device have begun, by which another thread tells a long one from many."""

    def fetch(self, tensor: torch.Tensor) -> Fetch:
        """Queue a copy to pinned memory, with no wait. Only a CUDA tensor may be written to afterwards."""
        if not tensor.is_cuda:
            return Fetch(tensor)
        on_host = tensor.to("cpu", non_blocking=True)
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(tensor.device))
        return Fetch(on_host, partial(self.for_device, event))

    def for_device(self, event: torch.cuda.Event) -> None:
        """Wait until the device has passed an event."""
        self.device_waits += 1
        began = time.monotonic()
        while not event.query():
            time.sleep(min((time.monotonic() - began) * _SHARE_SLEPT, _LONGEST_PAUSE_SECONDS))

    def for_collective(self, work: Any) -> None:
        """Wait for a collective on gloo, and raise its error. A send or a receive cannot be polled."""
        while not _ends_soon(work):
            pass


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(_POLL_EVERY)
    except RuntimeError:  # either the time is up, which leaves the collective running, or it has failed
        if not work.is_completed():
            return False
    else:
        return True
    work.wait()
    return True
