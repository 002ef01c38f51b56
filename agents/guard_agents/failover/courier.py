"""Takes a rank's state to its store with no wait for the GPU on the training thread."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from guard.runs.copies import Label
from guard_agents.failover.capture_mode import can_spare_captures, spare_captures
from guard_agents.failover.model_copy import Block
from guard_agents.failover.state_parts import Own

_POLL_SECONDS = 0.0005


class Contents(NamedTuple):
    """What is handed over."""

    label: Label
    """Its `replica` is the digest that the model had then."""
    own: Own
    model: tuple[bytes, Block] | None = None
    """What was packed, and the block with its tensors."""


Unwrap = Callable[[], Contents]
"""It waits for the copies from the device. Any thread may call it, and more than once."""


@dataclass
class Parcel:
    """The state at one boundary."""

    unwrap: Unwrap
    contents: Contents | None = None
    """None until those have arrived."""


class Courier:
    """On CUDA it only queues copies to pinned memory, and a thread sends them on once they have arrived.

    That is at the start of the step, so a rank that dies in it has handed over as it does on a CPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        """Before and after the device's work for the latest parcel. None exist if no thread is used."""
        if device.type == "cuda" and can_spare_captures():
            self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._device_seconds = 0.0

    @property
    def is_on_its_way(self) -> bool:
        """Whether `finish` would have to wait."""
        return self._thread is not None and self._thread.is_alive()

    def pack(self, capture: Callable[[], Unwrap]) -> Parcel:
        """Have `capture` queue its copies from the device. Call `finish` first."""
        if self._events:
            self._events[0].record(torch.cuda.current_stream(self._device))
        parcel = Parcel(capture())
        if self._events:
            self._events[1].record(torch.cuda.current_stream(self._device))
        else:
            parcel.contents = parcel.unwrap()
        return parcel

    def send(self, parcel: Parcel, deliver: Callable[[Contents], None]) -> None:
        """Deliver the parcel that was packed last, now or once its contents have arrived."""
        if parcel.contents is not None:
            deliver(parcel.contents)
            return
        self._thread = threading.Thread(
            target=self._follow, args=[parcel, deliver], name="guard-handover", daemon=True
        )
        self._thread.start()

    def finish(self) -> float:
        """Wait for the last delivery and raise its error. Returns the seconds that it took of the device."""
        if self._thread is None:
            return 0.0
        self._thread.join()
        self._thread = None
        if self._error is not None:
            raise self._error
        return self._device_seconds

    def _follow(self, parcel: Parcel, deliver: Callable[[Contents], None]) -> None:
        try:
            torch.cuda.set_device(self._device)  # a new thread starts on device 0
            spare_captures()
            began, ended = self._events
            while not ended.query():
                time.sleep(_POLL_SECONDS)
            self._device_seconds = began.elapsed_time(ended) / 1000
            parcel.contents = parcel.unwrap()
            deliver(parcel.contents)
        except Exception as error:  # `finish` raises it on the training thread, behind the barrier
            self._error = error
