"""Decides which finite gradient is too large to be applied."""

import math
from dataclasses import dataclass, field

from guard.detectors.robust import median, quantile
from guard.detectors.state import Stateful

FEWEST_NORMS = 5
WINDOW = 32
OVER_TYPICAL = 50.0
OVER_PEAK = 5.0
PEAK_DECAY = 0.999
HARMLESS_NORM = 1.0
"""The usual clipping threshold. No gradient below it is vetoed."""
FITTED = 1 / 30
"""The model fits most batches once the typical norm has fallen to this share of its highest."""
_UPDATE_EVERY = 8
_WIDEST_SCATTER = 7.0
_LARGEST = 1e300


@dataclass
class GradientBaseline(Stateful):
    """The gradient norms of one optimizer's accepted steps."""

    _norms: list[float] = field(default_factory=list)
    _count: int = 0
    _typical: float = 0.0
    _highest_typical: float = 0.0
    _peak: float = 0.0
    _limit: float | None = None

    @property
    def typical(self) -> float | None:
        return self._typical or None

    @property
    def limit(self) -> float:
        """The norm above which an update is skipped; infinite while there is too little history."""
        return self._limit or math.inf

    def observe(self, norm: float) -> None:
        if not 1 / _LARGEST < norm < _LARGEST:  # a batch with nothing to learn says nothing about scale
            return
        self._norms.append(norm)
        self._count += 1
        self._peak *= PEAK_DECAY
        if norm > self._peak or self._count <= WINDOW or self._count % _UPDATE_EVERY == 0:
            self._peak = max(norm, self._peak)
            self._update()

    def expect_change(self) -> None:
        self.load_state_dict({})

    def _update(self) -> None:
        del self._norms[:-WINDOW]
        self._typical = median(self._norms)
        if self._count < FEWEST_NORMS:
            return
        self._highest_typical = max(self._highest_typical, self._typical)
        # Near zero loss a hard batch has a gradient like those of early training, whatever is typical now.
        is_fitted = self._typical < FITTED * self._highest_typical
        usual = self._highest_typical if is_fitted else self._typical
        # The more the norms scatter, the further out a healthy one can fall.
        scatter = min(quantile(self._norms, 0.9) / self._typical, _WIDEST_SCATTER)
        over_typical = max(OVER_TYPICAL * usual, scatter**5 * self._typical)
        doubt = math.sqrt(WINDOW / len(self._norms))
        self._limit = doubt * max(over_typical, OVER_PEAK * self._peak, HARMLESS_NORM)
