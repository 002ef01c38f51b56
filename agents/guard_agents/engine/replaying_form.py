"""The form of a front end that hands over its step as a function, and its data."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from guard.config import Precision
from guard.records import Fault
from guard.runs.assignment import SIGTERM_SEEN
from guard_agents.comm.barrier import Barrier
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.diagnosis import DiagnosisByReplay
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.raised import NotAFault
from guard_agents.diagnosis.replayer import Rerun
from guard_agents.engine.form import DIAGNOSIS, Form, Limits, Rollback
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner, result_of

_STREAM_GOES_ON = "The data cannot be rewound, so the batches of those steps are not trained on again."


class ReplayingForm(Form):
    """Runs a failed step again to diagnose it, and takes the data back along with the weights."""

    def __init__(
        self,
        diagnosis_for: Callable[[Rerun], DiagnosisByReplay],
        barrier: Barrier,
        runner: StepRunner,
        applier: SettingsApplier,
        progress: Progress,
    ) -> None:
        self._diagnosis_for = diagnosis_for
        self._barrier = barrier
        self._runner = runner
        self._applier = applier
        self._progress = progress
        self._has_skipped_ahead = False

    def follow(self, rerun: Rerun) -> None:
        """Take the step and the data of the next stretch of training. Call this before `begin`."""
        self._rerun = rerun
        self._feed = rerun.feed

    def begin(self, save_before_raising: Callable[[], None]) -> DiagnosisByReplay:
        self._diagnosis = self._diagnosis_for(self._rerun)
        self._save_before_raising = save_before_raising
        if self._runner.skips_errors:
            self._feed.go_past_errors(save_before_raising)
        return self._diagnosis

    @property
    def epoch(self) -> int:
        return self._feed.epoch

    @property
    def is_told_to_end(self) -> bool:
        return SIGTERM_SEEN.is_set()

    def run_skipped(self, batch: Batch) -> None:
        """Run the step that was just passed over, with no update, for what else it does."""
        index = self._progress.index - 1
        with self._runner.without_trace():
            step = partial(self._rerun.step, batch.copy())
            self._runner.run(step, index, self._progress.settings, veto_all=True, is_experiment=True)

    def passes_over(self, index: int) -> bool:
        return self._progress.overrides.skips(index) and self._feed.can_rewind

    def before_step(self, batch: Batch | None) -> Limits:
        assert batch is not None
        return self._diagnosis.before_step(batch)

    def may_be_a_false_alarm(self, step: StepResult, limits: Limits) -> bool:
        return bool(step.verdict.signals.expects_change and limits)

    def investigate(self, failure: Failure, step: StepResult, batch: Batch | None) -> Fault:
        assert batch is not None
        fault = self._diagnose(failure, step, batch)
        if not isinstance(fault, NotAFault):
            return fault
        if self._runner.skips_errors:
            self._save_before_raising()
        self._feed.put_back(self._progress.index)  # the user may catch this, and train on
        raise fault.error

    def retry(self, batch: Batch | None, limits: Limits) -> Any:
        assert batch is not None
        progress = self._progress
        self._runner.prepare(progress.index, progress.overrides)
        self._diagnosis.before_step(batch)
        self._runner.begin(progress.index, progress.settings, limits=limits)
        return result_of(partial(self._rerun.step, batch.take()))

    def undo_vetoed_step(self) -> None:
        self._runner.undo_step(is_whole=True)

    def before_the_fetch(self) -> AbstractContextManager[None]:
        return self._feed.as_before_fetch(self._progress.index)

    def put_batch_back(self) -> None:
        self._feed.put_back(self._progress.index, with_rng=False)

    def abandon_step(self) -> None:
        self._feed.put_back(self._progress.index)
        self._applier.revert_pruning()  # the next start may need the weights that this step pruned

    def precisions(self) -> tuple[Precision, ...]:
        return self._applier.precisions()

    def after_rollback(self, rollback: Rollback) -> int:
        self._has_skipped_ahead = self._diagnosis.take_over_from_winner()
        return rollback.positions_back

    def describe_data_after_rollback(self) -> str:
        if self._has_skipped_ahead:
            self._has_skipped_ahead = False
            return f"The best trial has redone them, so training goes on at step {self._progress.index}."
        return "" if self._feed.can_rewind else _STREAM_GOES_ON

    def _diagnose(self, failure: Failure, step: StepResult, batch: Batch) -> Fault | NotAFault:
        investigate = partial(self._diagnosis.investigate, failure, step, batch)
        if step.verdict.raised:  # only a diagnosis can tell what to do about an error
            return investigate()
        if (fault := self._barrier.together(DIAGNOSIS, investigate)) is not None:
            return fault
        self._runner.leave()
        if self._progress.index != failure.index:
            raise RuntimeError("a replay was cut short")
        self._diagnosis.take_back(step)
        return self._diagnosis.undiagnosed(failure)
