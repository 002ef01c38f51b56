"""The sequence of a guarded step. A front end owns the loop, and calls this."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer

from guard import policy
from guard.detectors import Alarm
from guard.device_errors import is_loss_of_peer
from guard.records import Action, Fault, Kind
from guard_agents.audits.auditor import Auditor
from guard_agents.comm.collective import collective
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.diagnosis import Diagnosis
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.obstacles import Interrupted
from guard_agents.diagnosis.raised import NotAFault
from guard_agents.diagnosis.replayer import Rerun
from guard_agents.engine.between_steps import BetweenSteps
from guard_agents.engine.commit import Committer
from guard_agents.engine.faults import FaultHandler, Resolution
from guard_agents.engine.outcomes import Committed, RolledBack, Skipped, StepOutcome, Stopped
from guard_agents.engine.signals import SignalRelay
from guard_agents.engine.sigterm import deferring_sigterm
from guard_agents.failover.failover import Failover
from guard_agents.restore.restore_points import NoRestorePoint
from guard_agents.step.detectors import Detectors
from guard_agents.step.edits import ScriptWrites
from guard_agents.step.gate import Closure
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner, result_of

_EFFECTS_EVERY = 10


class Session:
    """Guards the steps of one run. Every rank makes the same calls, inside `guarding`:

    session.between_steps()             # commands, audits, restore points; then fetch the batch
    session.begin_step(batch)           # settings, cheap copies
    session.before_update(optimizer)    # the gate, which may veto; the optimizer's own hook calls it
    session.end_step(loss)              # one all-reduce; Committed, Skipped or RolledBack
    session.finish()                    # after the last step
    """

    def __init__(
        self,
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
        diagnosis_for: Callable[[Rerun | None], Diagnosis[Any]],
        *,
        observes_only: Callable[[], bool],
    ) -> None:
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
        self._diagnosis_for = diagnosis_for
        self._observes_only = observes_only
        self._is_stopped = False

    @property
    def index(self) -> int:
        """The position of the next step."""
        return self._progress.index

    @property
    def is_stopped(self) -> bool:
        """By an operator."""
        return self._is_stopped

    @contextmanager
    def guarding(self, rerun: Rerun | None) -> Iterator[None]:
        """One stretch of training. `rerun` lets the session run a step again, to diagnose it.

        Without it the script owns its data, its resuming and its signals, and the front end, not a hook
        on each optimizer, calls `before_update` and `after_update`.
        """
        self._rerun, self._feed = rerun, None if rerun is None else rerun.feed
        self._diagnosis, self._first_update = self._diagnosis_for(rerun), self._progress.updates
        if rerun is not None and self._runner.skips_errors:
            rerun.feed.go_past_errors(partial(self._faults.save_before_raising, rerun.feed))
        with (
            self._runner.attached(self.before_update if rerun else None),
            self._detectors.attached(),
            deferring_sigterm() if rerun else nullcontext(),
            self._failover.training(),
        ):
            try:
                yield
            finally:
                self._diagnosis.after_step()
                self._runner.leave()
                self._auditor.leave()

    @collective
    def start_over(self, index: int) -> None:
        """In place of a resume, for a script that has done its own."""
        self._work_through(self._between.at_new_start(index))

    @collective
    def between_steps(self) -> RolledBack | Stopped | None:
        """Before each fetch, since a restore point holds the position in the data."""
        self._committer.start_clock()
        self._failover.at_boundary()
        if self._progress.index % _EFFECTS_EVERY == 0:
            self._faults.withdraw_idle_remedies()
        return Stopped() if self._is_stopped else self._work_through(self._between.before_step())

    @collective
    def begin_step(self, batch: Batch | None) -> Skipped | None:
        """With an outcome, there is no step to run and none to end."""
        progress = self._progress
        self._runner.prepare(progress.index, progress.overrides)
        if progress.overrides.skips(progress.index) and self._feed is not None and self._feed.can_rewind:
            progress.index += 1
            return Skipped()
        self._batch, self._limits = batch, self._diagnosis.before_step(batch)
        vetoes = batch is not None and batch.unreadable is not None
        self._runner.begin(progress.index, progress.settings, limits=self._limits, veto_all=vetoes)
        self._auditor.begin_step()
        return None

    @collective
    def before_update(self, optimizer: Optimizer, closure: Closure | None = None) -> Closure | None:
        """Vetoes a bad update. Returns the closure that the optimizer is to call in place of the user's."""
        self._auditor.before_update(optimizer)
        return self._runner.before_update(optimizer, closure)

    def after_update(self) -> None:
        """Gives the gradients and the rate back as the user's code left them."""
        self._runner.after_update()

    @collective
    def end_step(self, result: Any) -> StepOutcome:
        """`result` is the loss, a mapping with a "loss", or the exception that the step raised."""
        while (outcome := self._judge(self._agree(result))) is None:
            assert self._rerun is not None and self._batch is not None
            progress = self._progress
            self._runner.prepare(progress.index, progress.overrides)
            self._diagnosis.before_step(self._batch)
            self._runner.begin(progress.index, progress.settings, limits=self._limits)
            result = result_of(partial(self._rerun.step, self._batch.take()))
        self._writes.go_on()
        return outcome

    @collective
    def run_step(self, batch: Batch) -> StepOutcome:
        """The whole step, for a front end that has it as a function."""
        assert self._feed is not None
        index = self._progress.index
        try:
            return self._run_step(batch)
        except Interrupted:  # the run is just before this step, or at a restore point
            if self._progress.index == index:
                self._faults.leave_step(self._feed)
            self._between.save_and_exit()

    def _run_step(self, batch: Batch) -> StepOutcome:
        assert self._rerun is not None
        if skipped := self.begin_step(batch):
            return skipped
        if batch.unreadable is not None and not batch.unreadable.has_stand_in:
            return self.end_step(batch.unreadable.error)
        return self.end_step(result_of(partial(self._rerun.step, batch.take())))

    @collective
    def run_skipped(self, batch: Batch) -> None:
        """Run the step that `begin_step` has just passed over, with no update, for what else it does."""
        rerun, index, settings = self._rerun, self._progress.index - 1, self._progress.settings
        assert rerun is not None
        with self._runner.without_trace():
            self._runner.run(
                lambda: rerun.step(batch.copy()), index, settings, veto_all=True, is_experiment=True
            )

    @collective
    def finish(self, *, save_again: bool = False) -> RolledBack | None:
        """The last audit and checkpoint. `save_again`: the state has changed since the last step."""
        self._failover.at_boundary()
        self._faults.withdraw_idle_remedies()
        has_trained = self._progress.updates != self._first_update
        outcome = self._work_through(self._between.after_last_step(save_again=save_again and has_trained))
        return outcome if isinstance(outcome, RolledBack) else None

    def without_trace(self) -> AbstractContextManager[None]:
        """Between steps. Takes back what the code inside does to schedulers, buffers and generators."""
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
            if self._feed is not None and not is_loss_of_peer(error):  # the user may catch this, and train on
                self._feed.put_back(self._progress.index, with_rng=False)
            raise
        self._relay.receive(step.verdict.signals, self._progress.index)
        if step.verdict.signals.wrote_in_body:
            self._progress.replay_floor = self._progress.index
        return step

    def _judge(self, step: StepResult) -> StepOutcome | None:
        """None if the step is to be run again."""
        verdict = step.verdict
        if verdict.failed and not self._observes_only():
            if verdict.signals.edited:
                self._keep_edit(step)
            if not (verdict.signals.expects_change and self._limits and self._rerun):
                return self._recover(self._failure_of(step), step)
            self._diagnosis.take_back(step)  # it was judged by baselines that no longer hold
            self._limits = None
            return None
        alarm = self._detectors.observe(self._progress.index, verdict)
        if alarm and alarm.kind is Kind.SCALE_COLLAPSE and verdict.overflowed and not self._observes_only():
            return self._recover(Failure.of_alarm(alarm), step)
        return self._commit(step, alarm)

    def _keep_edit(self, step: StepResult) -> None:
        """The step after an edit has failed, so there is no restore point yet that holds the edit."""
        if step.verdict.landed:
            self._progress.floor = self._progress.index
        else:
            self._runner.undo_step() if self._rerun is not None else self._diagnosis.take_back(step)
            self._between.accept_edit()

    def _commit(self, step: StepResult, alarm: Alarm | None) -> Committed | RolledBack:
        self._diagnosis.after_commit(self._batch)
        committed = self._committer.commit(step, self._feed.epoch if self._feed else 0)
        if step.verdict.failed and self._observes_only():  # so nothing is replayed
            self._handle(self._diagnosis.undiagnosed(self._failure_of(step)))
        alarm = self._diagnosis.alarm_to_answer(alarm, step)
        if alarm is not None and not step.verdict.signals.edited:
            cause, usual = self._detectors.schedule_as_cause(alarm.onset), self._detectors.usual_grad_norm
            if self._handle(policy.fault_from_alarm(alarm, cause=cause, grad_norm=usual)).rolled_back:
                return RolledBack(self._progress.index)
        return committed

    def _recover(self, failure: Failure, step: StepResult) -> StepOutcome | None:
        try:
            fault = self._diagnosis.investigate(failure, step, self._batch)
        except NoRestorePoint:
            self._faults.halt_for_lack_of_restore_point(self._diagnosis.undiagnosed(failure).incident)
        if isinstance(fault, NotAFault):
            assert self._feed is not None
            if self._runner.skips_errors:
                self._faults.save_before_raising(self._feed)
            self._feed.put_back(self._progress.index)  # the user may catch this, and train on
            raise fault.error
        incident, rolled_back = self._handle(fault, mid_step=True)
        is_skipped = Action.SKIP in incident.actions
        # A one-shot stream cannot be replayed, so taking the step back may have gone further back.
        if rolled_back or (is_skipped and self._progress.index < failure.index):
            return RolledBack(self._progress.index)
        if is_skipped:
            self._progress.index += 1
            return Skipped(incident)
        if self._rerun is None:
            return self._commit(step, None)
        self._limits = self._limits if incident.actions else None
        return None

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
        resolution = self._faults.handle(fault, self._feed, self._diagnosis.examine, mid_step=mid_step)
        if resolution.rolled_back:
            self._between.after_rollback()
            self._runner.note_fault(fault.incident.step)
        return resolution
