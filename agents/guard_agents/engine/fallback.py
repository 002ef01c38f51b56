"""What is left of a session once an error of the guard's own has ended its supervision."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from guard import policy
from guard.config import GuardConfig
from guard.endings import Halted, Preempted
from guard.records import Action, Activity, Incident, Kind, Step
from guard.text.messages import compose
from guard_agents.comm.barrier import Barrier, Part, PartFailure, message_of
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.engine.commit import RECORDS
from guard_agents.engine.form import Form
from guard_agents.engine.outcomes import Committed, RolledBack, Skipped, StepOutcome
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.checks import is_scalar
from guard_agents.step.context import StepContext
from guard_agents.step.gate import VETO
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepRunner

UNDO = Part("undoing of steps", "A skipped step may still change buffers, schedulers and RNG state")
_RESTORING = Part("restoring", "No rollback is possible")
_SAVING = Part("schedule of checkpoints", "No more checkpoints are written")
_TIDYING = Part("tidying up after a step", "The guard's settings for one step may stay in effect")

_PREEMPTED_EXIT_CODE = 143


class Fallback:
    """Skips updates that are not finite and writes checkpoints, each for as long as it works.

    It shares no code path with the supervisor but the gate, the undo and the saving, and calls each of those
    through the barrier. With all of them off, the loop runs plain.
    """

    def __init__(
        self,
        form: Form,
        config: GuardConfig,
        barrier: Barrier,
        runner: StepRunner,
        points: RestorePoints,
        progress: Progress,
        coordinator: CoordinatorClient,
        heartbeat: Heartbeat,
        ranks: Collectives,
    ) -> None:
        self._form = form
        self._config = config
        self._barrier = barrier
        self._runner = runner
        self._points = points
        self._progress = progress
        self._coordinator = coordinator
        self._heartbeat = heartbeat
        self._ranks = ranks

    def between_steps(self) -> RolledBack | None:
        """Save if that is due, and end the run if it was told to."""
        self._barrier.alone(RECORDS, self._show_progress)
        if self._points.is_half_restored:
            return self._go_back(self._progress.index)
        is_preempted = self._form.is_told_to_end
        if not self._ranks.have_parted:
            is_preempted = self._barrier.essential(
                _SAVING, partial(self._save_if_due, is_preempted), lambda: is_preempted
            )
        if is_preempted:
            outcome = "was saved" if self._save_last() else "could not be saved"
            raise Preempted(_PREEMPTED_EXIT_CODE, f"step {self._progress.index} {outcome}")
        return None

    def begin_step(self, index: int) -> RolledBack | None:
        """Open the gate for the step at `index`, however far the supervisor got with it."""
        progress = self._progress
        self.leave_step()
        if progress.index < index or self._points.is_half_restored:
            return self._go_back(index)
        self._barrier.alone(VETO, self._runner.apply_settings, index, progress.overrides)
        self._barrier.alone(UNDO, self._runner.copy_for_undo)
        self._barrier.alone(VETO, self._runner.open_gate, index, progress.settings)
        return None

    def end_step(self, result: Any, index: int) -> StepOutcome:
        """End the step at `index`, however far the supervisor got with it."""
        context = self._runner.real_context
        self.leave_step()
        if isinstance(result, BaseException):
            raise result
        self._barrier.alone(_TIDYING, self._runner.answer_the_others)
        if self._progress.index < index or self._points.is_half_restored:
            return self._go_back(index)
        if context is not None and self._barrier.alone(VETO, _was_vetoed, context):
            return self._skip(index)
        if self._progress.index == index:
            self._progress.commit()
        values = result if isinstance(result, Mapping) else {"loss": result}
        metrics = {name: float(_detached(value)) for name, value in values.items() if is_scalar(value)}
        loss = metrics.pop("loss", math.nan)
        return Committed(Step(index, self._form.epoch, loss, metrics))

    def leave_step(self) -> None:
        """Close the gate, if it is open."""
        self._barrier.alone(_TIDYING, self._runner.leave)

    def finish(self) -> None:
        self._save_last()

    def _go_back(self, index: int) -> RolledBack:
        """Leave a replay or a restore that was cut short, whose state may be a mixture of two steps."""
        tree = self._barrier.together(_RESTORING, self._points.go_back, index)
        if tree is None:
            self._halt(
                "the guard failed in the middle of a rollback, and left the state half restored",
                "do not use the weights in memory. Start the job again, to resume from a checkpoint",
            )
        step = tree["run"]["index"]
        text = compose(
            "the guard failed in the middle of a rollback or a replay",
            action=f"the model and optimizer are back at step {step}",
            advice="restart the job to switch all of the guard's checks back on",
        )
        self._note(Incident(step=index, kind=Kind.GUARD_FAILURE, message=text, actions=(Action.ROLLBACK,)))
        return RolledBack(self._progress.index)

    def _save_if_due(self, is_preempted: bool) -> bool:
        """Return whether any rank was told to end."""
        preempted, due = self._ranks.sum([is_preempted, self._points.checkpoint_is_due])
        if due and not preempted:
            self._points.save()
            self._points.collect()
        return bool(preempted)

    def _save_last(self) -> bool:
        if self._ranks.have_parted:
            return False
        return self._barrier.essential(_SAVING, partial(self._points.save, final=True), lambda: False)

    def _skip(self, index: int) -> Skipped:
        progress = self._progress
        self._barrier.alone(UNDO, self._form.undo_vetoed_step)
        if not progress.overrides.skips(index):
            if not policy.may_skip(index, progress.overrides, self._config):
                self._halt(
                    "too many steps have NaN or inf gradients",
                    "restart the job, so that the guard's diagnosis is back on and can look for the cause",
                )
            skipped = tuple(sorted({*progress.overrides.skipped, index}))
            progress.overrides = progress.overrides.replace(skipped=skipped)
            text = compose(
                "a gradient is NaN, inf or extreme",
                action="skipped the update, with no diagnosis, since that part of the guard is off",
                advice="look at this step's batch",
            )
            self._note(Incident(step=index, kind=Kind.NON_FINITE, message=text, actions=(Action.SKIP,)))
        progress.index = index + 1
        return Skipped()

    def _halt(self, reason: str, advice: str) -> NoReturn:
        text = compose(reason, action="halted", advice=advice)
        incident = Incident(
            step=self._progress.index, kind=Kind.GUARD_FAILURE, message=text, actions=(Action.HALT,)
        )
        self._note(incident)
        raise Halted(incident)

    def _note(self, incident: Incident) -> None:
        self._barrier.alone(RECORDS, self._coordinator.note, incident, self._progress.overrides)

    def _show_progress(self) -> None:
        self._heartbeat.step = self._progress.index
        self._heartbeat.enter(Activity.USER_CODE)


def report_failure(coordinator: CoordinatorClient, progress: Progress, failure: PartFailure) -> None:
    """Record that a part is switched off."""
    incident = Incident(
        step=progress.index,
        kind=Kind.GUARD_FAILURE,
        message=message_of(failure),
        rank=failure.rank,
        source=failure.source,
    )
    coordinator.note(incident, topic=failure.part)


def _was_vetoed(context: StepContext) -> bool:
    context.reads.finish()
    return context.vetoed and not context.landed


def _detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value
