"""Statistics that a few wild values do not move."""

from collections.abc import Sequence

# The 80th percentile of |a - 2b + c| for three independent standard normal values.
_CURVATURE_PER_SIGMA = 1.2816 * 6**0.5


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * len(values))]


def noise(values: Sequence[float]) -> float:
    """The standard deviation from one point to the next.

    Second differences ignore a trend. Their 80th percentile, unlike their median, counts hard batches as
    noise once they are frequent enough to carry a window's median.
    """
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    return quantile(bends, 0.8) / _CURVATURE_PER_SIGMA if bends else 0.0
