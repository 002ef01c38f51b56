"""Judges a rise of the loss by experiment in a script whose steps cannot be run again."""

import dataclasses
import math
from contextlib import AbstractContextManager, nullcontext

from guard.config import GuardConfig
from guard.detectors import Alarm
from guard.records import Comparison, Fault, Kind
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.comparison import compare, with_comparison
from guard_agents.diagnosis.earlier_weights import Inconclusive
from guard_agents.diagnosis.live_trial import LiveTrial
from guard_agents.diagnosis.recorded_losses import Recorded, RecordedLosses
from guard_agents.diagnosis.recording import Recording
from guard_agents.model.watched import Watched
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.tensors.shards import is_sharded

_RECORDED_STEPS = 3


class LiveExaminer:
    """Holds an alarm back while it records the next steps, and then computes them on the earlier weights."""

    def __init__(
        self,
        config: GuardConfig,
        points: RestorePoints,
        detectors: Detectors,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._points = points
        self._detectors = detectors
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._trial = LiveTrial(config, detectors)
        self._held: Alarm | None = None
        self._revision = 0
        self._recording: Recording | None = None
        self._steps: list[Recorded] = []

    def recording(self) -> AbstractContextManager[None]:
        """For the step that begins."""
        if self._revision != self._progress.overrides.revision:  # a failed step has led to a remedy meanwhile
            self._held = None
        if self._held is None:
            self._recording, self._steps = None, []
            return nullcontext()
        self._recording = Recording(self._watched.parameters | self._watched.buffers(), self._watched.device)
        return self._recording.running()

    @collective
    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        held, recording, (context, _) = self._held, self._recording, result
        alarm = self._trial.verdict(context.index, self._progress.overrides) or alarm
        if held is None:
            if alarm is None or not self._is_worth_examining(alarm):
                return alarm
            self._held, self._revision = alarm, self._progress.overrides.revision
            return None
        if recording is not None and recording.loss is not None and math.isfinite(recording.loss):
            self._steps.append((recording, context.loss))
        if context.index < held.step + _RECORDED_STEPS:
            return None
        self._held = None
        return dataclasses.replace(held, step=context.index)

    @collective
    def examine(self, fault: Fault) -> Fault:
        if fault.incident.kind is not Kind.DIVERGENCE or self._recording is None:
            return fault
        step = fault.incident.step
        losses = self._detectors.losses(step + 1 - _RECORDED_STEPS, step + 1)
        return with_comparison(fault, losses, self._detectors, self._compare)

    def _is_worth_examining(self, alarm: Alarm) -> bool:
        config = self._config
        if alarm.kind is not Kind.DIVERGENCE or config.mode == "observe" or config.on_loss_rise == "warn":
            return False
        only_warns = config.on_loss_rise is None and self._detectors.is_adversarial
        weights = self._watched.parameters.values()
        is_split = any(is_sharded(each) or hasattr(each, "ds_numel") for each in weights)  # or by ZeRO-3
        return not self._ranks.any(only_warns or is_split)

    def _compare(self, logged: float, onset: int, rise: float) -> Comparison:
        if self._ranks.any(not self._steps):
            raise Inconclusive("the loss could not be recorded")
        if (earlier := self._points.read(onset)) is None:
            raise Inconclusive("no restore point is that old")
        then, before = map(self._detectors.loss_near, (earlier["run"]["index"], onset))
        credit = 0.0 if then is None or before is None else max(then - before, 0.0)
        found = compare(RecordedLosses(self._steps, earlier, credit, self._watched, self._ranks), rise)
        # A kernel from outside PyTorch is not in a recording, which then gives other numbers altogether.
        is_far_off = abs(found.present - found.logged) > max(rise, abs(found.logged))
        if is_far_off and not found.present > found.logged > found.earlier:
            raise Inconclusive("the recorded loss does not repeat")
        return found
