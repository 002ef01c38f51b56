"""The bookkeeping of a step that stands."""

import time

from guard.records import Activity, Step, StepReport
from guard_agents.audits.auditor import Auditor
from guard_agents.comm.collective import collective
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.engine.outcomes import Committed
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult


class Committer:
    """Moves the run past an accepted step, and tells the audits and the coordinator of it."""

    def __init__(
        self,
        progress: Progress,
        auditor: Auditor,
        coordinator: CoordinatorClient,
        heartbeat: Heartbeat,
    ) -> None:
        self._progress = progress
        self._auditor = auditor
        self._coordinator = coordinator
        self._heartbeat = heartbeat
        self._started = time.monotonic()

    def start_clock(self) -> None:
        """A step's time includes the work that is due before it."""
        self._started, self._heartbeat.step = time.monotonic(), self._progress.index
        self._heartbeat.enter(Activity.SAVING)

    @collective
    def commit(self, result: StepResult, epoch: int) -> Committed:
        context, verdict = result
        self._progress.commit()
        if not verdict.failed:
            self._auditor.observe(context.index, result)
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
        )
        self._coordinator.report(report)
        return Committed(Step(context.index, epoch, verdict.loss, context.metrics))
