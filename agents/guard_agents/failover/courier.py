"""Hands over a rank's own state with no wait for the GPU on the training thread."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from guard.runs.copies import Label
from guard_agents.failover.capture_mode import can_spare_captures, spare_captures
from guard_agents.failover.state_parts import Own, StateParts

_POLL_SECONDS = 0.0005


class Contents(NamedTuple):
    """What is handed over."""

    label: Label
    """Its `replica` is the digest that the model had then."""
    own: Own


@dataclass
class Parcel:
    """The state at one boundary."""

    unwrap: Callable[[], Contents]
    """It waits for the copies from the device."""
    contents: Contents | None = None
    """None until those have arrived."""


class Courier:
    """On CUDA it only queues copies to pinned memory, and a thread sends them on once they have arrived.

    That is at the start of the step, so a rank that dies in it has handed over as it does on a CPU.
    """

    def __init__(
        self, parts: StateParts, device: torch.device, deliver: Callable[[Label, Own], None]
    ) -> None:
        self._parts = parts
        self._device = device
        self._deliver = deliver
        self._events: list[torch.cuda.Event] = []
        """Before and after the device's work for the latest parcel. None exist if no thread is used."""
        if device.type == "cuda" and can_spare_captures():
            self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._device_seconds = 0.0

    def pack(self, label: Label) -> Parcel:
        """Capture the state as it is now, and the model's digest for its label. Call `finish` first."""
        if self._events:
            self._events[0].record(torch.cuda.current_stream(self._device))
        digest, own = self._parts.queue_handover()
        parcel = Parcel(lambda: Contents(label._replace(replica=digest()), own()))
        if self._events:
            self._events[1].record(torch.cuda.current_stream(self._device))
        else:
            parcel.contents = parcel.unwrap()
        return parcel

    def send(self, parcel: Parcel) -> None:
        """Deliver the parcel that was packed last, now or once its contents have arrived."""
        if parcel.contents is not None:
            self._deliver(*parcel.contents)
            return
        self._thread = threading.Thread(
            target=self._follow, args=[parcel], name="guard-handover", daemon=True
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

    def _follow(self, parcel: Parcel) -> None:
        try:
            torch.cuda.set_device(self._device)  # a new thread starts on device 0
            spare_captures()
            began, ended = self._events
            while not ended.query():
                time.sleep(_POLL_SECONDS)
            self._device_seconds = began.elapsed_time(ended) / 1000
            parcel.contents = parcel.unwrap()
            self._deliver(*parcel.contents)
        except Exception as error:  # `finish` raises it on the training thread, behind the barrier
            self._error = error
