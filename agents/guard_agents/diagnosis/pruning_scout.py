"""Judges the guard's own pruning once its schedule has ended."""

from guard.config import GuardConfig
from guard.detectors import pruning
from guard_agents.diagnosis.scout import Scout, Sighting
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult

_STEPS_OF_NOTICE = 5
_LOOKS = (0, 10, 20)
"""Steps after the first chance. Another fault may have been in the way then."""


class PruningScout(Scout):
    """Reads only the losses. A schedule that a remedy or an operator has set is not judged."""

    signs = (pruning.TOO_SOON, pruning.TOO_HARD)

    def __init__(self, config: GuardConfig, detectors: Detectors, progress: Progress) -> None:
        self._schedule = config.pruning
        self._judged_at = None if config.pruning is None else pruning.judged_at(config.pruning)
        self._detectors = detectors
        self._progress = progress

    def expects_a_race(self, step: int) -> bool:
        is_near = self._judged_at is not None and 0 < self._judged_at - step <= _STEPS_OF_NOTICE
        return is_near and self._sighting(step) is not None

    def is_due(self, step: int) -> bool:
        return self._judged_at is not None and step + 1 - self._judged_at in _LOOKS

    def look(self, result: StepResult, untrained_loss: float) -> Sighting | None:
        return self._sighting(result.context.index + 1)

    def _sighting(self, step: int) -> Sighting | None:
        schedule = self._schedule
        if schedule is None or self._progress.overrides.latest.pruning is not None:
            return None
        sign = pruning.judge(schedule, step, self._detectors.losses)
        return None if sign is None else Sighting(sign, schedule.begin_step)
