"""What a front end calls. It passes each call to the supervisor, or to the fallback if that has failed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from guard_agents.comm.barrier import SUPERVISION, Barrier
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.replayer import Rerun
from guard_agents.engine.fallback import Fallback
from guard_agents.engine.outcomes import RolledBack, Skipped, StepOutcome, Stopped
from guard_agents.engine.replaying_form import ReplayingForm
from guard_agents.engine.sigterm import deferring_sigterm
from guard_agents.engine.supervisor import Supervisor
from guard_agents.step.gate import Closure, Gate
from guard_agents.step.progress import Progress
from guard_agents.step.runner import result_of


class Session:
    """Guards the steps of one run. Every rank makes the same calls, inside `guarding`:

    session.between_steps()             # commands, audits, restore points; then fetch the batch
    session.begin_step(batch)           # settings, cheap copies
    session.before_update(optimizer)    # the gate, which may veto; the optimizer's own hook calls it
    session.end_step(loss)              # one all-reduce; Committed, Skipped or RolledBack
    session.finish()                    # after the last step

    No call raises an error of the guard's own making.
    """

    def __init__(
        self, barrier: Barrier, supervisor: Supervisor, fallback: Fallback, gate: Gate, progress: Progress
    ) -> None:
        self._barrier = barrier
        self._supervise = partial(barrier.essential, SUPERVISION)
        self._supervisor = supervisor
        self._fallback = fallback
        self._gate = gate
        self._progress = progress
        self._running_index = 0

    @property
    def index(self) -> int:
        """The position of the next step."""
        return self._progress.index

    @property
    def is_stopped(self) -> bool:
        """Whether an operator has stopped the run."""
        return self._supervisor.is_stopped

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Guard one stretch of training.

        The front end has to call `before_update` and `after_update` around each optimizer's `step`.
        """
        with ExitStack() as stack:
            stack.callback(self._fallback.leave_step)
            self._supervise(partial(stack.enter_context, self._supervisor.supervising()), _nothing)
            yield

    def start_over(self, index: int) -> None:
        """Call this in place of a resume, for a script that has done its own."""
        self._supervise(partial(self._supervisor.start_over, index), _nothing)

    def stop_listening(self) -> None:
        """Take off what watches the calls of the open step, for a script that turns to another training."""
        self._supervise(self._supervisor.stand_down, _nothing)

    def between_steps(self) -> RolledBack | Stopped | None:
        """Call this before each fetch, since a restore point holds the position in the data."""
        return self._supervise(self._supervisor.between_steps, self._fallback.between_steps)

    def begin_step(self, batch: Batch | None) -> Skipped | RolledBack | None:
        """Prepare the step. If this returns an outcome, there is no step to run and none to end."""
        self._running_index = self._progress.index
        work = partial(self._supervisor.begin_step, batch)
        return self._supervise(work, partial(self._fallback.begin_step, self._running_index))

    def before_update(self, optimizer: Optimizer, closure: Closure | None = None) -> Closure | None:
        """Veto a bad update. Returns the closure that the optimizer is to call in place of the user's."""
        self._supervise(partial(self._supervisor.before_update, optimizer), _nothing)
        return self._gate.before_update(optimizer, closure)

    def after_update(self) -> None:
        """Give the rate back as the user's code left it."""
        self._gate.after_update()

    def end_step(self, result: Any) -> StepOutcome:
        """Judge the step. `result` is the loss, a mapping with a "loss", or the exception that it raised."""
        self._barrier.scripts_error = result if isinstance(result, BaseException) else None

        def fall_back() -> StepOutcome:
            self._supervisor.stand_down()
            return self._fallback.end_step(result, self._running_index)

        return self._supervise(partial(self._supervisor.end_step, result), fall_back)

    def finish(self, *, save_again: bool = False) -> RolledBack | None:
        """Make the last audit and checkpoint. `save_again` says that the state has changed since the step."""
        return self._supervise(partial(self._supervisor.finish, save_again=save_again), self._fallback.finish)

    def without_trace(self) -> AbstractContextManager[None]:
        """Between steps, take back what the code inside does to schedulers, buffers and generators."""
        return self._supervisor.without_trace()


class ReplayingSession(Session):
    """The session of a front end that has its step as a function, and so lets the guard run it."""

    def __init__(
        self,
        form: ReplayingForm,
        barrier: Barrier,
        supervisor: Supervisor,
        fallback: Fallback,
        gate: Gate,
        progress: Progress,
    ) -> None:
        super().__init__(barrier, supervisor, fallback, gate, progress)
        self._form = form

    @contextmanager
    def replaying(self, rerun: Rerun) -> Iterator[None]:
        """Guard one stretch of training with this step and data. It hooks the optimizers, and SIGTERM."""
        self._step = rerun.step
        self._form.follow(rerun)
        with self._gate.hooked(self.before_update), deferring_sigterm(), self.guarding():
            yield

    def run_step(self, batch: Batch) -> StepOutcome:
        """Begin the step, run it and end it."""
        if outcome := self.begin_step(batch):
            return outcome
        unreadable = batch.unreadable
        if unreadable is not None and not (unreadable.has_stand_in and self._barrier.is_on(SUPERVISION)):
            return self.end_step(unreadable.error)
        argument = self._supervise(batch.take, lambda: batch.pristine)
        return self.end_step(result_of(partial(self._step, argument)))

    def run_skipped(self, batch: Batch) -> None:
        """Run the step that `begin_step` has just passed over, with no update, for what else it does."""
        self._supervise(partial(self._form.run_skipped, batch), _nothing)


def _nothing() -> None:
    return None
