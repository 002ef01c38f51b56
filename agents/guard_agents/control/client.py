"""The agent's dealings with the coordinator, and the record of incidents that every rank keeps."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from guard import policy
from guard.assignment import ADDRESS_VARIABLE, Assignment
from guard.config import GuardConfig
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.errors import CoordinatorUnavailable, UsageError
from guard.records import (
    CheckpointReport,
    Command,
    Directive,
    Fault,
    Incident,
    Kind,
    Outcome,
    Overrides,
    StepReport,
    Worker,
)
from guard.records.base import new_id
from guard.run_folder import RunFolder, RunRecord
from guard.wire.link import Link
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.control.record_writer import RecordWriter

log = logging.getLogger("guard")

_REGISTER_SECONDS = 6.0
_MOST_HEARTBEAT_SECONDS = 5.0


class CoordinatorClient:
    """Rank 0 speaks for the run. The methods that change the record are collectives."""

    def __init__(
        self,
        folder: RunFolder,
        config: GuardConfig,
        assignment: Assignment | None,
        ranks: Collectives,
        heartbeat: Heartbeat,
    ) -> None:
        self.folder = folder
        self.supervised = assignment is not None
        self._config = config
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._job = assignment.job if assignment else ranks.gather(new_id())[0]
        self._attempt = assignment.attempt if assignment else 0
        self._record = RunRecord()
        self._topics: dict[Any, str] = {}
        self._link: Link | None = None
        self._held = contextlib.ExitStack()
        self.record_writer = RecordWriter(folder)

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return self._record.incidents

    def open(self) -> Overrides:
        """Claim the run, and learn what was decided for it so far."""
        self._address: str | None = None
        try:
            self._record = self._ranks.from_first(RunRecord, self._register)
        except BaseException:
            self.close(Outcome.FAILED)
            raise
        address, host = self._ranks.gather([self._address, self._ranks.host])[0]
        in_reach = (
            os.environ.get(ADDRESS_VARIABLE) or host == self._ranks.host
        )  # an embedded one is on loopback
        if self._ranks.rank > 0 and in_reach:
            self._connect(address, self._record.run_id)
        self._topics = {_topic_of(incident): incident.id for incident in self._record.incidents}
        return self._record.overrides

    def _register(self) -> RunRecord:
        folder = self.folder
        try:
            if folder.local_path is not None:
                folder.local_path.mkdir(parents=True, exist_ok=True)
            record = folder.read_record() or RunRecord()
        except OSError as error:
            raise UsageError(f"cannot use {folder.url} as the run folder: {error}") from None
        self._address = os.environ.get(ADDRESS_VARIABLE) or self._embed_coordinator()
        link = self._connect(self._address, record.run_id)
        try:
            record = link.register(self._config, record, _REGISTER_SECONDS, folder=folder)
        except CoordinatorUnavailable as error:
            log.warning("starting without the coordinator: %s", error)
        self.record_writer.write(record)
        self.record_writer.flush()
        return record

    def _embed_coordinator(self) -> str:
        home = self.folder.local_path or Path(self._held.enter_context(tempfile.TemporaryDirectory()))
        return self._held.enter_context(EmbeddedCoordinator(home, metrics=self._config.metrics)).address

    def _connect(self, address: str, run_id: str) -> Link:
        ranks = self._ranks
        worker = Worker(
            run=self.folder.name,
            run_id=run_id,
            job=self._job,
            attempt=self._attempt,
            rank=ranks.rank,
            world_size=ranks.size,
            host=ranks.host,
            pid=os.getpid(),
            supervised=self.supervised,
        )
        interval = min(self._config.hang_timeout / 8, _MOST_HEARTBEAT_SECONDS)
        self._link = Link(address, worker, self._heartbeat.pulse, heartbeat=interval)
        return self._link

    def close(self, outcome: Outcome) -> None:
        link, self._link = self._link, None
        self.record_writer.flush()
        if link is not None:
            link.close(outcome)
        self._held.close()

    def report(self, item: StepReport | CheckpointReport) -> None:
        if self._link is not None and self._ranks.rank == 0:
            self._link.report(item)

    @property
    def command_waiting(self) -> bool:
        return self._link is not None and self._link.command_waiting

    def take_command(self) -> Command | None:
        command = self._link.take_command() if self._link else None
        return next(iter(self._ranks.share(Command, [command] if command else [])), None)

    def take_notices(self) -> None:
        """Add the coordinator's own warnings, such as of a straggler, to the record."""
        for incident in self._ranks.share(Incident, self._link.take_notices() if self._link else []):
            self.note(incident, topic=incident.id)

    def decide(self, fault: Fault, overrides: Overrides, *, essential: bool = True) -> Directive | None:
        """None when the coordinator is down and the run can do without the decision."""
        directives = self._ranks.share(
            Directive, self._ask(fault, overrides, essential) if self._ranks.rank == 0 else []
        )
        return directives[0] if directives else None

    def _ask(self, fault: Fault, overrides: Overrides, essential: bool) -> list[Directive]:
        assert self._link is not None
        if directive := policy.decide_locally(fault, overrides, self._config):
            return [directive]
        try:
            return [self._link.decide(fault, overrides, self._config.decision_timeout if essential else 1.0)]
        except CoordinatorUnavailable:
            return [policy.halt_without_coordinator(fault, overrides, self._config)] if essential else []

    def confirm(self, directive: Directive, step: int) -> None:
        if self._link is not None:
            self._link.confirm(directive.id, step)

    def warn(self, kind: Kind, step: int, text: str, *, topic: str | None = None, **fields: Any) -> None:
        incident = Incident(step=step, kind=kind, message=f"{text}.", **fields)
        self.note(self._ranks.share(Incident, [incident])[0], topic=topic)

    def note(
        self, incident: Incident, overrides: Overrides | None = None, topic: str | None = None
    ) -> Incident:
        """Add an incident that all ranks hold. A repeat is counted on the first of its kind."""
        key = (incident.kind, topic) if topic else _topic_of(incident)
        incidents = {each.id: each for each in self._record.incidents}
        if first := incidents.get(self._topics.get(key, "")):
            incident = first.replace(count=first.count + 1)
        self._topics[key] = incident.id
        incidents[incident.id] = incident
        self._record = self._record.replace(
            incidents=tuple(incidents.values()), overrides=overrides or self._record.overrides
        )
        if self._ranks.rank == 0:
            if incident.count == 1:
                log.warning("%s", incident, extra={"incident": incident})
            if self._link is not None:
                self._link.report(incident)
            self.record_writer.write(self._record)
        return incident


def _topic_of(incident: Incident) -> Any:
    """Warnings merge by subject, and a batch that is skipped again after a restore is the same incident."""
    if incident.actions == ("skip",):
        return incident.kind, incident.step
    is_warning = not incident.actions and incident.kind not in (
        Kind.COMMAND,
        Kind.QUIET_STRETCH,
        Kind.RESIZED,
    )
    return (incident.kind, incident.where) if is_warning else incident.id
