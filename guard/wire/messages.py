"""The requests and replies of the coordinator's service. Each has a twin in protos/."""

import hashlib
from collections.abc import Iterable
from enum import StrEnum

from pydantic import Field

from guard.config import PruningConfig
from guard.policy.restarts import RestartBudget
from guard.records import (
    Activity,
    CheckpointReport,
    Command,
    Directive,
    Fault,
    Incident,
    Outcome,
    Overrides,
    Pulse,
    Record,
    Settings,
    StepReport,
    Worker,
)
from guard.runs.run_folder import RunRecord


class RegisterRequest(Record):
    """Rank 0's claim to a run's name, with what its folder remembers."""

    worker: Worker
    config_json: str
    """The keys that differ from their defaults."""
    record: RunRecord
    training: bool = False
    """The job is already under way with the record's overrides, so no others can replace them."""
    waited: float = 0.0
    """Seconds since the coordinator first answered with a `holder`."""
    dead_job: str | None = None
    """The holder's job, when the caller has seen that its process is gone."""
    folder: str | None = None
    """The run folder's path or URL."""


class RegisterReply(Record):
    """The run's record merged with the journal's, or who is in the way."""

    record: RunRecord | None = None
    holder: Worker | None = None
    """In place of a record: another job has the name and may be alive. Ask again shortly.

    It has no `run_id`, and only a digest for its `job`: with those ids a caller could speak for that job.
    """


class Confirmation(Record):
    """A rank has carried out a directive."""

    directive_id: str
    step: int


class Decision(Record):
    """A fault and its answer. Rank 0 hands over those that it had to make without the coordinator."""

    fault: Fault
    overrides: Overrides
    """Those in force before it."""
    directive: Directive


class RelayedHeartbeat(Record):
    """Of a rank that does not call the coordinator itself. Another of the same attempt carries it."""

    worker: Worker
    pulse: Pulse
    confirmations: tuple[Confirmation, ...] = ()
    outcome: Outcome | None = None


class SyncRequest(Record):
    """A heartbeat, with whatever waits to be reported. It is safe to deliver twice."""

    worker: Worker
    pulse: Pulse | None = None
    steps: tuple[StepReport, ...] = ()
    incidents: tuple[Incident, ...] = ()
    checkpoints: tuple[CheckpointReport, ...] = ()
    confirmations: tuple[Confirmation, ...] = ()
    outcome: Outcome | None = None
    """Set in the rank's last message."""
    decisions: tuple[Decision, ...] = ()
    relayed: tuple[RelayedHeartbeat, ...] = ()


class SyncReply(Record):
    """The answer to a heartbeat, with the coordinator's news."""

    registered: bool = True
    """If not, nothing was taken, and rank 0 has to register first."""
    commands: tuple[Command, ...] = ()
    pause: float = 0.0
    """A busy coordinator asks for at least this many seconds between heartbeats."""
    notices: tuple[Incident, ...] = ()
    """For rank 0: the latest warnings that the coordinator itself raised."""
    hang: Incident | None = None
    """For every rank, while the job stands still and no launcher acts on that."""
    announces_hang: bool = False
    """This rank is the one to print it: the lowest that is heard."""


class DecideRequest(Record):
    """Rank 0 asks what a fault leads to."""

    worker: Worker
    fault: Fault
    overrides: Overrides


class LostWorker(Record):
    """The end of an attempt. The incident has actions only if the launcher had to decide alone."""

    attempt: int
    incident: Incident


class SuperviseRequest(Record):
    """A launcher's poll, with whatever it has to report."""

    job: str
    attempt: int
    losses: tuple[LostWorker, ...] = ()
    incidents: tuple[Incident, ...] = ()
    outcome: Outcome | None = None


class SuperviseReply(Record):
    """What a launcher needs to know of its job."""

    registered: bool = True
    verdict: Incident | None = None
    """Why the attempt is over, and what follows."""
    step: int = 0
    budget: RestartBudget | None = None
    faulty_hosts: tuple[str, ...] = ()
    name: str = ""
    folder: str | None = None


class RunQuery(Record):
    """Selects a run; for a status, no name selects all."""

    name: str | None = None
    run_id: str | None = None
    """For a history. Unset, the latest run under the name."""
    incidents_only: bool = False


class RankStatus(Record):
    """One rank, as of its last heartbeat."""

    rank: int
    host: str
    pid: int
    step: int
    activity: Activity
    seconds: float
    """At this activity."""
    silence: float
    """Seconds since its last heartbeat."""
    site: str = ""
    """The user's `file:line`, once the activity has lasted long."""


class RunStatus(Record):
    """One run, as `guard status` shows it."""

    name: str
    run_id: str
    state: str
    """`running`, `lost` (silent, with no outcome) or an `Outcome`; `unknown` with no journal at hand."""
    attempt: int = 0
    world_size: int = 0
    live_ranks: int = 0
    last_step: StepReport | None = None
    settings: Settings
    pruning: PruningConfig | None = None
    """The schedule in force, whether configured or overridden."""
    incidents: int
    last_incident: Incident | None
    healthy_checkpoint: CheckpointReport | None = None
    ranks: tuple[RankStatus, ...] = ()
    """Given when one run is asked for."""
    hang: Incident | None = None
    """While the job stands still."""


class StatusReply(Record):
    """The runs that a query selects."""

    runs: tuple[RunStatus, ...]


class OrderRequest(Record):
    """Sent again with the same command, it only asks what became of it."""

    name: str
    command: Command
    wait: float = Field(0.0, ge=0, le=60)
    """Seconds to hold the answer back while the order is still open."""


class OrderState(StrEnum):
    """How far an operator's command has got."""

    WAITING = "waiting"
    DECIDED = "decided"
    APPLIED = "applied"
    REFUSED = "refused"
    EXPIRED = "expired"


class Order(Record):
    """An operator's command, and what became of it."""

    command: Command
    state: OrderState = OrderState.WAITING
    message: str = ""
    step: int | None = None
    """At which it took effect."""
    confirmed: int = 0
    """Ranks that have applied it."""
    world_size: int = 1

    @property
    def settled(self) -> bool:
        if self.state is OrderState.APPLIED:
            return self.confirmed >= self.world_size
        return self.state in (OrderState.REFUSED, OrderState.EXPIRED)


class Totals(Record):
    """Where a run's time went. Unlike the series, these sums are never thinned."""

    steps: int = 0
    step_seconds: float = 0.0
    guard_seconds: float = 0.0
    repeated_seconds: float = 0.0
    """The part of `step_seconds` that a rollback or a restart has lost, in steps repeated or just undone."""
    recoveries: int = 0
    recovery_seconds: float = 0.0
    """From the last step before each rollback, restart or other remedy to the first step after it."""

    @property
    def useful_share(self) -> float | None:
        total = self.step_seconds + self.recovery_seconds
        return max(0.0, self.step_seconds - self.repeated_seconds) / total if total > 0 else None


class History(Record):
    """All that the journal holds of a run, oldest first."""

    name: str
    run_id: str
    outcome: Outcome | None = None
    overrides: Overrides = Overrides()
    incidents: tuple[Incident, ...] = ()
    steps: tuple[StepReport, ...] = ()
    """By revision, then step. Abandoned branches are included."""
    faults: tuple[Fault, ...] = ()
    directives: tuple[Directive, ...] = ()
    checkpoints: tuple[CheckpointReport, ...] = ()
    """The latest report of each."""
    orders: tuple[Order, ...] = ()
    totals: Totals = Totals()


def job_digest(job: str) -> str:
    """Tells one job from another without giving its id away."""
    return hashlib.sha256(job.encode()).hexdigest()[:16]


def merge_incidents(*sources: Iterable[Incident]) -> tuple[Incident, ...]:
    """List each incident once, oldest first. Of two versions the fuller wins, else the later source's."""
    united: dict[str, Incident] = {}
    for source in sources:
        for incident in source:
            known = united.get(incident.id)
            if known is None or _fullness(incident) >= _fullness(known):
                united[incident.id] = incident
    return tuple(sorted(united.values(), key=lambda incident: incident.time))


def _fullness(incident: Incident) -> tuple[int, bool]:
    return incident.count, bool(incident.actions)
