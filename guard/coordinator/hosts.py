"""Names the hosts that keep producing faults."""

from collections import defaultdict

from guard.records import Action, Incident, Kind
from guard.text.messages import NO_ACTION, compose

STRIKES = 3
MEMORY_SECONDS = 24 * 3600.0


class FaultyHosts:
    """A strike is a fault that points at the machine: a step that passed when retried, a loss or a hang."""

    def __init__(self) -> None:
        self._strikes: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def note(self, incident: Incident) -> Incident | None:
        """Count the incident against its host, and return a warning if that makes the host faulty."""
        # An exception that passes on a retry is a want of memory, which is the job's doing.
        was_glitch = Action.RETRY in incident.actions and incident.kind is not Kind.STEP_ERROR
        is_strike = was_glitch or incident.kind in (Kind.WORKER_LOST, Kind.HANG)
        if not (is_strike and incident.host):
            return None
        strikes = self._strikes[incident.host]
        strikes[incident.id] = incident.time
        if len(strikes) > STRIKES:
            del strikes[min(strikes, key=strikes.__getitem__)]
        if not self._is_faulty(incident.host, incident.time):
            return None
        return Incident(
            step=incident.step,
            kind=Kind.FAULTY_HOST,
            host=incident.host,
            message=compose(
                f"Host {incident.host} has had {STRIKES} retried steps, lost workers or hangs within a day",
                action=NO_ACTION,
                advice="have its hardware checked, and keep jobs off it until then",
            ),
        )

    def faulty(self, now: float) -> tuple[str, ...]:
        return tuple(sorted(host for host in self._strikes if self._is_faulty(host, now)))

    def _is_faulty(self, host: str, now: float) -> bool:
        return sum(now - time <= MEMORY_SECONDS for time in self._strikes[host].values()) >= STRIKES
