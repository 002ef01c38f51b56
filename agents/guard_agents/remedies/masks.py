"""Which weights magnitude pruning keeps."""

import math
from collections.abc import Callable, Iterable

import torch

from guard.config import PruningConfig


def scheduled_sparsity(schedule: PruningConfig, step: int) -> float:
    """Polynomial in the step, and constant between mask updates."""
    if step < schedule.begin_step:
        return 0.0
    if step >= schedule.end_step:
        return schedule.final_sparsity
    elapsed = (step - schedule.begin_step) // schedule.frequency * schedule.frequency
    remaining: float = (1 - elapsed / (schedule.end_step - schedule.begin_step)) ** schedule.power
    return schedule.final_sparsity - (schedule.final_sparsity - schedule.initial_sparsity) * remaining


def scores(weight: torch.Tensor, structure: str, live_channels: bool, *, lamp: bool = False) -> torch.Tensor:
    """One row per output channel and one score per unit that can be pruned; inf for one that must stay."""
    rows = weight.detach().float().abs().reshape(len(weight) if weight.dim() > 1 else 1, -1)
    if structure == "channel":
        rows = rows.mean(1).reshape(1, -1)
    if lamp:
        rows = _lamp_scores(rows)
    if structure == "2:4":
        fours = rows.reshape(-1, 4)
        rows = fours.scatter(1, fours.topk(2).indices, math.inf).reshape(rows.shape)
    return rows.scatter(1, rows.argmax(1, keepdim=True), math.inf) if live_channels else rows


def _lamp_scores(magnitudes: torch.Tensor) -> torch.Tensor:
    """Return each square as a share of those that are at least as large, which is layer-adaptive pruning.

    The order within the layer stays. Its largest score is 1 whatever its scale, so no layer is emptied.
    """
    squares, order = magnitudes.flatten().square().sort(descending=True, stable=True)
    # A GPU's running sums differ from run to run, and every rank has to make the same mask.
    sums = squares.cpu().double().cumsum(0).float().to(squares.device)
    shares = (squares / sums).nan_to_num(0.0)
    return torch.empty_like(shares).scatter_(0, order, shares).view_as(magnitudes)


def mask_without(count: int, unit_scores: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """True for the weights that stay when the `count` lowest units go."""
    flat = unit_scores.flatten()
    keep = torch.ones_like(flat, dtype=torch.bool)
    keep[flat.argsort(stable=True)[:count]] = False
    keep |= flat.isinf()
    return keep.repeat_interleave(weight.numel() // len(keep)).reshape(weight.shape)


def global_threshold(all_scores: Callable[[], Iterable[torch.Tensor]], sparsity: float) -> float:
    """The score at or below which that share of all units lies. Only one layer is in memory at a time."""
    prefix, wanted = 0, None
    for shift in (16, 0):  # a radix select: the bits of non-negative floats sort as the floats do
        counts = torch.zeros(2**16, dtype=torch.int64, device="cpu")
        for layer in all_scores():
            bits = layer.flatten().view(torch.int32).long()
            digits = bits >> 16 if shift else bits[bits >> 16 == prefix] & 0xFFFF
            counts += digits.bincount(minlength=2**16).cpu()
        wanted = round(sparsity * int(counts.sum())) if wanted is None else wanted
        if wanted == 0:
            return -1.0
        totals = counts.cumsum(0)
        digit = int(torch.searchsorted(totals, wanted))
        wanted -= int(totals[digit] - counts[digit])
        prefix = prefix << 16 | digit
    return float(torch.tensor(prefix, dtype=torch.int32, device="cpu").view(torch.float32))


def empty_channels(mask: torch.Tensor) -> int:
    return int((~mask.reshape(len(mask), -1).bool().any(1)).sum()) if mask.dim() > 1 and len(mask) else 0


def with_live_channels(mask: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A mask as sparse as this one if it can be, in which each empty channel has its largest weight back."""
    kept = mask.bool().reshape(len(mask), -1)
    magnitude = weight.detach().float().abs().reshape(kept.shape)
    ranking = torch.where(kept, magnitude + magnitude.max(), magnitude)
    return mask_without(int((~kept).sum()), scores(ranking, "unstructured", live_channels=True), weight)
