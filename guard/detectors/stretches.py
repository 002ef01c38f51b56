"""Notices a loss that leaves its level from one step to the next, as it does where the data changes."""

from collections.abc import Sequence
from typing import NamedTuple

from guard.detectors.history import BLOCK, SMALL_LOSS
from guard.detectors.robust import median, noise

USUAL_STEPS = 20
LATEST_STEPS = 2 * BLOCK
_HIGH = 1.4
_LOW = 0.7
_LEAST_STEPS = 3
_SIGMAS = 4.0
_HAS_LEARNT = 0.8
_LIKE_UNTRAINED = 0.9
_FLAT = 0.97


class Departure(NamedTuple):
    """The latest losses all lie on one side of the usual level, and far from it."""

    steps: int
    """How many they are."""
    usual: float
    is_up: bool


def departure(losses: Sequence[float], untrained: float) -> Departure | None:
    """Judge the last `USUAL_STEPS + LATEST_STEPS` losses of a model that has learnt something."""
    if len(losses) < USUAL_STEPS + LATEST_STEPS or untrained < SMALL_LOSS:
        return None
    before = losses[:-LATEST_STEPS]
    usual = median(before)
    if not 0 < usual < _HAS_LEARNT * untrained or _LOW * usual <= losses[-1] <= _HIGH * usual:
        return None
    is_up = losses[-1] > usual
    margin = _SIGMAS * noise(before)
    steps = 0
    for loss in reversed(losses):
        is_far = is_high(loss, usual) if is_up else loss < _LOW * usual
        if not is_far or abs(loss - usual) <= margin:
            break
        steps += 1
    return Departure(steps, usual, is_up) if _LEAST_STEPS <= steps < LATEST_STEPS else None


def is_high(loss: float, usual: float) -> bool:
    return loss > _HIGH * usual


def is_like_untrained(losses: Sequence[float], untrained: float) -> bool:
    return median(losses) > _LIKE_UNTRAINED * untrained


def was_not_learnt(losses: Sequence[float], untrained: float) -> bool:
    """Tell whether a stretch's loss had stopped falling by its end, at about an untrained model's."""
    quarter = max(len(losses) // 4, 1)
    last = losses[-quarter:]
    before = losses[-2 * quarter : -quarter]
    return is_like_untrained(last, untrained) and median(last) > _FLAT * median(before)
