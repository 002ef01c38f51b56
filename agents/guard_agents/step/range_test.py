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


class RangeTest:
    """Follows the rate. Every rank feeds it the same numbers."""

    def __init__(self) -> None:
        self._first_rate = 0.0
        self._last_rate = 0.0
        self._ratio = 1.0
        self._steps_since_start = 0
        self._began_at_the_start = False
        self._held_alarm: Alarm | None = None

    @property
    def is_running(self) -> bool:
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
            if held is None and alarm is not None and alarm.kind in (Kind.DIVERGENCE, Kind.DEAD_RUN):
                self._held_alarm = alarm
            return None
        self.drop_alarm()
        return alarm if held is None else replace(held, step=step)

    def drop_alarm(self) -> None:
        """Forget the alarm that is held, as after a rollback."""
        self._held_alarm = None
