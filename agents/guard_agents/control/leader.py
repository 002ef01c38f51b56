"""What rank 0 alone does for a run: claim it, keep its records, and get its faults decided."""

import contextlib
import logging
import os
from collections.abc import Callable

from guard import policy
from guard.config import GuardConfig
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.errors import GuardError
from guard.records import CheckpointReport, Directive, Fault, Incident, Outcome, Overrides, StepReport, Worker
from guard.runs.assignment import ADDRESS_VARIABLE
from guard.runs.run_folder import STORAGE_SECONDS, RunFolder, RunRecord, StorageError
from guard.system.deadline import call_with_timeout
from guard.wire import discovery
from guard.wire.client import InProcess
from guard.wire.link import Link
from guard.wire.messages import Decision, merge_incidents
from guard.wire.methods import Fenced, NameTaken
from guard_agents.control.lease import Lease
from guard_agents.control.record_reader import read_or_recover
from guard_agents.control.record_writer import RecordWriter

log = logging.getLogger("guard")

_REGISTER_SECONDS = 6.0
_BRIEF_WAIT_SECONDS = 1.0


class Leader:
    """Rank 0's hold on a run, from one opening to its close. No method is a collective.

    Every wait for storage or for the coordinator is bounded, and the run can do without the latter.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: GuardConfig,
        worker: Worker,
        connect: Callable[[str, Worker, InProcess | None], Link],
        remembered: RunRecord | None,
    ) -> None:
        """Raises if another job has the run. `remembered` is from an earlier opening in this process."""
        self._folder = folder
        self._config = config
        self._lease = Lease(folder, worker.job, worker.attempt)
        self._was_alone = False
        self.link: Link | None = None
        self.embedded_address: str | None = None
        self._embedded: EmbeddedCoordinator | None = None
        with contextlib.ExitStack() as stack:
            stack.callback(self._lease.release)
            self.record = self._read_record(remembered)
            worker = worker.replace(run_id=self.record.run_id)
            is_journalled_here = False
            address = os.environ.get(ADDRESS_VARIABLE) or self._embed_coordinator(stack, worker.job)
            if address:
                self.link = connect(address, worker, self._embedded)
                stack.callback(self.link.close, Outcome.FAILED)
                is_journalled_here = self._register(self.link) and discovery.journals_in(folder, address)
            self._lease.acquire()  # last, so that a job which the coordinator refuses displaces nobody
            self._writer = RecordWriter(folder, worker, config, keeps_history=not is_journalled_here)
            self._writer.start(self.record)
            self._resources = stack.pop_all()

    def _read_record(self, remembered: RunRecord | None) -> RunRecord:
        try:
            self._make_folder()
            self._lease.wait_until_free()
            stored = read_or_recover(self._folder)
            self._lease.refuse_if_lost()
        except StorageError as error:
            if remembered is None:  # to start afresh could bury a run that is there
                raise
            log.warning("%s; going on with the record in memory", error)
            return remembered
        if remembered is None or remembered.run_id != stored.run_id:
            return stored
        # Its last writes may have failed.
        overrides = max(stored.overrides, remembered.overrides, key=lambda each: each.revision)
        return stored.replace(
            overrides=overrides, incidents=merge_incidents(remembered.incidents, stored.incidents)
        )

    def _make_folder(self) -> None:
        path = self._folder.local_path
        if path:
            try:
                call_with_timeout(lambda: path.mkdir(parents=True, exist_ok=True), STORAGE_SECONDS, "mkdir")
            except (OSError, ValueError) as error:
                raise StorageError(f"cannot use {path} as the run folder: {error}") from None

    def _embed_coordinator(self, stack: contextlib.ExitStack, job: str) -> str | None:
        try:
            coordinator = EmbeddedCoordinator(self._folder.local_path, metrics=self._config.metrics, job=job)
        except NameTaken:
            raise
        except Exception as error:
            log.warning("starting without a coordinator, so without commands or hang detection: %s", error)
            return None
        self._embedded = stack.enter_context(coordinator)
        self.embedded_address = coordinator.address
        return self.embedded_address

    def _register(self, link: Link) -> bool:
        """Return whether the coordinator has taken the run. Raises only if another job has it."""
        try:
            self.record = link.register(self._config, self.record, _REGISTER_SECONDS, folder=self._folder)
        except (NameTaken, Fenced):
            raise
        except GuardError as error:
            log.warning("starting without the coordinator: %s", error)
            return False
        return True

    def close(self, outcome: Outcome) -> None:
        with self._resources:
            self._writer.close(outcome)
            if self.link:
                self.link.close(outcome)

    def report(self, item: StepReport | CheckpointReport) -> None:
        self._writer.add(item)
        if self.link:
            self.link.report(item)

    def publish(self, incident: Incident, record: RunRecord) -> None:
        if self.link:
            self.link.report(incident)
        self._writer.write(record)

    def retry_writes(self) -> None:
        self._writer.wake()

    def decide(self, fault: Fault, overrides: Overrides, *, patient: bool) -> Directive:
        directive = policy.decide_locally(fault, overrides, self._config)
        if directive:
            return directive
        answer = self._ask(fault, overrides, patient)
        directive = answer or policy.decide(fault, overrides, self._config)
        decision = Decision(fault=fault, overrides=overrides, directive=directive)
        if answer is None:
            self.hand_over(decision)
        else:
            self._writer.add(decision)
        return directive

    def hand_over(self, decision: Decision) -> None:
        """Record a decision that the coordinator did not make."""
        self._writer.add(decision)
        if self.link:
            self.link.hand_over(decision)

    def _ask(self, fault: Fault, overrides: Overrides, patient: bool) -> Directive | None:
        """Ask the coordinator. One outage costs one full wait, however many faults fall in it."""
        if self.link is None:
            return None
        timeout = self._config.decision_timeout
        if self._was_alone or not patient:
            timeout = min(timeout, _BRIEF_WAIT_SECONDS)
        try:
            directive = self.link.decide(fault, overrides, timeout)
        except GuardError as error:
            log.warning("step %d: deciding without the coordinator: %s", fault.incident.step, error)
            self._was_alone |= patient
            return None
        self._was_alone = False
        return directive
