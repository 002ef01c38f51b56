"""Times a rank's own work on its accelerator, whose queue the host runs ahead of."""

import time

import torch


class DeviceClock:
    """From the start of a step to the point where the rank begins to wait for the others."""

    def __init__(self, device: torch.device, *, uses_events: bool) -> None:
        # Freeing a `torch.Event` opens a context on the thread's current device, which may be another's.
        self._module = torch.get_device_module(device)
        self._events = [self._module.Event(enable_timing=True) for _ in range(2)] if uses_events else []
        self._device = device
        self._began = 0.0
        self._ended: float | None = None

    def start(self) -> None:
        self._began, self._ended = time.monotonic(), None
        if self._events:
            self._events[0].record(self._module.current_stream(self._device))

    def stop(self) -> None:
        """It may be called from autograd's thread, and again for a later backward pass."""
        if self._events:
            self._events[1].record(self._module.current_stream(self._device))
        self._ended = time.monotonic()

    def is_behind(self) -> bool:
        """From any thread: the host has queued all of the rank's own work, and the device is still at it."""
        return bool(self._events) and self._ended is not None and not self._events[1].query()

    def seconds(self) -> float:
        """After the step's read from the device. With no `stop`, the whole step."""
        if self._ended is None:
            return time.monotonic() - self._began
        if self._events and self._events[1].query():
            return float(self._events[0].elapsed_time(self._events[1])) / 1000
        return self._ended - self._began
