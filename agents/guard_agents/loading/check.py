"""`guard check`: inspects a checkpoint, or each one in a folder."""

import os
from dataclasses import dataclass

from guard.records import CheckpointState
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.comparison import compare
from guard_agents.loading.findings import Finding, Inspection, error, info, warning
from guard_agents.loading.folders import Candidate, candidates, caveats, resolve
from guard_agents.loading.formats.detect import is_checkpoint
from guard_agents.loading.inspection import Progress, inspect_checkpoint


@dataclass(frozen=True)
class Check:
    """The result of `guard check` for one path."""

    inspections: list[Inspection]
    """For a folder of checkpoints, the last is about the folder itself."""
    newest_healthy: str | None = None


def check(
    path: str | os.PathLike[str],
    against: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Check:
    place = Folder.at(path)
    other = None if against is None else resolve(against)[0]
    if is_checkpoint(place):
        return Check([_compared(inspect_checkpoint(place, progress), place, other)])
    found = candidates(place)
    inspections, best = [], None
    for candidate in found:
        inspection = _inspect_candidate(candidate, progress)
        if inspection.is_side_file and not inspection.tensors:
            continue
        is_eligible = not inspection.is_side_file and candidate.state is not CheckpointState.REJECTED
        if best is None and inspection.healthy and is_eligible:
            best, inspection = candidate, _compared(inspection, candidate.path, other)
        inspections.append(inspection)
    summary = Inspection(path=str(place), findings=_summary(best, found))
    return Check([*inspections, summary], str(best.path) if best else None)


def _inspect_candidate(candidate: Candidate, progress: Progress | None) -> Inspection:
    inspection = inspect_checkpoint(candidate.path, progress)
    if any(finding.code == "rejected" for finding in inspection.errors):
        # The run has dealt with it already, so it does not count against the folder.
        return inspection.replace(findings=(warning("rejected", inspection.errors[0].message),))
    return inspection


def _compared(inspection: Inspection, place: Folder, other: Folder | None) -> Inspection:
    if other is None or any(
        finding.code in ("unreadable", "damaged", "rejected") for finding in inspection.errors
    ):
        return inspection
    return inspection.replace(findings=(*inspection.findings, *compare(place, other)))


def _summary(best: Candidate | None, found: list[Candidate]) -> tuple[Finding, ...]:
    if best is None:
        return (error("none_healthy", f"none of its {len(found)} checkpoints is healthy"),)
    newest = info("newest_healthy", f"the newest healthy checkpoint is {best.path.name}")
    if best.caveat is not None:
        return (newest, error("incomplete", best.caveat))
    return (newest, *(info("probation", caveat) for caveat in caveats(best, found)))
