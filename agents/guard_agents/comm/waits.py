"""The one place where the training thread waits for its device, or for a collective of the guard's."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Listener = Callable[[float], None]
"""Gets the seconds that the present wait has lasted. What it raises ends the wait."""

_LISTEN_EVERY = timedelta(milliseconds=50)
_SHARE_SLEPT = 0.001
"""Each pause is this share of the wait so far, which bounds how late its end is noticed."""
_LONGEST_PAUSE_SECONDS = 0.005


class Waiter:
    """Waits by polling, so that Python's signal handlers run and a lost peer can end the wait.

    NCCL raises nothing when a peer is gone. Its stream stays stuck, and a plain read from the device then
    spins in native code for good.
    """

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._reason_to_give_up: str | None = None
        self.device_waits = 0
        """How often the host has waited for an accelerator here."""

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

    def read(self, vector: torch.Tensor) -> list[float]:
        """Return the values of a vector, once the work that is queued before it has ended."""
        if vector.is_cuda:
            on_host = vector.to("cpu", non_blocking=True)  # into pinned memory
            self.for_device(vector.device)
            return on_host.tolist()
        return vector.tolist()

    def for_device(self, device: torch.device) -> None:
        """Wait for all that is queued on the current stream of a CUDA device."""
        self.device_waits += 1
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(device))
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
