"""The form of a script that owns its loop: its data, schedule, generators and signals."""

from collections.abc import Callable

from guard.config import Precision
from guard.policy import live_rules
from guard.records import Action, Fault, Incident, Kind, Overrides
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.live import LiveDiagnosis
from guard_agents.diagnosis.live_trials import LiveTrials
from guard_agents.engine.form import Form, Limits, Retry, Rollback
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner

_QUOTE_THE_LOSS = (Kind.DIVERGENCE, Kind.LOSS_SPIKE, Kind.DEAD_RUN)
_GOES_FORWARD = "The script's own data and schedule are not rewound."
_UNITS = "A step is one optimizer update, and its loss is the sum over its `backward()` calls."


class LiveForm(Form):
    """Never runs a step again and never touches the data. Only the model and its optimizers go back."""

    def __init__(
        self, diagnosis: LiveDiagnosis, trials: LiveTrials, runner: StepRunner, progress: Progress
    ) -> None:
        self._diagnosis = diagnosis
        self._trials = trials
        self._runner = runner
        self._progress = progress
        self._winners_updates = 0
        self.sums_losses = False
        """A step has several calls of `backward`, so the script may log other numbers than the guard's."""

    def begin(self, save_before_raising: Callable[[], None]) -> LiveDiagnosis:
        return self._diagnosis

    @property
    def epoch(self) -> int:
        return 0

    @property
    def is_told_to_end(self) -> bool:
        return False

    def passes_over(self, index: int) -> bool:
        return False

    def overrides_for_step(self, decided: Overrides) -> Overrides:
        return self._trials.overrides_for_step(decided)

    def before_step(self, batch: Batch | None) -> Limits:
        return self._diagnosis.before_step()

    def may_be_a_false_alarm(self, step: StepResult, limits: Limits) -> bool:
        return False  # only what is not finite is vetoed

    def investigate(self, failure: Failure, step: StepResult, batch: Batch | None) -> Fault:
        return self._diagnosis.investigate(failure, step)

    def retry(self, batch: Batch | None, limits: Limits) -> Retry:
        return Retry.FIRST_RUN_STANDS

    def undo_vetoed_step(self) -> None:
        self._runner.undo_step(is_whole=False)

    def put_batch_back(self) -> None:
        """The data is the script's."""

    def abandon_step(self) -> None:
        """The script does its own resuming."""

    def precisions(self) -> tuple[Precision, ...]:
        return self._trials.precisions()

    def after_rollback(self, rollback: Rollback) -> int:
        if live_rules.settles_the_weights(rollback.evidence):
            self._progress.floor = rollback.to
        self._winners_updates = self._diagnosis.take_over_from_winner()
        return rollback.updates_undone

    def with_units(self, incident: Incident) -> Incident:
        if incident.kind in _QUOTE_THE_LOSS and self.sums_losses:
            return incident.adding(evidence=_UNITS)
        if incident.kind is Kind.NON_FINITE and Action.HALT not in incident.actions:
            return incident.adding(action=self._trials.describe())
        return incident

    def describe_data_after_rollback(self) -> str:
        if not self._winners_updates:
            return _GOES_FORWARD
        return (
            f"They then took the state of the best trial, which made {self._winners_updates} updates "
            f"on copies of the latest batches. {_GOES_FORWARD}"
        )
