"""Finds a run that swings so wildly that its own noise hides how far its loss has risen."""

from dataclasses import dataclass

from guard.detectors.history import BLOCK, OPENING, History
from guard.detectors.rise import least_margin, planned_margin
from guard.detectors.robust import median, quantile
from guard.detectors.signals import Alarm
from guard.detectors.state import Stateful
from guard.horizons import RISE_POINTS, UNSTABLE_POINTS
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
        held, is_first = history.level(history.baseline_points), self._best is None
        best = self._best = held if self._best is None else min(self._best, held)
        if is_first or self._is_calm(history, best):
            self._learn_range(history)
        if self._points_since < UNSTABLE_POINTS or best <= 0:
            return None
        recent = history.losses[-UNSTABLE_POINTS:]
        low, level, high = quantile(recent, 0.25), median(recent), quantile(recent, 0.8)
        margin = max(best / 2, 2 * least_margin(history, best), planned * planned_margin(history, best))
        is_wild = low > OVER_BEST * best or (high > OVER_CEILING * self._ceiling and self._has_burst(recent))
        is_dying_down = quantile(recent[-2 * BLOCK :], 0.8) < (best + high) / 2
        if level <= best + margin or not is_wild or is_dying_down:
            return None
        message = (
            f"the loss has been unstable since step {self._calm_at}: it rose from {best:.3g} "
            f"to about {level:.3g}, and swings up to {max(recent):.3g}"
        )
        return Alarm(Kind.DIVERGENCE, history.steps[-1], self._calm_at, level - best, message)

    def _has_burst(self, losses: list[float]) -> bool:
        """Hard batches come one by one. Bad weights stay bad for several steps."""
        return any(min(losses[end - BLOCK : end]) > self._ceiling for end in range(BLOCK, len(losses) + 1))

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
