"""Tries a lowered rate on the script's own next steps, since none can be run aside."""

from statistics import median

from guard.config import GuardConfig
from guard.detectors import Alarm
from guard.detectors.rise import SHARE_OF_BASELINE
from guard.records import Action, Kind, Overrides
from guard_agents.step.detectors import Detectors

_TRIAL_STEPS = 30
_JUDGED_STEPS = 15


class LiveTrial:
    """A rate that is still too high often wrecks the model less plainly, and no detector speaks again."""

    def __init__(self, config: GuardConfig, detectors: Detectors) -> None:
        self._config = config
        self._detectors = detectors
        self._revision: int | None = None
        self._began_at: int | None = None
        self._sound_loss: float | None = None
        self._is_repeat = False

    def verdict(self, step: int, overrides: Overrides) -> Alarm | None:
        """After each accepted step. An alarm if the loss has not kept the level that the rollback gave it."""
        if overrides.revision != self._revision:
            self._follow(step, overrides)
        if self._began_at is None or self._sound_loss is None or step < self._began_at + _TRIAL_STEPS:
            return None
        onset, sound, self._began_at = self._began_at, self._sound_loss, None
        level = median(self._detectors.losses(step + 1 - _JUDGED_STEPS, step + 1) or [sound])
        can_cut = overrides.latest.lr_factor * self._config.lr_factor >= self._config.min_lr_factor
        self._is_repeat = can_cut and level - sound > SHARE_OF_BASELINE * abs(sound)
        text = f"at the lower rate the loss still went from {sound:.3g} to {level:.3g}"
        return Alarm(Kind.DIVERGENCE, step, onset, level - sound, text) if self._is_repeat else None

    def _follow(self, step: int, overrides: Overrides) -> None:
        cut = overrides.remedies[-1] if self._revision is not None else None
        is_cut = cut is not None and cut.rolled_back and Action.LOWER_LR in cut.actions
        if cut is not None and is_cut and not (self._is_repeat or self._began_at is not None):
            near = [self._detectors.loss_near(each) for each in (cut.from_step, cut.onset)]
            self._sound_loss = max((loss for loss in near if loss is not None), default=None)
        self._revision, self._began_at = overrides.revision, step if is_cut else None
