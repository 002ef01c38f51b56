"""Which requests the coordinator takes: well-formed, within the limits, and from the current job."""

import math

from pydantic import ValidationError

from guard.config import GuardConfig
from guard.coordinator.run import Run
from guard.coordinator.stored import RunHeader
from guard.records import Command, Incident, Outcome, Worker
from guard.runs.run_folder import check_run_name
from guard.wire import limits
from guard.wire.messages import RegisterRequest, RelayedHeartbeat, SyncRequest, job_digest
from guard.wire.methods import Fenced, Malformed, NameTaken

LEASE_SECONDS = 5.0
"""The silence of rank 0, and of its launcher, after which another job may take the name."""
LOST_SECONDS = 30.0
"""The silence after which a run is shown as lost."""
_IN_FLIGHT_SECONDS = 0.5  # a heartbeat may arrive this long after its sender's death


def check_registration(request: RegisterRequest) -> GuardConfig:
    worker = request.worker
    check_run_name(worker.run)
    _check_labels(worker.run_id, worker.job, worker.host)
    if worker.rank != 0:
        raise Malformed("only rank 0 registers a run")
    if not 1 <= worker.world_size <= limits.RANKS:
        raise Malformed(f"a run has from 1 to {limits.RANKS} ranks, not {worker.world_size}")
    for incident in request.record.incidents:
        check_incident(incident)
    try:
        return GuardConfig.model_validate_json(request.config_json)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise Malformed(
            f"the coordinator cannot use the config ({key:.100}: {problem['msg']:.200}); "
            "is it older than the job's training-guard?"
        ) from None


def must_wait(holder: Run, request: RegisterRequest, now: float) -> bool:
    """Return whether it is too early to tell if the name's holder is alive. Raises if it is alive."""
    header = holder.header
    worker = request.worker
    if request.training or header.leader.job == worker.job:
        check_current(header, worker)
    if header.leader.job == worker.job or header.outcome not in (None, Outcome.RESTARTING):
        return False
    leader_is_gone = request.dead_job == job_digest(header.leader.job) or header.outcome is Outcome.RESTARTING
    silence = now - (holder.supervisor_heard if leader_is_gone else holder.heard)
    if silence < request.waited - _IN_FLIGHT_SECONDS:
        raise NameTaken(
            f"the run {worker.run!r} is already live, with rank 0 on {header.leader.host} "
            f"(pid {header.leader.pid}): stop that job or choose another name"
        )
    return silence < LEASE_SECONDS


def check_current(header: RunHeader, worker: Worker) -> None:
    leader = header.leader
    if worker.job == leader.job and worker.attempt < leader.attempt:
        raise Fenced(f"attempt {worker.attempt} of {worker.run!r} was replaced by attempt {leader.attempt}")
    if worker.job != leader.job and worker.job in header.former_jobs and header.outcome is None:
        raise Fenced(f"another job has taken over the run {worker.run!r}")


def check_reports(request: SyncRequest, world_size: int) -> None:
    _check_labels(request.worker.host, *(checkpoint.name for checkpoint in request.checkpoints))
    _check_texts(*(checkpoint.reason for checkpoint in request.checkpoints))
    if request.pulse:
        _check_texts(request.pulse.stack, request.pulse.site, request.pulse.code)
    for incident in request.incidents:
        check_incident(incident)
    for decision in request.decisions:
        check_incident(decision.fault.incident)
        check_incident(decision.directive.incident)
    if request.worker.rank != 0 and request.decisions:
        raise Malformed("only rank 0 decides")
    for heartbeat in request.relayed:
        _check_relayed(heartbeat, request.worker, world_size)
    if not all(math.isfinite(step.time + step.seconds + step.guard_seconds) for step in request.steps):
        raise Malformed("a step's times must be finite")


def _check_relayed(heartbeat: RelayedHeartbeat, carrier: Worker, world_size: int) -> None:
    worker = heartbeat.worker
    if attempt_of(worker) != attempt_of(carrier):
        raise Malformed("a rank relays the heartbeats of its own attempt only")
    if not 0 < worker.rank < world_size:
        raise Malformed(f"heartbeats are relayed for ranks 1 to {world_size - 1}, not for {worker.rank}")
    _check_labels(worker.host)
    _check_texts(heartbeat.pulse.stack, heartbeat.pulse.site, heartbeat.pulse.code)


def attempt_of(worker: Worker) -> tuple[str, str, str, int]:
    return worker.run, worker.run_id, worker.job, worker.attempt


def check_incident(incident: Incident) -> None:
    _check_labels(incident.id, incident.host or "")
    _check_texts(incident.message, incident.where, incident.operation, incident.source)
    if not math.isfinite(incident.time):
        raise Malformed("an incident's time must be finite")


def check_command(command: Command) -> None:
    _check_labels(command.id)
    if command.lr_factor is not None and not 0 < command.lr_factor < math.inf:
        raise Malformed(f"the learning-rate factor must be a positive number, not {command.lr_factor}")
    if command.to_step is not None and command.to_step < 0:
        raise Malformed(f"there is no step {command.to_step}")


def _check_texts(*texts: str | None) -> None:
    if any(text and len(text) > limits.TEXT_CHARS for text in texts):
        raise Malformed(f"a text has at most {limits.TEXT_CHARS} characters")


def _check_labels(*labels: str) -> None:
    for label in labels:
        if len(label) > limits.LABEL_CHARS:
            raise Malformed(
                f"{label[:40]!r}... is over the {limits.LABEL_CHARS} characters of an id or a name"
            )
