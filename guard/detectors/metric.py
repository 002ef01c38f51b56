"""Judges a scalar that says how well a run does, such as a reward. It may be noisy, sparse or negative."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from guard.detectors.horizons import HISTORY_POINTS
from guard.detectors.signals import Alarm
from guard.detectors.state import Stateful
from guard.records import Kind
from guard.text.messages import NO_ACTION, compose

SHARE_OF_GAIN = 0.5
SHARE_OF_BEST = 0.25
WAVE_HEIGHTS = 6.0
STANDARD_ERRORS = 5.0
WAIT_STEPS, WARNING_WAIT_STEPS, LONGEST_WAIT_STEPS = 60, 20, 1000
EXPLORATION_STEPS = 30
"""A policy often gets worse before it gets better, so a fall that begins this early is only warned of."""
ENTROPY_LEFT = 0.1
_FEWEST_POINTS, _RECENT_POINTS, _WAVE_POINTS = 5, 10, 30
_MOST_CORRELATION = 0.95
_LARGEST = 1e100  # keeps sums of squares finite


class _Level(NamedTuple):
    mean: float
    deviation: float
    correlation: float
    """Of each point with the next, as in a running mean of returns."""
    points: int

    def error(self, least_deviation: float = 0.0) -> float:
        independent = self.points * (1 - self.correlation) / (1 + self.correlation)
        return max(self.deviation, least_deviation) / math.sqrt(max(independent, 1.0))

    @property
    def assured(self) -> float:
        return self.mean - 2 * self.error()


def _mean(values: Sequence[float]) -> float:
    """Not the median, which is zero for a sparse reward however well the run does."""
    return sum(values) / len(values)


def _level(values: Sequence[float]) -> _Level:
    mean = _mean(values)
    offsets = [value - mean for value in values]
    squares = sum(offset * offset for offset in offsets)
    correlation = sum(a * b for a, b in pairwise(offsets)) / squares if squares else 0.0
    deviation = math.sqrt(squares / max(len(values) - 1, 1))
    correlation += (1 + 4 * correlation) / len(values)  # a short stretch shows less than there is
    return _Level(mean, deviation, min(max(correlation, 0.0), _MOST_CORRELATION), len(values))


def _variance_at(lag: int, values: Sequence[float]) -> float:
    """Of points that are `lag` apart, whatever the trend."""
    return _level([b - a for a, b in zip(values, values[lag:], strict=False)]).deviation ** 2 / 2


def _wave_height(values: Sequence[float]) -> float:
    """The standard deviation of slow ups and downs, for which a stretch may be too short to show many."""
    if len(values) < 2 * _RECENT_POINTS:
        return 0.0
    later = values[len(values) // 3 :]
    jitter, drift = _variance_at(1, later), _variance_at(_FEWEST_POINTS, later)
    walk = 4 * drift if drift > 2 * jitter else 0.0  # a running mean wanders as a random walk does
    means = [_mean(values[end - _RECENT_POINTS : end]) for end in range(_RECENT_POINTS, len(values) + 1)]
    pairs = zip(means, means[min(len(means) // 2, _WAVE_POINTS) :], strict=False)
    downs = _mean([max(before - after, 0.0) ** 2 for before, after in pairs])  # learning makes only ups
    return math.sqrt(max(downs - jitter / _RECENT_POINTS, walk))


@dataclass
class MetricCollapse(Stateful):
    """Alarms when a metric has lost much of the best level that it held, beyond doubt and for long."""

    sign: int = 1
    """-1 where lower is better. All levels are kept with this sign."""
    least_wait: int = WAIT_STEPS
    onset: int | None = None
    """Of the fall that is being watched."""
    calm_at: int = 0
    """The latest step before which the metric was near its best. No alarm blames an earlier one."""
    rate_has_risen: bool = False
    """The learning rate has more than doubled since the metric was at its best."""
    _steps: list[int] = field(default_factory=list)
    _values: list[float] = field(default_factory=list)
    _count: int = 0
    _first_step: int = 0
    _judged_at: int = 0
    _start: float = 0.0
    _best: list[float] = field(default_factory=list)
    _rate_at_best: float = 0.0
    _last_rate: float = 0.0
    _waves: float = 0.0
    _bottom: float = 0.0
    _fell_at: int = 0
    _points_down: int = 0
    _longest_dip: int = 0

    def observe(self, name: str, step: int, value: float, rate: float) -> Alarm | None:
        if not self._count:
            self._first_step = self._judged_at = self.calm_at = step
            self.rate_has_risen = False
        if self._best and rate > 2 * max(self._last_rate, self._rate_at_best) and self._last_rate > 0:
            self._start_from_jump()
        self._last_rate = rate
        self._count += 1
        self._points_down += 1
        self._steps.append(step)
        self._values.append(max(-_LARGEST, min(self.sign * value, _LARGEST)))
        if self._count <= _RECENT_POINTS:
            self._start = _mean(self._values)
        if self._count < _FEWEST_POINTS or step - self._judged_at < _FEWEST_POINTS:
            return None
        self._judged_at = step
        del self._steps[:-HISTORY_POINTS], self._values[:-HISTORY_POINTS]
        if self.onset is None:
            self._watch(step, rate)
            return None
        self.rate_has_risen |= rate > 2 * self._rate_at_best > 0
        return self._judge(name, step, self.onset)

    @property
    def clear_onset(self) -> int | None:
        """Of a fall that is more than noise, and only has yet to last."""
        return self.onset if self.onset is not None and self._is_beyond_doubt(self._low()) else None

    def _start_from_jump(self) -> None:
        """A jump of the rate explains only what follows it, so the level before it is the one to hold."""
        before = _level(self._values[-_RECENT_POINTS:])
        if before.mean < self._best_level.mean - self._margin / 4 and before.mean > self._start:
            self._best = list(before)
            self._rate_at_best = self._last_rate
            self._values = self._values[-_RECENT_POINTS:]
            self._steps = self._steps[-_RECENT_POINTS:]
            self.calm_at = max(self.calm_at, self._steps[0])
            self._longest_dip = 0
            self.onset = None

    def _watch(self, step: int, rate: float) -> None:
        steps, values = self._steps, self._values
        held = _level(values[-max(_RECENT_POINTS, self._count // 3) :])
        # The first few points are replaced as more come, lest a lucky start pass for the run's level.
        is_early = self._count <= 2 * _RECENT_POINTS and self._best and self._is_within_margin(values[-3:])
        if is_early or not self._best or held.assured > self._best_level.assured:
            self._best, self._rate_at_best = list(held), rate
        best, margin = self._best_level, self._margin
        points = max(3, sum(each > step - WAIT_STEPS for each in steps[-_RECENT_POINTS:]))
        recent = _mean(values[-points:])
        if recent < best.mean - margin:
            self.onset, self._fell_at, self._points_down = self.calm_at, step, points // 2
            before = max(bisect(steps, self.calm_at) + points - 1, len(values) - 2 * _WAVE_POINTS)
            self._waves, self._bottom = _wave_height(values[:before]), best.mean
        elif recent >= best.mean - margin / 4:
            self.calm_at = max(self.calm_at, steps[-points])
        else:  # a run that settles a little lower must still get healthy checkpoints
            self.calm_at = max(self.calm_at, min(step - LONGEST_WAIT_STEPS, steps[-points]))

    def _judge(self, name: str, step: int, onset: int) -> Alarm | None:
        best, low, lasted = self._best_level, self._low(), step - self._fell_at
        if low.mean >= best.mean - self._margin:
            self.onset, self.rate_has_risen = None, False
            self._longest_dip = max(self._longest_dip, lasted)
            return None
        if low.points >= _RECENT_POINTS:
            self._bottom = min(self._bottom, low.mean)
        # A run that took long to get here, or has come back from long dips, is given longer.
        patience = max((self._fell_at - self._first_step) // 4, 2 * self._longest_dip)
        wait = max(self.least_wait, min(patience, LONGEST_WAIT_STEPS))
        if lasted < wait or self._is_recovering(low) or not self._is_beyond_doubt(low):
            return None
        message = (
            f"`{name}` {'fell' if self.sign > 0 else 'rose'} from {self.sign * best.mean:.3g} "
            f"to {self.sign * low.mean:.3g} after step {onset}, and has not come back"
        )
        had_a_level = onset - self._first_step >= EXPLORATION_STEPS
        fresh = MetricCollapse(self.sign, self.least_wait, None, onset, self.rate_has_risen)
        self.load_state_dict(fresh.state_dict())
        return Alarm(
            Kind.METRIC_COLLAPSE, step, onset, best.mean - low.mean if had_a_level else None, message
        )

    @property
    def _best_level(self) -> _Level:
        return _Level(*self._best)  # type: ignore[arg-type]

    @property
    def _margin(self) -> float:
        best = self._best_level
        return max(SHARE_OF_GAIN * (best.mean - self._start), SHARE_OF_BEST * abs(best.mean))

    def _is_within_margin(self, values: Sequence[float]) -> bool:
        return _mean(values) >= self._best_level.mean - self._margin

    def _low(self) -> _Level:
        """The later half of the fall."""
        return _level(self._values[-max(3, self._points_down // 2) :])

    def _is_beyond_doubt(self, low: _Level) -> bool:
        """A stretch without a sparse reward has no spread of its own, so it is given the other's."""
        best = self._best_level
        error = math.hypot(best.error(), low.error(best.deviation))
        doubt = max(STANDARD_ERRORS * error, WAVE_HEIGHTS * self._waves)
        return self._points_down >= _FEWEST_POINTS and best.mean - low.mean > doubt

    def _is_recovering(self, low: _Level) -> bool:
        """It has made up half of the fall, or is climbing."""
        best, earlier = (
            self._best_level.mean,
            _mean(self._values[-2 * low.points : -low.points] or [low.mean]),
        )
        is_climbing = low.mean - earlier > max((best - earlier) / 10, 2 * low.error())
        return is_climbing or low.mean > (best + self._bottom) / 2


@dataclass
class EntropyCollapse(Stateful):
    """Alarms, once, when a policy has kept little of the entropy that it began with."""

    _values: list[float] = field(default_factory=list)
    _start: float | None = None
    _last_high: int = 0
    _is_reported: bool = False

    def observe(self, name: str, step: int, value: float, rate: float) -> Alarm | None:
        self._values = [*self._values[1 - _RECENT_POINTS :], value]
        if self._start is None or value > self._start / 2:
            self._last_high = step
        if self._start is None or len(self._values) <= _FEWEST_POINTS:
            self._start = max(self._values)
        level = _mean(self._values)
        if self._is_reported or not 0 <= level < ENTROPY_LEFT * self._start:
            return None
        self._is_reported = True
        message = compose(
            f"`{name}` fell from {self._start:.3g} to {level:.3g}, so the policy hardly explores any more",
            action=NO_ACTION,
            advice="unless the task is solved, lower the learning rate, or add a KL or an entropy term",
        )
        return Alarm(Kind.ENTROPY_COLLAPSE, step, self._last_high, None, message)
