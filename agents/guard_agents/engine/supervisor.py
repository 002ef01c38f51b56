"""The sequence of a guarded step, from its checks to the answer to a fault."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch.optim import Optimizer

from guard import policy
from guard.detectors import Alarm
from guard.errors import GuardError
from guard.records import Action, Fault, Kind
from guard.system.device_errors import is_loss_of_peer
from guard_agents.audits.auditor import Auditor
from guard_agents.comm.barrier import Barrier
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.obstacles import Interrupted
from guard_agents.engine.between_steps import BetweenSteps
from guard_agents.engine.commit import Committer
from guard_agents.engine.faults import FaultHandler, Resolution
from guard_agents.engine.form import DIAGNOSIS, Form, Limits, Retry
from guard_agents.engine.outcomes import Committed, RolledBack, Skipped, StepOutcome, Stopped
from guard_agents.engine.signals import SignalRelay
from guard_agents.failover.failover import Failover
from guard_agents.restore.restore_points import NoRestorePoint
from guard_agents.step.detectors import Detectors
from guard_agents.step.edits import ScriptWrites
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner

T = TypeVar("T")

_EFFECTS_EVERY = 10


class _Unsettled(NamedTuple):
    """A failed step was neither skipped nor rolled back. A further run of it is held to these limits."""

    limits: Limits


class Supervisor:
    """Does what the calls of a `Session` ask for, as long as nothing in the guard has failed."""

    def __init__(
        self,
        form: Form,
        barrier: Barrier,
        runner: StepRunner,
        detectors: Detectors,
        committer: Committer,
        auditor: Auditor,
        faults: FaultHandler,
        between: BetweenSteps,
        relay: SignalRelay,
        failover: Failover,
        writes: ScriptWrites,
        progress: Progress,
        *,
        observes_only: Callable[[], bool],
    ) -> None:
        self._form = form
        self._barrier = barrier
        self._runner = runner
        self._detectors = detectors
        self._committer = committer
        self._auditor = auditor
        self._faults = faults
        self._between = between
        self._relay = relay
        self._failover = failover
        self._writes = writes
        self._progress = progress
        self._observes_only = observes_only
        self._is_stopped = False

    @property
    def is_stopped(self) -> bool:
        """Whether an operator has stopped the run."""
        return self._is_stopped

    @contextmanager
    def supervising(self) -> Iterator[None]:
        self._diagnosis = self._form.begin(self._faults.save_before_raising)
        self._first_update = self._progress.updates
        with self._runner.attached(), self._detectors.attached(), self._failover.training():
            try:
                yield
            finally:
                self.stand_down()

    def stand_down(self) -> None:
        """Take the probe, the recorder and the audits' hooks off."""
        self._barrier.alone(DIAGNOSIS, self._diagnosis.after_step)
        self._auditor.leave()

    def start_over(self, index: int) -> None:
        """Call this in place of a resume, for a script that has done its own."""
        self._work_through(self._between.at_new_start(index))

    def between_steps(self) -> RolledBack | Stopped | None:
        """Call this before each fetch, since a restore point holds the position in the data."""
        self._committer.start_clock()
        self._failover.at_boundary()
        if self._progress.index % _EFFECTS_EVERY == 0:
            self._faults.withdraw_idle_remedies()
        if self._is_stopped:
            return Stopped()
        outcome = self._work_through(self._between.before_step())
        if isinstance(outcome, RolledBack):  # that time is the recovery's, and not the next step's
            self._committer.start_clock()
        return outcome

    def begin_step(self, batch: Batch | None) -> Skipped | None:
        progress = self._progress
        overrides = self._form.overrides_for_step(progress.overrides)
        self._runner.prepare(progress.index, overrides)
        if self._form.passes_over(progress.index):
            progress.index += 1
            return Skipped()
        self._batch = batch
        self._limits = self._unless_interrupted(partial(self._form.before_step, batch))
        vetoes = batch is not None and batch.unreadable is not None
        settings = overrides.settings_at(progress.index)
        self._runner.begin(progress.index, settings, limits=self._limits, veto_all=vetoes)
        self._auditor.begin_step()
        return None

    def before_update(self, optimizer: Optimizer) -> None:
        self._auditor.before_update(optimizer)

    def end_step(self, result: Any) -> StepOutcome:
        outcome = self._unless_interrupted(partial(self._settle, result))
        self._writes.go_on()
        return outcome

    def _unless_interrupted(self, work: Callable[[], T]) -> T:
        """A SIGTERM ends a diagnosis with the run just before the step, or at a restore point."""
        index = self._progress.index
        try:
            return work()
        except Interrupted:
            if self._progress.index == index:
                self._form.abandon_step()
            self._between.save_and_exit()

    def _settle(self, result: Any) -> StepOutcome:
        while True:
            step = self._agree(result)
            outcome = self._judge(step)
            if not isinstance(outcome, _Unsettled):
                return outcome
            self._limits = outcome.limits
            result = self._form.retry(self._batch, self._limits)
            if result is Retry.FIRST_RUN_STANDS:
                return self._commit(step, None)
            self._barrier.scripts_error = result if isinstance(result, BaseException) else None

    def finish(self, *, save_again: bool = False) -> RolledBack | None:
        """Make the last audit and checkpoint. `save_again` says that the state has changed since the step."""
        self._failover.at_boundary()
        self._faults.withdraw_idle_remedies()
        has_trained = self._progress.updates != self._first_update
        outcome = self._work_through(self._between.after_last_step(save_again=save_again and has_trained))
        return outcome if isinstance(outcome, RolledBack) else None

    def without_trace(self) -> AbstractContextManager[None]:
        """Between steps, take back what the code inside does to schedulers, buffers and generators."""
        return self._runner.without_trace()

    def _agree(self, result: Any) -> StepResult:
        self._auditor.end_step()  # first, so that its taps are not taken for the script's own doing
        self._diagnosis.after_step()
        unreadable = None if self._batch is None else self._batch.unreadable
        try:
            step = self._runner.end(
                result, self._relay.send, loader_error=unreadable.error if unreadable else None
            )
        except BaseException as error:
            is_the_scripts = error is result or isinstance(error, GuardError)
            if is_the_scripts and not is_loss_of_peer(error):
                self._form.put_batch_back()
            raise
        self._relay.receive(step.verdict.signals, self._progress.index)
        if step.verdict.signals.wrote_in_body:
            self._progress.replay_floor = self._progress.index
        return step

    def _judge(self, step: StepResult) -> StepOutcome | _Unsettled:
        verdict = step.verdict
        if verdict.failed and not self._observes_only():
            if verdict.signals.edited:
                self._keep_edit(step)
            if not self._form.may_be_a_false_alarm(step, self._limits):
                return self._recover(self._failure_of(step), step)
            self._diagnosis.take_back(step)
            return _Unsettled(limits=None)
        alarm = self._detectors.observe(self._progress.index, verdict)
        if alarm and alarm.kind is Kind.SCALE_COLLAPSE and verdict.overflowed and not self._observes_only():
            return self._recover(Failure.of_alarm(alarm), step)
        return self._commit(step, alarm)

    def _keep_edit(self, step: StepResult) -> None:
        """The step after an edit has failed, so there is no restore point yet that holds the edit."""
        if step.verdict.landed:
            self._progress.floor = self._progress.index
        else:
            self._form.undo_vetoed_step()
            with self._form.before_the_fetch():
                self._between.accept_edit()

    def _commit(self, step: StepResult, alarm: Alarm | None) -> Committed | RolledBack:
        self._diagnosis.after_commit(self._batch)
        committed = self._committer.commit(step, self._form.epoch)
        if step.verdict.failed and self._observes_only():  # so nothing is replayed
            self._handle(self._diagnosis.undiagnosed(self._failure_of(step)))
        alarm = self._diagnosis.alarm_to_answer(alarm, step)
        if alarm is not None and not step.verdict.signals.edited:
            cause, usual = self._detectors.schedule_as_cause(alarm.onset), self._detectors.usual_grad_norm
            if self._handle(policy.fault_from_alarm(alarm, cause=cause, grad_norm=usual)).rolled_back:
                return RolledBack(self._progress.index)
        return committed

    def _recover(self, failure: Failure, step: StepResult) -> StepOutcome | _Unsettled:
        try:
            fault = self._form.investigate(failure, step, self._batch)
        except NoRestorePoint:
            self._faults.halt_for_lack_of_restore_point(self._diagnosis.undiagnosed(failure).incident)
        incident, rolled_back = self._handle(fault, mid_step=True)
        is_skipped = Action.SKIP in incident.actions
        # A one-shot stream cannot be replayed, so taking the step back may have gone further back.
        if rolled_back or (is_skipped and self._progress.index < failure.index):
            return RolledBack(self._progress.index)
        if is_skipped:
            self._progress.index += 1
            return Skipped(incident)
        return _Unsettled(self._limits if incident.actions else None)

    def _examine(self, fault: Fault) -> Fault:
        examined = self._barrier.together(DIAGNOSIS, self._diagnosis.examine, fault)
        if examined is None:
            self._runner.leave()
        return examined or fault

    def _failure_of(self, step: StepResult) -> Failure:
        return self._diagnosis.failure_of(step, self._runner.own_gradient_norm())

    def _work_through(self, faults: Iterator[Fault]) -> RolledBack | Stopped | None:
        for fault in faults:
            incident, rolled_back = self._handle(fault)
            if rolled_back:
                return RolledBack(self._progress.index)
            if Action.HALT in incident.actions:  # any other halt has been raised
                self._is_stopped = True
                return Stopped()
        return None

    def _handle(self, fault: Fault, *, mid_step: bool = False) -> Resolution:
        resolution = self._faults.handle(fault, self._examine, mid_step=mid_step)
        if resolution.rolled_back:
            self._between.after_rollback()
            self._runner.note_fault(fault.incident.step)
        return resolution
