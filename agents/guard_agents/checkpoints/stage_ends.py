"""The checkpoints in which a call of `train` ended. A resumed script gets each back in its turn."""

import re
from collections.abc import Sequence

from guard.records import CheckpointReport

_MARK = re.compile(r"the end of stage (\d+)$")
_MOST_BYTES = 16 * 2**30


def mark_of(stage: int) -> str:
    """Return the `reason` under which such a checkpoint is recorded."""
    return f"the end of stage {stage}"


def stage_ends(reports: Sequence[CheckpointReport]) -> dict[int, CheckpointReport]:
    """Return the newest end of each stage, of checkpoints that are listed oldest first."""
    ends = {}
    for report in reports:
        if mark := _MARK.search(report.reason):
            ends[int(mark[1])] = report
    return ends


def stage_end_at(reports: Sequence[CheckpointReport], stage: int, step: int) -> CheckpointReport | None:
    """Return the end of a stage. One that trained no step has the end of the stage before it."""
    ends = stage_ends(reports)
    numbers = [number for number, report in ends.items() if number <= stage and report.step == step]
    return ends[max(numbers)] if numbers else None


def kept_stage_ends(reports: Sequence[CheckpointReport], at_least: int) -> list[CheckpointReport]:
    """Return those that stay. A script may call `train` in each epoch, and must not fill the disk by it."""
    kept: list[CheckpointReport] = []
    size = 0
    for _, report in sorted(stage_ends(reports).items()):
        size += report.size
        if len(kept) >= at_least and size > _MOST_BYTES:
            break
        kept.append(report)
    return kept
