"""The run's incidents and overrides, as every rank holds them."""

from collections.abc import Hashable

from guard.records import Incident, Kind, Overrides
from guard.runs.run_folder import RunRecord

_NEVER_MERGED = (Kind.COMMAND, Kind.QUIET_STRETCH, Kind.RESIZED)


class IncidentLog:
    """Adds incidents to a run's record, and counts a repeat on the first of its kind."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self._first_of = {_topic_of(incident): place for place, incident in enumerate(record.incidents)}
        self._place_of = {incident.id: place for place, incident in enumerate(record.incidents)}

    def add(self, incident: Incident, overrides: Overrides | None, topic: str | None) -> Incident:
        key = (incident.kind, topic) if topic else _topic_of(incident)
        earlier = self.record.incidents
        if key in self._first_of:
            first = earlier[self._first_of[key]]
            incident = first.replace(count=first.count + 1)
        place = self._place_of.setdefault(incident.id, len(earlier))
        self._first_of[key] = place
        self.record = self.record.replace(
            incidents=(*earlier[:place], incident, *earlier[place + 1 :]),
            overrides=overrides or self.record.overrides,
        )
        return incident

    def correct(self, incident: Incident) -> None:
        """Put a new version in the place of the incident that has its id."""
        incidents = tuple(incident if each.id == incident.id else each for each in self.record.incidents)
        self.record = self.record.replace(incidents=incidents)


def _topic_of(incident: Incident) -> Hashable:
    """Warnings merge by subject, and a batch that is skipped again after a restore is the same incident."""
    if incident.actions == ("skip",):
        return incident.kind, incident.step
    is_warning = not incident.actions and incident.kind not in _NEVER_MERGED
    return (incident.kind, incident.where) if is_warning else incident.id
