"""Judges a rise of the loss in a script whose steps cannot be run again."""

from guard.detectors import Alarm
from guard.policy import live_rules
from guard_agents.diagnosis.examiner import Examiner
from guard_agents.step.runner import StepResult


class LiveExaminer(Examiner):
    """Also examines a loss that has not kept its level after a cut of the rate."""

    _trial = live_rules.CutOnTrial()

    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        overrides = self._progress.overrides
        self._trial, relapse = live_rules.follow_cut(
            self._trial, result.context.index, overrides, self._config, self._detectors
        )
        if alarm is not None:
            alarm = live_rules.minding_rollback(alarm, overrides)
        return super().alarm_to_answer(relapse or alarm, result)
