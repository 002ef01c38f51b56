"""Finds a run that swings so wildly that its own noise hides how far its loss has risen."""

from dataclasses import dataclass

from guard.detectors.history import BLOCK, OPENING, History
from guard.detectors.horizons import HISTORY_POINTS, RISE_POINTS, UNSTABLE_POINTS
from guard.detectors.rise import least_margin, planned_margin
from guard.detectors.robust import median, quantile
from guard.detectors.signals import Alarm
from guard.detectors.state import Stateful
from guard.records import Kind

OVER_CEILING = 2.5
"""In an unstable run, a fifth of the losses are this many times the ceiling."""
OVER_BEST = 5.0
"""No noise lifts three quarters of the losses to this many times the best level."""


@dataclass
class Instability(Stateful):
    """Learns the range of the loss only while the run is calm, and judges later points by that, in ratios."""

    _best: float | None = None
    _ceiling: float = 0.0
    """Nine in ten of the calm losses lay under this."""
    _calm_at: int = 0
    _points_since: int = 0

    def judge(self, history: History, planned: bool) -> Alarm | None:
        """Called after each block."""
        if history.baseline is None or history.baseline <= 0 or history.surrogate:
            return None
        self._points_since += BLOCK
        if self._best is not None and self._points_since < RISE_POINTS and history.count > HISTORY_POINTS:
            return None  # past the first descent, a calm run's range changes too slowly to pay for each block
        held, is_first = history.level(history.baseline_points), self._best is None
        best = self._best = held if self._best is None else min(self._best, held)
        if is_first or self._is_calm(history, best):
            self._learn_range(history)
        if self._points_since < UNSTABLE_POINTS or best <= 0:
            return None
        recent = history.losses[-UNSTABLE_POINTS:]
        level = median(recent)
        margin = max(best / 2, 2 * least_margin(history, best), planned * planned_margin(history, best))
        if level <= best + margin or not self._is_wild(recent, best):
            return None
        message = (
            f"the loss has been unstable since step {self._calm_at}: it rose from {best:.3g} "
            f"to about {level:.3g}, and swings up to {max(recent):.3g}"
        )
        return Alarm(Kind.DIVERGENCE, history.steps[-1], self._calm_at, level - best, message)

    def _is_wild(self, losses: list[float], best: float) -> bool:
        far_above, burst, high = OVER_BEST * best, OVER_CEILING * self._ceiling, quantile(losses, 0.8)
        # One spike, which has only just begun or is dying down, does not fill the window.
        if max(losses[: 2 * BLOCK]) <= min(far_above, burst):
            return False
        if quantile(losses[-2 * BLOCK :], 0.8) < (best + high) / 2:
            return False
        # Hard batches come one by one. Bad weights stay bad for several steps.
        stretches = (losses[end - BLOCK : end] for end in range(BLOCK, len(losses) + 1))
        has_bursts = high > burst and any(min(stretch) > self._ceiling for stretch in stretches)
        return has_bursts or quantile(losses, 0.25) > far_above

    def _is_calm(self, history: History, best: float) -> bool:
        """Near the best level, and not merely in a dip between two bursts."""
        highest = max(history.blocks[-UNSTABLE_POINTS // BLOCK :])
        is_near = history.level(RISE_POINTS) <= best + least_margin(history, best)
        return is_near and highest <= OVER_CEILING * self._ceiling

    def _learn_range(self, history: History) -> None:
        # Trouble may have begun in the last two blocks, too lately for a median to show it.
        calm = history.losses[: max(len(history.losses) - 2 * BLOCK, OPENING)]
        self._ceiling = quantile(calm[-UNSTABLE_POINTS:], 0.9)
        self._calm_at, self._points_since = history.step_ago(RISE_POINTS), 0
