"""Recognises a learning-rate range test, which raises the rate until the loss diverges, on purpose."""

import math

_LEAST_RANGE = 300
"""No schedule for real training multiplies its rate by a constant until it is this many times the first."""
_LEAST_STEPS = 4
_RATIO_TOLERANCE = 1e-3


class RangeTest:
    """Follows the rate. Every rank feeds it the same numbers."""

    def __init__(self) -> None:
        self._first_rate = 0.0
        self._last_rate = 0.0
        self._ratio = 1.0

    @property
    def is_running(self) -> bool:
        return self._last_rate > _LEAST_RANGE * self._first_rate > 0

    @property
    def has_begun(self) -> bool:
        """Whether the rate has grown by one factor for more steps than chance could explain."""
        return self._last_rate > self._ratio**_LEAST_STEPS * self._first_rate > 0 and self._ratio > 1

    def observe(self, rate: float | None) -> None:
        if not rate or rate < 0:
            return
        ratio = rate / self._last_rate if self._last_rate else 1.0
        growth = math.log(ratio)
        if growth <= 0 or not math.isclose(growth, math.log(self._ratio), rel_tol=_RATIO_TOLERANCE):
            self._first_rate = rate
        self._ratio = ratio
        self._last_rate = rate
