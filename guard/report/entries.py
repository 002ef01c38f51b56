"""Ranks incidents and folds repeats together, so that a thousand skips cannot bury one halt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from guard.records import Action, Kind
from guard.report.summary import ExplainedIncident, Report

Gravity = Literal["halt", "remedy", "routine", "warning"]

_ROUTINE = {Action.SKIP, Action.RETRY}


@dataclass(frozen=True)
class Entry:
    """One incident, or all the skips, retries or warnings that are alike."""

    incidents: list[ExplainedIncident]
    """Oldest first."""

    @property
    def latest(self) -> ExplainedIncident:
        return self.incidents[-1]

    @property
    def gravity(self) -> Gravity:
        return gravity_of(self.latest)

    @property
    def times(self) -> int:
        return sum(incident.count for incident in self.incidents)


def gravity_of(incident: ExplainedIncident) -> Gravity:
    if not incident.actions:
        return "warning"
    if _ROUTINE.issuperset(incident.actions):
        return "routine"
    return "halt" if Action.HALT in incident.actions and incident.kind is not Kind.COMMAND else "remedy"


def entries_of(incidents: Sequence[ExplainedIncident]) -> list[Entry]:
    """Newest first."""
    alike: dict[object, list[ExplainedIncident]] = {}
    for incident in incidents:
        stands_alone = gravity_of(incident) in ("halt", "remedy") or incident.kind is Kind.COMMAND
        likeness = (incident.kind, incident.actions, incident.phase, incident.where, incident.source)
        alike.setdefault(incident.id if stands_alone else likeness, []).append(incident)
    return sorted(map(Entry, alike.values()), key=lambda entry: -entry.latest.time)


def halting_incident(report: Report) -> ExplainedIncident | None:
    """Return why the run is down now. A halt that the run was resumed after does not count."""
    halts = [incident for incident in report.incidents if gravity_of(incident) == "halt"]
    if halts and (
        report.state == "halted" or (report.state == "unknown" and halts[-1] is report.incidents[-1])
    ):
        return halts[-1]
    return None
