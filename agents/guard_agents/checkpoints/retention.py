"""The one rule for which restore points are kept, whoever wrote them and wherever they lie."""

from collections.abc import Sequence
from typing import TypeVar

from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.disk_budget import Worth
from guard_agents.checkpoints.stage_ends import kept_stage_ends, stage_ends

T = TypeVar("T")

NEWEST_ON_PROBATION = 2
"""What a crash resumes from, and its fallback."""
UNFIT_KEPT = 2
"""For a post-mortem."""


def needed(proven: Sequence[T], on_probation: Sequence[T], *, keep: int = 1, newest: int = 1) -> list[T]:
    """Return the restore points that a rollback may need. All three lists are oldest first.

    `proven` are those that training has stayed well after, and `on_probation` the sound ones since. Needed
    are the last `keep` of the former, and the `newest` of the latter. So is the next to be proven, or none
    ever would be where they are made often.
    """
    return [*proven[-keep:], *on_probation[:1], *on_probation[1:][-newest:]]


def expired(reports: Sequence[CheckpointReport], keep: int) -> list[CheckpointReport]:
    """Return those of the guard's own checkpoints, listed oldest first, that are no longer kept."""
    healthy, on_probation = _sound(reports)
    unfit = _in_state(reports, CheckpointState.REJECTED, CheckpointState.WRITTEN)
    kept = [
        *needed(healthy, on_probation, keep=max(keep, 1), newest=NEWEST_ON_PROBATION),
        *kept_stage_ends(reports, at_least=keep),
        *unfit[-UNFIT_KEPT:],
    ]
    return [report for report in reports if report not in kept]


def by_worth(reports: Sequence[CheckpointReport]) -> list[tuple[CheckpointReport, Worth]]:
    """Return the guard's own checkpoints in the order in which they give way on a full disk."""
    healthy, on_probation = _sound(reports)
    last = [*on_probation[-1:], *healthy[-1:]]
    way_back = [*needed(healthy, on_probation), *stage_ends(reports).values()]
    others = [report for report in reports if report not in last]
    return [
        *((report, Worth.SURPLUS) for report in others if report not in way_back),
        *((report, Worth.WAY_BACK) for report in others if report in way_back),
        *((report, Worth.LAST) for report in last),
    ]


def _sound(reports: Sequence[CheckpointReport]) -> tuple[list[CheckpointReport], list[CheckpointReport]]:
    """Return the healthy ones, and the verified ones that were written after those."""
    healthy = _in_state(reports, CheckpointState.HEALTHY)
    since = reports[reports.index(healthy[-1]) :] if healthy else reports
    return healthy, _in_state(since, CheckpointState.VERIFIED)


def _in_state(reports: Sequence[CheckpointReport], *states: CheckpointState) -> list[CheckpointReport]:
    return [report for report in reports if report.state in states]
