"""The bookkeeping of a step that stands."""

import time

from guard.records import Activity, Step, StepReport
from guard_agents.audits.auditor import Auditor
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.engine.outcomes import Committed
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult

RECORDS = Part("reporting", "Metrics, and the record of the run, may miss what happens from here on")


class Committer:
    """Moves the run past an accepted step, and tells the audits and the coordinator of it."""

    def __init__(
        self,
        barrier: Barrier,
        progress: Progress,
        auditor: Auditor,
        coordinator: CoordinatorClient,
        heartbeat: Heartbeat,
    ) -> None:
        self._barrier = barrier
        self._progress = progress
        self._auditor = auditor
        self._coordinator = coordinator
        self._heartbeat = heartbeat
        self._started = time.monotonic()

    def start_clock(self) -> None:
        """A step's time includes the work that is due before it."""
        self._started, self._heartbeat.step = time.monotonic(), self._progress.index
        self._heartbeat.enter(Activity.SAVING)

    def commit(self, result: StepResult, epoch: int) -> Committed:
        context, verdict = result
        self._progress.commit()
        if not verdict.failed:
            self._auditor.observe(context.index, result)
        self._barrier.alone(RECORDS, self._report, result)
        return Committed(Step(context.index, epoch, verdict.loss, context.metrics))

    def _report(self, result: StepResult) -> None:
        context, verdict = result
        seconds = time.monotonic() - self._started
        report = StepReport(
            step=context.index,
            revision=self._progress.overrides.revision,
            time=time.time(),
            seconds=seconds,
            guard_seconds=max(0.0, seconds - context.seconds - self._heartbeat.fetch_seconds),
            loss=verdict.loss,
            grad_norm=verdict.grad_norm,
            lr=verdict.lr and verdict.lr * context.settings.lr_factor,
            loss_scale=verdict.scale,
            sparsity=verdict.sparsity,
            updates=self._progress.updates,
        )
        self._coordinator.report(report)
