"""Tells a difference between replicas that rounding explains from one that it does not."""

import functools
import hashlib
import math

import torch

from guard_agents.tensors.norms import plain_values
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.tensors.subclasses import leaves

SKETCH_LENGTH = 127
_ROWS_AT_ONCE = 8192
_FP32_EPSILON = torch.finfo(torch.float32).eps
_RARE_ROUNDINGS = 4
"""Replicas that have kept equal so far are allowed this many different roundings between two checks."""
_SHARE_OF_MOVEMENT = 1 / 16
"""An optimizer that works in half precision, as Muon does, may get this much of an update differently."""
_BULK = 16
"""Rounding touches many elements alike. The difference of this rank in size stands for those."""
_ABOVE_BULK = 32


@torch.no_grad()
def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Fold a tensor into a few sums, in float64 on the host, with a fixed random sign for each row.

    The difference of two sketches has about the norm of the tensors' difference, and shows a single changed
    element at its full size.
    """
    total = torch.zeros(SKETCH_LENGTH, dtype=torch.float64, device="cpu")
    for leaf in leaves(tensor):
        for block in plain_values(leaf).reshape(-1).split(SKETCH_LENGTH * _ROWS_AT_ONCE):
            values = block.to("cpu", torch.float64).nan_to_num(0.0, 0.0, 0.0)
            rows = torch.nn.functional.pad(values, (0, -len(values) % SKETCH_LENGTH)).view(-1, SKETCH_LENGTH)
            total += _signs()[: len(rows)] @ rows
    return total


def odd_ranks(sketches: dict[int, list[float]]) -> list[int]:
    """Return the ranks that lie far from a majority of the others, or none if there is no such majority."""
    table = torch.tensor(list(sketches.values()), dtype=torch.float64, device="cpu")
    distances = (table - table.median(0).values).norm(dim=1).tolist()
    odd = [rank for rank, distance in zip(sketches, distances, strict=True) if distance > max(distances) / 8]
    return odd if 2 * len(odd) < len(sketches) else []


class Drift:
    """How far one tensor's replicas have drifted apart by rounding, and how far they may by the next check.

    Replicas get the same averaged gradient, so their rounding errors add up but do not feed on each other.
    A `gap` is this rank's sketch less the mean of the others'.
    """

    def __init__(self) -> None:
        self._spots: torch.Tensor | None = None
        """A few elements as they were at the last check."""
        self._typical = 0.0
        self._largest = 0.0
        self._is_precise = False
        """Training has been seen to keep the replicas within the rounding of fp32."""

    @torch.no_grad()
    def explains(self, gap: torch.Tensor, tensor: torch.Tensor, step: int, agreed_at: int) -> bool:
        """Whether rounding in the steps since `agreed_at` can have made the gap this large."""
        values = plain_values(tensor)
        if not (values.is_floating_point() and values.numel()):
            return float(gap.abs().max()) < 0.25  # whole numbers are not rounded
        spots = _spots_of(tensor)
        if self._spots is not None and self._spots.shape == spots.shape:
            steps = max(1, step - agreed_at)
            movement = _root_mean_square(spots - self._spots.to(spots.device))
        else:  # after a resume, the drift may be as old as the run
            steps = max(1, step)
            movement = _root_mean_square(spots) if step else 0.0
        roundings = min(steps, _RARE_ROUNDINGS) if self._is_precise else steps
        error = math.sqrt(roundings) * max(_FP32_EPSILON, torch.finfo(values.dtype).eps)
        lowest, highest = torch.aminmax(values if values.element_size() > 1 else values.float())
        peak = max(-float(lowest), float(highest))
        peak = peak if math.isfinite(peak) else float(spots.abs().max())

        in_updates = _SHARE_OF_MOVEMENT * movement * math.sqrt(roundings / steps)
        # The errors of fp32 arithmetic may all lean one way, as when a constant is rounded differently.
        in_weights = max(error, steps * _FP32_EPSILON) * (_root_mean_square(spots) or peak)
        if _typical_element(gap, values.numel()) > self._typical + in_updates + in_weights:
            return False
        sizes = gap[: values.numel()].abs().sort(descending=True).values
        bulk = float(sizes[min(_BULK, (len(sizes) - 1) // 2)])
        return float(sizes[0]) <= self._largest + 2 * error * peak + _ABOVE_BULK * bulk

    @torch.no_grad()
    def accept(self, gap: torch.Tensor | None, tensor: torch.Tensor, *, trained: bool) -> None:
        """Take the state of a check that has passed as the start for the next. No gap means equal bits."""
        self._spots = _spots_of(tensor)
        if gap is not None:
            self._typical = max(self._typical, _typical_element(gap, plain_values(tensor).numel()))
            self._largest = max(self._largest, float(gap.abs().max()))
        is_slight = not self._typical or self._typical < 1024 * _FP32_EPSILON * _root_mean_square(self._spots)
        self._is_precise = trained and is_slight


def _spots_of(tensor: torch.Tensor) -> torch.Tensor:
    return spot_sample([tensor]).nan_to_num(0.0, 0.0, 0.0)


def _typical_element(gap: torch.Tensor, elements: int) -> float:
    """Estimate the root mean square of the elements' differences."""
    return float(gap.norm()) / math.sqrt(max(1, elements))


def _root_mean_square(values: torch.Tensor) -> float:
    return float(values.cpu().double().square().mean().sqrt())


@functools.cache
def _signs() -> torch.Tensor:
    stream = hashlib.shake_128(b"training-guard sketch").digest(_ROWS_AT_ONCE)
    return torch.tensor([1.0 if byte & 1 else -1.0 for byte in stream], dtype=torch.float64, device="cpu")
