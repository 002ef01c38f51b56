"""The one object through which the rest of the agent deals with the coordinator and the run's record."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from guard.config import GuardConfig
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
from guard.runs.assignment import ADDRESS_VARIABLE, Assignment
from guard.runs.fence import RunLost
from guard.runs.run_folder import RunFolder, RunRecord
from guard.text.messages import compose
from guard.wire.client import InProcess
from guard.wire.link import Link
from guard.wire.messages import Decision
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.control.incident_log import IncidentLog
from guard_agents.control.incident_printer import IncidentPrinter
from guard_agents.control.leader import Leader
from guard_agents.control.leader_watch import LeaderWatch
from guard_agents.control.relay import HeartbeatForwarder, HeartbeatSender, carriers

_MOST_HEARTBEAT_SECONDS = 5.0


class CoordinatorClient:
    """Each rank's handle on the run. Rank 0 speaks for all, and shares what it learns."""

    def __init__(
        self,
        folder: RunFolder,
        config: GuardConfig,
        assignment: Assignment | None,
        ranks: Collectives,
        heartbeat: Heartbeat,
        on_incident: Callable[[Incident, Sequence[Incident], Overrides], None] = lambda *_: None,
    ) -> None:
        self.folder = folder
        launch = assignment if assignment and assignment.supervised else None
        self.supervised = launch is not None
        self._config = config
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._on_incident = on_incident
        self._interval = min(config.hang_timeout / 8, _MOST_HEARTBEAT_SECONDS)
        self._worker = Worker(
            run=folder.name,
            run_id="",
            job=launch.job if launch else ranks.gather(new_id())[0],
            attempt=launch.attempt if launch else 0,
            rank=ranks.rank,
            world_size=ranks.size,
            host=ranks.host,
            pid=os.getpid(),
            supervised=self.supervised,
        )
        self._fence = folder.fence_for(self._worker.job, self._worker.attempt)
        self._log = IncidentLog(RunRecord())
        self._printer = IncidentPrinter()
        self.unprinted: set[str] = set()
        """The ids of the incidents that are only for the record."""
        self._was_opened = False
        self._leader: Leader | None = None
        self._link: Link | None = None
        self._sender: HeartbeatSender | None = None
        self._forwarder: HeartbeatForwarder | None = None
        self._leader_watch: LeaderWatch | None = None

    @property
    def run_id(self) -> str:
        return self._log.record.run_id

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return self._log.record.incidents

    def open(self) -> Overrides:
        """Claim the run, and learn what was decided for it so far."""
        try:
            record = self._ranks.from_first(RunRecord, self._lead)
            self._log = IncidentLog(record)
            self._was_opened = True
            self._start_heartbeats(self._worker.replace(run_id=record.run_id))
        except BaseException:
            self.close(Outcome.FAILED)
            raise
        return record.overrides

    def _lead(self) -> RunRecord:
        remembered = self._log.record if self._was_opened else None
        self._leader = Leader(self.folder, self._config, self._worker, self._connect, remembered)
        self._link = self._leader.link
        return self._leader.record

    def _connect(self, address: str, worker: Worker, in_process: InProcess | None = None) -> Link:
        is_carried = self._sender.is_carried if self._sender else None
        return Link(
            address,
            worker,
            self._heartbeat.pulse,
            heartbeat=self._interval,
            is_carried=is_carried,
            in_process=in_process,
        )

    def _start_heartbeats(self, worker: Worker) -> None:
        """Route the heartbeats. A rank that another carries keeps a link in reserve, if it can."""
        embedded = self._leader.embedded_address if self._leader else None
        gathered = self._ranks.gather([worker.host, embedded, f"guard/heartbeats/{new_id()}"])
        host, embedded, channel = gathered[0]
        address = embedded or os.environ.get(ADDRESS_VARIABLE)
        if not address:
            return
        rank = worker.rank
        routes = carriers([each for each, *_ in gathered], embedded=bool(embedded))
        # Two more hops, each half as long as a heartbeat may be, keep a carried one well within the timeout.
        interval = min(self._config.hang_timeout / 16, _MOST_HEARTBEAT_SECONDS)
        if routes[rank] != rank:
            self._sender = HeartbeatSender(channel, worker, routes[rank], self._heartbeat.pulse, interval)
        if rank > 0 and (worker.host == host or not embedded):
            self._link = self._connect(address, worker)
        carried = [other for other, carrier in enumerate(routes) if carrier == rank != other]
        if carried and self._link:
            self._forwarder = HeartbeatForwarder(channel, rank, carried, self._link, interval)
        if embedded and rank == 1:
            timeout = self._config.hang_timeout
            self._leader_watch = LeaderWatch(self._heartbeat.pulse, self._heard_at, host, timeout)

    def _heard_at(self) -> float:
        return max(route.heard_at for route in (self._link, self._sender) if route)

    def close(self, outcome: Outcome) -> None:
        """End this rank's part. It is no collective, and waits only briefly for anything."""
        if self._leader_watch:
            self._leader_watch.close()
            self._leader_watch = None
        forwarder = self._forwarder
        sender = self._sender
        last = self._leader or self._link
        self._forwarder = self._leader = self._sender = self._link = None
        if forwarder:
            forwarder.close()
        for route in (sender, last):
            if route:
                route.close(outcome)

    def report(self, item: StepReport | CheckpointReport) -> None:
        if self._leader:
            self._leader.report(item)

    def retry_writes(self) -> None:
        """Storage answers again, so a write of the run's record that failed need not wait for its turn."""
        if self._leader:
            self._leader.retry_writes()

    @property
    def command_waiting(self) -> bool:
        """True on rank 0 when all ranks should call `take_command`."""
        return bool(self._fence.loss or (self._link and self._link.command_waiting))

    @property
    def hang(self) -> Incident | None:
        """The hang that stands and that no launcher acts on, if this rank has a link. For any thread."""
        link = self._link
        return link.hang if link else None

    def raise_if_lost(self) -> None:
        """Raises `RunLost` if a write of this rank has found that the run has passed to another job."""
        if self._fence.loss:
            raise self._fence.loss

    def take_command(self) -> Command | None:
        """Raises `RunLost` on every rank if the run has passed to another job."""
        loss = self._ranks.gather(str(self._fence.loss or ""))[0]
        if loss:
            raise RunLost(loss)
        command = self._link.take_command() if self._link else None
        return next(iter(self._ranks.share(Command, [command] if command else [])), None)

    def take_notices(self) -> None:
        """Add the coordinator's own warnings, such as of a straggler, to the record."""
        for incident in self._ranks.share(Incident, self._link.take_notices() if self._link else []):
            self.note(incident, topic=incident.id)

    def decide(self, fault: Fault, overrides: Overrides, *, essential: bool = True) -> Directive:
        """Return the fault's directive on every rank. Without a coordinator, rank 0 uses the same policy.

        It first waits `decision_timeout` for an `essential` decision, and a moment for any other.
        """
        directives = [self._leader.decide(fault, overrides, patient=essential)] if self._leader else []
        return self._ranks.share(Directive, directives)[0]

    def refuse(self, order: Fault, overrides: Overrides, reason: str) -> None:
        """Answers an operator's order that the job turned out to be unable to carry out."""
        incident = order.incident.adding(action=f"refused, because {reason}")
        incident = self.note(self._ranks.share(Incident, [incident])[0])
        if self._leader:
            directive = Directive(incident=incident, overrides=overrides)
            self._leader.hand_over(Decision(fault=order, overrides=overrides, directive=directive))

    def confirm(self, directive: Directive, step: int) -> None:
        for route in (self._sender, self._link):
            if route:
                route.confirm(directive.id, step)

    def warn(self, kind: Kind, step: int, text: str, *, topic: str | None = None, **fields: Any) -> None:
        """Add a warning, in rank 0's words. `text` is a headline, or a whole message."""
        incident = Incident(step=step, kind=kind, message=compose(text), **fields)
        self.note(self._ranks.share(Incident, [incident])[0], topic=topic)

    def correct(self, incident: Incident) -> None:
        """Replace an earlier incident, on every rank."""
        self._log.correct(incident)
        if self._leader:
            self._leader.publish(incident, self._log.record)

    def note_quietly(self, incident: Incident, overrides: Overrides) -> Incident:
        """Add an incident that is not printed, and that keeps no later one of its kind from being so."""
        self.unprinted.add(incident.id)
        return self.note(incident, overrides, topic="unprinted")

    def note(
        self, incident: Incident, overrides: Overrides | None = None, topic: str | None = None
    ) -> Incident:
        """Add an incident that all ranks hold. A repeat is counted on the first of its kind."""
        incident = self._log.add(incident, overrides, topic)
        is_printed = self._link is not None and incident.id in self._link.printed_hangs
        is_news = incident.count == 1 and not is_printed
        if self._ranks.rank == 0 and is_news and incident.id not in self.unprinted:
            self._printer.print(incident)
        if self._leader:
            self._leader.publish(incident, self._log.record)
        if incident.count == 1:
            self._on_incident(incident, self.incidents, self._log.record.overrides)
        return incident
