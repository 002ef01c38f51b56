"""Judges a rise of the loss in a script whose steps cannot be run again."""

from dataclasses import replace
from functools import cached_property

from guard.detectors import Alarm
from guard.records import Kind
from guard_agents.diagnosis.examiner import Examiner
from guard_agents.diagnosis.live_trial import LiveTrial
from guard_agents.step.runner import StepResult


class LiveExaminer(Examiner):
    """Also examines a loss that has not kept its level after a cut of the rate."""

    @cached_property
    def _trial(self) -> LiveTrial:
        return LiveTrial(self._config, self._detectors)

    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        remedies = self._progress.overrides.remedies
        if alarm is not None and alarm.kind is Kind.DIVERGENCE and remedies and remedies[-1].rolled_back:
            # The detectors went back with the weights, so they date this rise by steps that were given up.
            rolled_back_at = remedies[-1].seen_at
            if alarm.onset <= rolled_back_at:
                alarm = replace(
                    alarm, message=f"the loss rose again after the rollback at step {rolled_back_at}"
                )
        alarm = self._trial.verdict(result.context.index, self._progress.overrides) or alarm
        return super().alarm_to_answer(alarm, result)
