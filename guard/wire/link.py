"""An agent's connection to the coordinator. One background thread keeps gRPC off the step path."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from guard.config import GuardConfig
from guard.errors import CoordinatorUnavailable, GuardError
from guard.records import (
    CheckpointReport,
    Command,
    Directive,
    Fault,
    Incident,
    Outcome,
    Overrides,
    Pulse,
    StepReport,
    Worker,
)
from guard.runs.run_folder import RunFolder, RunRecord
from guard.wire import discovery
from guard.wire.client import Client, InProcess, jittered
from guard.wire.endpoint import Endpoint
from guard.wire.messages import (
    Confirmation,
    DecideRequest,
    Decision,
    RelayedHeartbeat,
    SyncReply,
    SyncRequest,
)
from guard.wire.methods import DECIDE, SYNC, Fenced, Malformed, NameTaken, OverLimit, UnknownRun
from guard.wire.outbox import Outbox
from guard.wire.registration import Registration

log = logging.getLogger(__name__)

_LEADER_HEARTBEAT = 1.0  # at most: rank 0's heartbeats fetch commands and hold the run's name
_CALL_SECONDS = 10.0
_FLUSH_SECONDS = 3.0
_FLUSH_SECONDS_WHEN_DOWN = 0.3


class Link:
    """One rank's connection to the coordinator: heartbeats and reports out, commands and notices in."""

    def __init__(
        self,
        address: str,
        worker: Worker,
        pulse: Callable[[], Pulse],
        *,
        heartbeat: float,
        is_carried: Callable[[], bool] | None = None,
        in_process: InProcess | None = None,
    ) -> None:
        """While `is_carried` says that another rank speaks for this one, it neither calls nor connects."""
        self._is_carried = is_carried or (lambda: False)
        self.can_carry = True
        """It turns False once the coordinator refuses carried heartbeats, so that each rank sends its own."""
        self._client = Client(Endpoint.from_environment(address), in_process)
        self._worker = worker
        self._pulse = pulse
        # A coordinator in this process tells of commands at once, and lease.json holds the name.
        must_poll = worker.rank == 0 and in_process is None
        self._heartbeat = min(heartbeat, _LEADER_HEARTBEAT) if must_poll else heartbeat
        self._outbox = Outbox()
        self._registration: Registration | None = None
        self._commands: deque[Command] = deque()
        self._notices: deque[Incident] = deque()
        self._seen: set[str] = set()
        self.hang: Incident | None = None
        """The hang that stands, as of the last heartbeat. Any thread may read it."""
        self._announced: Incident | None = None
        self.printed_hangs: set[str] = set()
        """The ids of the hangs that this link has printed."""
        self._outcome: Outcome | None = None
        self._trouble: type[Exception] | None = None
        self._paced = False
        self.heard_at = time.monotonic()
        """When the coordinator last answered."""
        self._pid = os.getpid()
        self._wake = threading.Event()
        if in_process is not None:
            in_process.on_operator(self._wake.set)
        self._thread = threading.Thread(target=self._run, name="guard-link", daemon=True)
        self._thread.start()

    def register(
        self, config: GuardConfig, record: RunRecord, timeout: float, folder: RunFolder | None = None
    ) -> RunRecord:
        """Claim the run, on rank 0, and return the record merged with the journal's.

        After any error but `NameTaken` or `Fenced` the job may train on: the link registers once it can.
        The `folder` gets a file with the address, and a launcher learns where the run is.
        """
        registration = Registration(
            self._client, self._worker, config, record, folder.url if folder else None
        )
        try:
            merged = registration.claim(time.monotonic() + timeout, training=False)
        except (NameTaken, Fenced):
            raise
        except GuardError as error:
            self._registration = registration
            self._trouble = type(error)
            raise
        self._registration = registration
        self._wake.set()
        if folder:
            discovery.publish(folder, self._client.address)
        return merged

    def report(self, item: StepReport | Incident | CheckpointReport) -> None:
        if isinstance(item, StepReport):
            self._outbox.steps.append(item)
        else:
            self._send_soon(item)

    def decide(self, fault: Fault, overrides: Overrides, timeout: float) -> Directive:
        """Ask, on rank 0, what a fault leads to. The same incident always gets the same answer."""
        registration = self._registration
        deadline = time.monotonic() + timeout
        if registration is None:
            raise GuardError("only a registered rank 0 can ask for a decision")
        registration.follow(overrides)
        request = DecideRequest(worker=self._worker, fault=fault, overrides=overrides)
        while True:
            try:
                directive = self._client.call_with_retries(DECIDE, request, deadline)
                break
            except UnknownRun as error:
                if time.monotonic() >= deadline:
                    raise CoordinatorUnavailable(str(error)) from None
                self._register_again(registration, deadline)
        registration.follow(directive.overrides)
        return directive

    def hand_over(self, decision: Decision) -> None:
        """Tell the coordinator, once it answers again, what rank 0 decided without it."""
        if self._registration:
            self._registration.follow(decision.directive.overrides)
        self._send_soon(decision)

    def carry(self, heartbeat: RelayedHeartbeat) -> None:
        """Send another rank's heartbeat with this one's next."""
        self._outbox.add(heartbeat)

    def confirm(self, directive_id: str, step: int) -> None:
        self._send_soon(Confirmation(directive_id=directive_id, step=step))

    @property
    def command_waiting(self) -> bool:
        return bool(self._commands)

    def take_command(self) -> Command | None:
        return self._commands.popleft() if self._commands else None

    def take_notices(self) -> list[Incident]:
        """Return the warnings that the coordinator has raised since the last call. Only rank 0 has any."""
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def close(self, outcome: Outcome) -> None:
        """Send what is left, within a few seconds at most."""
        if self._outcome is not None or os.getpid() != self._pid:
            return
        self._outcome = outcome
        self._wake.set()
        self._thread.join(_FLUSH_SECONDS_WHEN_DOWN if self._trouble else _FLUSH_SECONDS)
        self._client.close()  # which cancels a call that still waits
        self._thread.join(1.0)

    def _send_soon(self, record: Incident | CheckpointReport | Confirmation | Decision) -> None:
        self._outbox.add(record)
        if not self._paced:  # thousands of ranks calling at once would queue up in front of a decision
            self._wake.set()

    def _run(self) -> None:
        try:
            while self._outcome is None:
                self._wake.clear()
                pause = self._heartbeat if self._is_carried() else self._beat()
                if self._outcome is None:
                    self._wake.wait(jittered(pause))
            if not self._is_carried():
                self._flush()
        except Fenced as error:
            log.warning("rank %d no longer reports to the coordinator: %s", self._worker.rank, error)

    def _beat(self) -> float:
        """Send one heartbeat, and return the seconds until the next."""
        try:
            reply = self._send(self._outbox.batch(self._worker).replace(pulse=self._pulse()))
        except Fenced:
            raise
        except Exception as error:  # whatever it is, the job trains on and the heartbeats resume
            if self._trouble is not type(error) and self._outcome is None:
                level = logging.WARNING if self._worker.rank == 0 else logging.DEBUG
                log.log(level, "training goes on without the coordinator: %s", error)
            self._trouble = type(error)
            return min(self._heartbeat, _LEADER_HEARTBEAT)
        if self._trouble and reply.registered:
            log.info("the coordinator at %s answers again", self._client.address)
            self._trouble = None
        self._paced = reply.pause > self._heartbeat
        return 0.0 if reply.registered and self._outbox.backlog else max(self._heartbeat, reply.pause)

    def _flush(self) -> None:
        try:
            while not self._outbox.empty:
                if not self._send(self._outbox.batch(self._worker)).registered:
                    return
            self._send(SyncRequest(worker=self._worker, outcome=self._outcome))
        except GuardError as error:
            log.debug("the last reports did not reach the coordinator: %s", error)

    def _send(self, batch: SyncRequest) -> SyncReply:
        registration = self._registration
        if registration is None and self._worker.rank == 0:
            return SyncReply(registered=False)
        if registration and not registration.accepted:
            registration.claim(time.monotonic() + _CALL_SECONDS, training=True)
        reply = self._deliver(batch)
        if registration and not reply.registered:
            self._register_again(registration, time.monotonic() + _CALL_SECONDS)
            reply = self._deliver(batch)
        self._follow_hang(reply)
        self._commands.extend(command for command in reply.commands if command.id not in self._seen)
        self._notices.extend(notice for notice in reply.notices if notice.id not in self._seen)
        self._seen.update([each.id for each in reply.commands], [each.id for each in reply.notices])
        return reply

    def _follow_hang(self, reply: SyncReply) -> None:
        """Print a hang from this thread, since the training thread may never come back."""
        self.hang = reply.hang
        if reply.hang is None:
            if self._announced and self._outcome is None:
                log.warning("the hang at step %d is over, and training goes on", self._announced.step)
            self._announced = None
        elif reply.announces_hang and reply.hang.id not in self.printed_hangs:
            self._announced = reply.hang
            self.printed_hangs.add(reply.hang.id)
            log.warning("%s", reply.hang)

    def _deliver(self, batch: SyncRequest) -> SyncReply:
        try:
            reply = self._client.call(SYNC, batch, _CALL_SECONDS)
        except (Malformed, OverLimit, TypeError, ValueError):
            self._outbox.refused(batch)
            if batch.relayed and self._worker.rank != 0:
                self.can_carry = False
            raise
        self.heard_at = time.monotonic()
        if reply.registered:
            self._outbox.delivered(batch)
        return reply

    def _register_again(self, registration: Registration, deadline: float) -> None:
        self._outbox.send_again()
        registration.claim(deadline, training=True)
