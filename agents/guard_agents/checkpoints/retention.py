"""Which checkpoints may go."""

from collections.abc import Sequence

from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.stage_ends import kept_stage_ends

NEWEST_ON_PROBATION = 2
UNFIT_KEPT = 2


def expired(reports: Sequence[CheckpointReport], keep: int) -> list[CheckpointReport]:
    """Of checkpoints listed oldest first, those that are no longer needed."""

    def positions(*states: CheckpointState) -> list[int]:
        return [position for position, report in enumerate(reports) if report.state in states]

    stage_ends = kept_stage_ends(reports, at_least=keep)
    healthy = positions(CheckpointState.HEALTHY)
    on_probation = [at for at in positions(CheckpointState.VERIFIED) if not healthy or at > healthy[-1]]
    kept = {
        *map(reports.index, stage_ends),
        *healthy[-max(keep, 1) :],
        *on_probation[:1],  # the next to become healthy, however often checkpoints are written
        *on_probation[-NEWEST_ON_PROBATION:],  # what a crash resumes from, and its fallback
        *positions(CheckpointState.REJECTED, CheckpointState.WRITTEN)[-UNFIT_KEPT:],  # for a post-mortem
    }
    return [report for position, report in enumerate(reports) if position not in kept]
