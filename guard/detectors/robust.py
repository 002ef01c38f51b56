"""Statistics that a few wild values do not move."""

from collections.abc import Sequence

# The 80th percentile of |a - 2b + c| for three independent standard normal values.
_CURVATURE_PER_SIGMA = 1.2816 * 6**0.5


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * len(values))]


def noise(values: Sequence[float], lag: int = 1) -> float:
    """The standard deviation between points that are `lag` apart.

    Second differences ignore a trend. Their 80th percentile, unlike their median, counts hard batches as
    noise once they are frequent enough to carry a window's median.
    """
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[lag:], values[2 * lag :], strict=False)]
    return quantile(bends, 0.8) / _CURVATURE_PER_SIGMA if bends else 0.0


def swing(values: Sequence[float]) -> float:
    """The noise, up to doubled where the loss moves in waves, as it does on unshuffled data."""
    jitter = noise(values)
    waves = [noise(values, lag) for lag in (5, 10) if len(values) >= 6 * lag]
    return min(max([jitter, *waves]), 2 * jitter)
