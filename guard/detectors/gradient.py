"""Decides which finite gradient is too large to be applied."""

import math
from dataclasses import dataclass, field

from guard.detectors.robust import median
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


@dataclass
class GradientBaseline(Stateful):
    """The gradient norms of one optimizer's accepted steps."""

    _norms: list[float] = field(default_factory=list)
    _typical: float = 0.0
    _highest_typical: float = 0.0
    _peak: float = 0.0

    @property
    def typical(self) -> float | None:
        return self._typical or None

    @property
    def limit(self) -> float:
        """The norm above which an update is skipped; infinite while there is too little history."""
        if len(self._norms) < FEWEST_NORMS:
            return math.inf
        # Near zero loss a hard batch has a gradient like those of early training, whatever is typical now.
        fitted = self._typical < FITTED * self._highest_typical
        usual = self._highest_typical if fitted else self._typical
        is_erratic = max(self._norms) * FITTED > self._typical
        over_peak = OVER_PEAK**2 if is_erratic else OVER_PEAK
        doubt = math.sqrt(WINDOW / len(self._norms))
        return doubt * max(OVER_TYPICAL * usual, over_peak * self._peak, HARMLESS_NORM)

    def observe(self, norm: float) -> None:
        if not 0 < norm < math.inf:  # a batch with nothing to learn says nothing about scale
            return
        self._norms.append(norm)
        del self._norms[:-WINDOW]
        self._typical = median(self._norms)
        self._peak = max(norm, PEAK_DECAY * self._peak)
        if len(self._norms) >= FEWEST_NORMS:
            self._highest_typical = max(self._highest_typical, self._typical)

    def expect_change(self) -> None:
        self.load_state_dict(GradientBaseline().state_dict())
