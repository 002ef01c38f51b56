"""What a report says about a run. `guard report --json` prints exactly this."""

from time import time as now

from guard.records import (
    CheckpointReport,
    CheckpointState,
    Evidence,
    Incident,
    Record,
    Settings,
    StepReport,
)
from guard.report.branches import Branch, branches_of
from guard.wire.messages import History, Totals

VERSION = 1


class ExplainedIncident(Incident):
    """An incident with the evidence for it and the target of its rollback."""

    evidence: Evidence | None = None
    """What the coordinator decided on. A skip, a retry or a warning has it in its message only."""
    rollback_to: int | None = None


class TimeSpent(Totals):
    """A run's totals, with the time that faults cost it."""

    lost_seconds: float
    """In recoveries, and in steps that were trained again."""
    useful_ratio: float | None


class Report(Record):
    """All that a report shows of a run."""

    version: int = VERSION
    name: str
    run_id: str
    state: str
    generated: float
    last_step: StepReport | None
    settings: Settings
    healthy_checkpoint: CheckpointReport | None
    time: TimeSpent | None
    """None without a journal, as is the last step. The checkpoints and branches are then empty."""
    incidents: tuple[ExplainedIncident, ...]
    checkpoints: tuple[CheckpointReport, ...]
    branches: tuple[Branch, ...]


def summarise(history: History, state: str | None = None) -> Report:
    """Build the report. `state` is from the coordinator, which alone tells a running job from a lost one."""
    healthy = (each for each in history.checkpoints if each.state is CheckpointState.HEALTHY)
    return Report(
        name=history.name,
        run_id=history.run_id,
        state=history.outcome or state or "unknown",
        generated=now(),
        last_step=max(history.steps, key=lambda step: step.time, default=None),
        settings=history.overrides.latest,
        healthy_checkpoint=max(healthy, key=lambda checkpoint: checkpoint.step, default=None),
        time=_time_spent(history.totals) if history.totals.steps else None,
        incidents=_explained(history),
        checkpoints=history.checkpoints,
        branches=branches_of(history.steps, history.overrides),
    )


def _time_spent(totals: Totals) -> TimeSpent:
    lost = totals.repeated_seconds + totals.recovery_seconds
    return TimeSpent(**dict(totals), lost_seconds=lost, useful_ratio=totals.useful_share)


def _explained(history: History) -> tuple[ExplainedIncident, ...]:
    evidence = {fault.incident.id: fault.evidence for fault in history.faults}
    targets = {directive.id: directive.rollback_to for directive in history.directives}
    return tuple(
        ExplainedIncident(**dict(each), evidence=evidence.get(each.id), rollback_to=targets.get(each.id))
        for each in history.incidents
    )
