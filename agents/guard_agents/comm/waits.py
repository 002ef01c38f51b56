"""The one place where the training thread waits for its device, or for a collective of the guard's."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

Listener = Callable[[float], None]
"""Gets the seconds that the present wait has lasted. What it raises ends the wait."""

_LISTEN_EVERY = timedelta(milliseconds=50)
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
    """Waits by polling, so that Python's signal handlers run and a lost peer can end the wait.

    NCCL raises nothing when a peer is gone. Its stream stays stuck, and a plain read from the device then
    spins in native code for good.
    """

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._reason_to_give_up: str | None = None
        self.device_waits = 0
        """How many waits for a device have begun, by which another thread tells a long one from many."""

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Call `listener` on the waiting thread, every 50 ms of each wait inside this block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def give_up(self, reason: str) -> None:
        """Make the present wait, and each later one that lasts, raise as gloo does for a lost peer.

        Any thread or signal handler may call this. The collective itself stays stuck.
        """
        self._reason_to_give_up = reason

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
        listened = began
        while not event.query():
            now = time.monotonic()
            if now - listened >= _LISTEN_EVERY.total_seconds():
                listened = now
                self._listen(now - began)
            time.sleep(min((now - began) * _SHARE_SLEPT, _LONGEST_PAUSE_SECONDS))

    def for_collective(self, work: Any) -> None:
        """Wait for a collective on gloo, and raise its error. A send or a receive cannot be polled."""
        began = time.monotonic()
        while not _ends_soon(work):
            self._listen(time.monotonic() - began)

    def _listen(self, seconds: float) -> None:
        for listener in tuple(self._listeners):
            listener(seconds)
        if self._reason_to_give_up is not None:
            raise dist.DistNetworkError(self._reason_to_give_up)


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(_LISTEN_EVERY)
    except RuntimeError:  # either the time is up, which leaves the collective running, or it has failed
        if not work.is_completed():
            return False
    else:
        return True
    work.wait()
    return True
