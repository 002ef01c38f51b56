"""How far two runs of one step may differ through rounding alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from guard_agents.tensors.trees import tensors_in
from guard_agents.torch_internals.compiler import has_compiled_code
from guard_agents.torch_internals.dispatch import TorchDispatchMode

_LEAST_TOLERANCE = 64 * torch.finfo(torch.float32).eps
"""Sums are kept in fp32, and a long one in another order is off by many units in the last place."""
_LAST_PLACES = 4
"""A result in a coarser type may be off by this many units in its last place."""


class _PrecisionObserver(TorchDispatchMode):
    """Notes the coarsest floating-point type that any operation gives."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.epsilon = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for _, tensor in tensors_in(result):
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, _epsilon_of(tensor.dtype))
        return result


class RoundingTolerance:
    """Compares results of one step. A result is the loss, followed by the norm of each gradient."""

    def __init__(self, device: torch.device) -> None:
        # An accelerator may multiply fp32 as TF32, which has the precision of fp16.
        self._epsilon = _epsilon_of(torch.float32 if device.type == "cpu" else torch.float16)
        self._largest_size = 0.0

    def note_sizes(self, result: list[float]) -> None:
        """Remember how large results have been. Call it once for each check."""
        self._largest_size = max(self._largest_size, _size_of(result))

    @contextmanager
    def observing_precision(self) -> Iterator[None]:
        """Widen the tolerance to the coarsest type that the code inside computes in."""
        if has_compiled_code():  # observing it would run it eagerly
            self._epsilon = max(self._epsilon, _epsilon_of(torch.bfloat16))
            yield
            return
        observer = _PrecisionObserver()
        with observer:
            yield
        self._epsilon = max(self._epsilon, observer.epsilon)

    def misses_among(self, results: list[list[float]]) -> int:
        """Return how many distinct results there are beyond the first, rounding aside.

        A result that recurs counts once: rounding may tip a tie, as in a router, between two outcomes.
        """
        distinct: list[list[float]] = []
        for result in results:
            if not any(self._are_close(result, other) for other in distinct):
                distinct.append(result)
        return len(distinct) - 1

    def _are_close(self, one: list[float], other: list[float]) -> bool:
        if len(one) != len(other):
            return False
        # A loss or a gradient may be what is left when large terms cancel, and it keeps their errors. So
        # each number is measured against the whole result, and against how large that once was.
        size = min(_size_of(one), _size_of(other))
        size = math.sqrt(size * max(size, self._largest_size))
        tolerance = size * max(_LEAST_TOLERANCE, _LAST_PLACES * self._epsilon)
        return all(
            left == right or abs(left - right) <= tolerance or (math.isnan(left) and math.isnan(right))
            for left, right in zip(one, other, strict=True)
        )


def _size_of(result: list[float]) -> float:
    return math.hypot(*filter(math.isfinite, result))


def _epsilon_of(dtype: torch.dtype) -> float:
    """A type of one byte counts as bf16, in which the results of its products are kept."""
    return torch.finfo(dtype if dtype.itemsize > 1 else torch.bfloat16).eps
