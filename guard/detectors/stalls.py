"""Finds runs that go on stepping but have stopped learning: all NaN, all overflow, or all zero."""

from dataclasses import dataclass, field

from guard.detectors.detector import Detector
from guard.detectors.history import History
from guard.detectors.robust import median
from guard.detectors.signals import Alarm, Sample
from guard.detectors.state import Stateful
from guard.records import Kind

WINDOW = 50
NON_FINITE_STREAK = 5
MOST_FAILURES = 25
"""Of the last `WINDOW` points."""
LOWEST_SCALE = 2.0**-8
DEAD_POINTS = 50
DEAD_POINTS_IN_DOUBT = 1000


@dataclass
class Failures(Stateful):
    """A cluster of failed points. It ends after `WINDOW` good ones in a row."""

    since: int | None = None
    streak: int = 0
    reported: bool = False
    _recent: list[int] = field(default_factory=list)
    _count: int = 0

    def note(self, step: int, failed: bool) -> None:
        if self.since is None:
            if not failed:
                return
            self.since = step
        self._count += 1
        self.streak = self.streak + 1 if failed else 0
        if failed:
            self._recent.append(self._count)
        if self._recent[0] <= self._count - WINDOW:
            del self._recent[0]
        if not self._recent:
            self.since, self.reported, self._count = None, False, 0

    @property
    def recent(self) -> int:
        return len(self._recent)


@dataclass
class NonFiniteLoss(Failures):
    _streak_since: int = 0

    def observe(self, sample: Sample, finite: bool) -> Alarm | None:
        self.note(sample.step, not finite)
        if finite or self.reported or self.since is None:
            return None
        if self.streak == 1:
            self._streak_since = sample.step
        if self.streak >= NON_FINITE_STREAK:
            onset, message = (
                self._streak_since,
                f"the loss has been NaN or inf since step {self._streak_since}",
            )
        elif self.recent >= MOST_FAILURES:
            onset, message = self.since, f"{self.recent} of the last {WINDOW} losses were NaN or inf"
        else:
            return None
        self.reported = True
        return Alarm(Kind.NON_FINITE, sample.step, onset, None, message)


@dataclass
class ScaleCollapse(Failures, Detector):
    has_baseline = False
    _has_stepped: bool = False
    _searched: float | None = None

    def observe(self, sample: Sample, history: History) -> Alarm | None:
        scale = sample.loss_scale
        self._has_stepped |= not sample.overflowed
        if not self._has_stepped and scale is not None and scale >= 1 and self._is_halving(scale):
            return None  # a scaler starts too high on purpose, and searches downwards
        self.note(sample.step, sample.overflowed)
        if not sample.overflowed or self.reported or self.since is None:
            return None
        if self.recent < MOST_FAILURES and (scale is None or scale >= LOWEST_SCALE):
            return None
        self.reported = True
        message = f"the gradients overflowed on {self.recent} of the last {min(self._count, WINDOW)} steps"
        if scale is not None:
            message += f", and the loss scale is down to {scale:.3g}"
        return Alarm(Kind.SCALE_COLLAPSE, sample.step, self.since, None, message)

    def _is_halving(self, scale: float) -> bool:
        previous, self._searched = self._searched, scale
        return previous is None or scale < previous


@dataclass
class DeadRun(Detector):
    since: int | None = None
    _left: int = 0

    def observe(self, sample: Sample, history: History) -> Alarm | None:
        if sample.loss != 0 or sample.grad_norm:
            self.since = None
            return None
        if self.since is None:
            self.since, self._left = sample.step, _patience(sample, history)
        self._left -= 1
        if self._left:
            return None
        what = "the loss has" if sample.grad_norm is None else "the loss and the gradients have"
        message = f"{what} been exactly zero since step {self.since}"
        return Alarm(Kind.DEAD_RUN, sample.step, self.since, None, message)

    @property
    def doubtful_since(self) -> int | None:
        return self.since if 0 < self._left < DEAD_POINTS else None


def _patience(sample: Sample, history: History) -> int:
    """How many zeros in a row mean death; 0 where they never do."""
    if not history.count:
        return DEAD_POINTS if sample.grad_norm == 0 or sample.overflowed else DEAD_POINTS_IN_DOUBT
    if history.surrogate and not sample.overflowed:  # equal rewards give no loss or gradient, for a while
        return DEAD_POINTS_IN_DOUBT
    # A margin loss reaches zero by fitting the data. It gets there gradually, and is then done, not dead.
    recent = history.losses[-10:]
    is_abrupt = min(recent) > max(median(recent) / 3, history.opening / 100)
    return DEAD_POINTS if is_abrupt or sample.overflowed else 0
