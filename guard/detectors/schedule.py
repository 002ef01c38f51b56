"""Notices the planned changes that are known to raise the loss: warm-ups, warm restarts, pruning stages."""

from dataclasses import dataclass

from guard.detectors.horizons import PLANNED_CHANGE_POINTS
from guard.detectors.signals import Sample
from guard.detectors.state import Stateful

_SPARSITY_STEP = 1e-3


@dataclass
class Schedule(Stateful):
    grace: int = 0
    changed: bool = False
    """The baseline dates from before a planned change."""
    has_changed: bool = False
    """So does the first loss."""
    lr: float | None = None
    _warm_up_grace: int = 0
    _peak_lr: float = 0.0
    _annealed: bool = False
    _sparsity: float | None = None

    @property
    def explains_rise(self) -> bool:
        return self.changed or self._warm_up_grace > 0

    def observe(self, sample: Sample, has_progressed: bool) -> None:
        self._follow_warm_up(sample.lr, has_progressed)
        reheated = sample.lr is not None and self._reheats(sample.lr)
        pruned = sample.sparsity is not None and self._prunes(sample.sparsity)
        if reheated or pruned:
            self.grace, self.changed, self.has_changed = PLANNED_CHANGE_POINTS, True, True
        elif self.grace:
            self.grace -= 1

    def _follow_warm_up(self, lr: float | None, has_progressed: bool) -> None:
        """To trained weights, a warm-up is a warm restart. To a run that has been learning, it is not."""
        if has_progressed:
            self._warm_up_grace = 0
        elif lr is not None and self.lr is not None and self.lr < lr <= 2 * self.lr:
            self._warm_up_grace = PLANNED_CHANGE_POINTS
        elif self._warm_up_grace:
            self._warm_up_grace -= 1
            self.changed |= not self._warm_up_grace

    def _reheats(self, lr: float) -> bool:
        """A rate that climbs back to where it has been is a cycle. One that climbs past it is a risk."""
        previous, self.lr = self.lr, lr
        if lr > 1.1 * self._peak_lr:
            self._annealed = False
        if not self._annealed:
            self._peak_lr = max(self._peak_lr, lr)
            self._annealed = lr < self._peak_lr / 2
            return False
        return previous is not None and lr > max(previous, 0)

    def _prunes(self, sparsity: float) -> bool:
        previous = self._sparsity
        if previous is None or abs(sparsity - previous) >= _SPARSITY_STEP:
            self._sparsity = sparsity
        # Masks often do not exist before the first stage, so the first report is a stage too.
        return sparsity - (previous or 0.0) >= _SPARSITY_STEP
