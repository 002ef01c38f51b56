"""Brings all the numbers that a step has left on the device to the host, with one wait."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from guard_agents.comm.waits import Waiter
from guard_agents.tensors.shards import local


class Reads:
    """A queue of values that somebody wants to know, but not before the step's end."""

    def __init__(self, waiter: Waiter) -> None:
        self._waiter = waiter
        self._queue: list[tuple[Callable[..., None], Sequence[Sequence[Any]]]] = []

    def later(self, on_read: Callable[..., None], *groups: Sequence[Any]) -> None:
        """Have `finish` call `on_read` with one list of floats for each group of numbers and vectors."""
        self._queue.append((on_read, groups))

    def finish(self) -> None:
        """Read what is queued, and make the calls in the order in which they were asked for."""
        queue = self._queue
        if not queue:
            return
        self._queue = []
        remote = [
            value
            for _, groups in queue
            for group in groups
            for value in group
            if isinstance(value, torch.Tensor) and not value.is_cpu
        ]
        numbers = iter(self._read(remote) if remote else ())
        for on_read, groups in queue:
            on_read(*[_floats(group, numbers) for group in groups])

    def _read(self, tensors: list[torch.Tensor]) -> list[float]:
        device = tensors[0].device
        wide = torch.float32 if device.type == "mps" else torch.float64
        parts = [local(tensor.detach()).reshape(-1).to(device, wide) for tensor in tensors]
        return self._waiter.fetch(torch.cat(parts)).result().tolist()


def _floats(group: Sequence[Any], remote_numbers: Iterator[float]) -> list[float]:
    floats: list[float] = []
    for value in group:
        if not isinstance(value, torch.Tensor):
            floats.append(float(value))
            continue
        values = local(value)
        if not values.is_cpu:
            floats += islice(remote_numbers, values.numel())
        elif values.numel() == 1:
            floats.append(float(values.item().real))
        elif values.numel():
            floats += values.tolist()
    return floats
