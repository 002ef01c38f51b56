"""The launcher's side of the coordinator: hosts one if none is given, and stays in touch with it."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from guard.config import GuardConfig
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.endings import Halted, Preempted
from guard.errors import GuardError, UsageError
from guard.records import Action, Incident, Kind, Outcome
from guard.runs.assignment import ADDRESS_VARIABLE, Assignment
from guard.runs.run_folder import RunFolder
from guard.text.messages import compose
from guard.wire.endpoint import PLAINTEXT_VARIABLE, Endpoint
from guard.wire.methods import NameTaken
from guard.wire.supervisor import Supervisor

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_OUTCOMES = {Halted: Outcome.HALTED, Preempted: Outcome.PREEMPTED, KeyboardInterrupt: Outcome.STOPPED}


class Coordination:
    """Polls on a thread: that holds the run's name during a restart, and an outage stalls no output."""

    def __init__(self, supervisor: Supervisor, variables: dict[str, str], job: str) -> None:
        self._job = job
        self.variables = variables
        """What a worker needs to reach the coordinator."""
        self.attempt = 0
        self._supervisor = supervisor
        self._verdicts: dict[int, Incident] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._poll, name="guard-supervisor", daemon=True).start()

    def hang(self) -> Incident | None:
        return self._verdicts.get(self.attempt)

    def worker_lost(self, rank: int | None, host: str | None, reason: str) -> Incident:
        with self._lock:
            incident = self._supervisor.worker_lost(self.attempt, rank, host, reason)
            self._verdicts[self.attempt] = incident
        return incident

    def give_up(self, reason: str) -> Incident:
        message = compose(
            reason,
            action="halted",
            advice="add nodes to the cluster or ask for fewer workers, and start again",
        )
        step = self._verdicts[max(self._verdicts)].step if self._verdicts else 0
        incident = Incident(step=step, kind=Kind.WORKER_LOST, message=message, actions=(Action.HALT,))
        with self._lock:
            self._supervisor.record(incident)
            self._verdicts[self.attempt] = incident
        return incident

    def hosts_to_avoid(self) -> set[str]:
        return set(self._supervisor.hosts_to_avoid())

    def close(self, outcome: Outcome) -> None:
        with self._lock:
            self._closed.set()
            self._supervisor.close(outcome)
        try:
            self._complete_run_record()
        except (OSError, GuardError) as error:
            logger.warning("could not add the job's last incidents to its run folder: %s", error)

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                attempt = self.attempt
                if not self._closed.is_set() and (verdict := self._supervisor.poll(attempt)):
                    self._verdicts[attempt] = verdict

    def _complete_run_record(self) -> None:
        """Agents keep the record, but none outlives the last verdict, and the journal may be elsewhere."""
        if not self._verdicts or not (run := self._supervisor.run()):
            return
        folder = RunFolder(run[1], run[0])
        folder.fence_for(self._job)
        record = folder.read_record()
        if record:
            known = {incident.id for incident in record.incidents}
            missing = [incident for incident in self._verdicts.values() if incident.id not in known]
            if missing:
                incidents = sorted([*record.incidents, *missing], key=lambda incident: incident.time)
                folder.write_record(record.replace(incidents=tuple(incidents)))


@contextlib.contextmanager
def coordinate(assignment: Assignment, config: GuardConfig, host: str | None) -> Iterator[Coordination]:
    """Reach or host a coordinator. With `host`, this machine's cluster address, it gets a token and TLS."""
    with contextlib.ExitStack() as stack:
        address = os.environ.get(ADDRESS_VARIABLE)
        if address:
            endpoint = Endpoint.from_environment(address)
            variables = {
                ADDRESS_VARIABLE: address,
                "GUARD_TOKEN": endpoint.token,
                "GUARD_TLS_CA": endpoint.ca,
                PLAINTEXT_VARIABLE: os.environ.get(PLAINTEXT_VARIABLE),
            }
        elif coordinator := _embed(assignment, config, host):
            stack.enter_context(coordinator)
            endpoint = coordinator.endpoint
            variables = dict(coordinator.environment)
        else:
            endpoint = None
            variables = {}
        supervisor = Supervisor(endpoint, assignment.job, max_restarts=config.max_restarts)
        for_workers = {name: value or "" for name, value in variables.items()}
        coordination = Coordination(supervisor, for_workers, assignment.job)
        try:
            yield coordination
        except BaseException as error:
            coordination.close(_OUTCOMES.get(type(error), Outcome.FAILED))
            raise
        coordination.close(Outcome.FINISHED)


def _embed(assignment: Assignment, config: GuardConfig, host: str | None) -> EmbeddedCoordinator | None:
    folder = _run_folder(assignment)
    try:
        return EmbeddedCoordinator(
            folder, metrics=config.metrics, host=host, follow_run=folder is None, job=assignment.job
        )
    except NameTaken:
        raise
    except (GuardError, OSError) as error:
        logger.warning("the launcher has no coordinator, so it restarts no worker that hangs: %s", error)
        return None


def _run_folder(assignment: Assignment) -> Path | None:
    """Return the run's folder on this machine, unless the script has a say in it."""
    if assignment.name is None or assignment.dir is None:
        return None
    folder = RunFolder(assignment.dir, assignment.name).local_path
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {folder}: {error.strerror}") from None
    return folder
