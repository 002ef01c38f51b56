"""Recognises a learning-rate range test, which raises the rate until the loss diverges, on purpose."""

import math
from dataclasses import replace

from guard.detectors import Alarm
from guard.records import Kind

_LEAST_RANGE = 300
"""No schedule for real training multiplies its rate by a constant until it is this many times the first."""
_LEAST_STEPS = 4
_RATIO_TOLERANCE = 1e-3
_LEAST_RATIO = 1.002
"""A slower ramp takes over 1,000 steps for each power of ten, and may be a linear one."""
_FIRST_STEPS = 3
"""A test may train at its first rate twice, and its factor only shows in the step after."""
_STILL_HIGH = 0.5
_LONGEST_LINEAR_TEST = 300
"""A warm-up looks the same, so its cure waits this long at worst."""


class RangeTest:
    """Follows the rate. Every rank feeds it the same numbers."""

    def __init__(self, *, may_be_linear: bool) -> None:
        """Without `may_be_linear`, a rate that grows by a constant amount is a warm-up."""
        self._may_be_linear = may_be_linear
        self._increment = 0.0
        self._equal_increments = 0
        self._first_rate = 0.0
        self._last_rate = 0.0
        self._ratio = 1.0
        self._steps_since_start = 0
        self._began_at_the_start = False
        self._held_alarm: Alarm | None = None

    @property
    def is_running(self) -> bool:
        """Whether the rate is on a ramp, of which only the end will show if it is a test or a warm-up."""
        return self._is_geometric or self._is_linear

    @property
    def held_since(self) -> int | None:
        """The onset of the alarm that waits for the end of the ramp."""
        return None if self._held_alarm is None else self._held_alarm.onset

    @property
    def _is_linear(self) -> bool:
        began_at_the_start = self._steps_since_start - self._equal_increments <= _FIRST_STEPS
        is_short = _LEAST_STEPS <= self._equal_increments <= _LONGEST_LINEAR_TEST
        return self._may_be_linear and began_at_the_start and is_short

    @property
    def _is_geometric(self) -> bool:
        """A ramp that begins in the middle of training may be a mistake, and so has to go further."""
        if self.has_begun and self._began_at_the_start and self._ratio > _LEAST_RATIO:
            return True
        return self._last_rate > _LEAST_RANGE * self._first_rate > 0

    @property
    def has_begun(self) -> bool:
        """Whether the rate has grown by one factor for more steps than chance could explain."""
        return self._last_rate > self._ratio**_LEAST_STEPS * self._first_rate > 0 and self._ratio > 1

    def observe(self, rate: float | None, *, starts_anew: bool) -> None:
        """Take in the rate of a step. `starts_anew` says that the script has put other weights in place."""
        if not rate or rate < 0:
            return
        self._steps_since_start = 1 if starts_anew else self._steps_since_start + 1
        ratio = rate / self._last_rate if self._last_rate else 1.0
        growth = math.log(ratio)
        if growth <= 0 or not math.isclose(growth, math.log(self._ratio), rel_tol=_RATIO_TOLERANCE):
            self._first_rate = rate
            self._began_at_the_start = self._steps_since_start <= _FIRST_STEPS
        increment = rate - self._last_rate
        is_equal = increment > 0 and math.isclose(increment, self._increment, rel_tol=_RATIO_TOLERANCE)
        self._equal_increments = self._equal_increments + 1 if is_equal else 0
        self._increment = increment
        if starts_anew or ratio < _STILL_HIGH:
            self.drop_alarm()
        self._ratio = ratio
        self._last_rate = rate

    def screen(self, step: int, alarm: Alarm | None) -> Alarm | None:
        """Return the alarm to answer in this step.

        One is held while the rate grows. If training then goes on near the top, the ramp was a warm-up.
        """
        held = self._held_alarm
        if self.is_running:
            if alarm is not None and alarm.kind in (Kind.DIVERGENCE, Kind.DEAD_RUN):
                self._held_alarm = held or alarm
                return None
            # Most linear ramps are warm-ups, whose other alarms must not be lost.
            return None if self._is_geometric else alarm
        self.drop_alarm()
        return alarm if held is None else replace(held, step=step)

    def drop_alarm(self) -> None:
        """Forget the alarm that is held, as after a rollback."""
        self._held_alarm = None
