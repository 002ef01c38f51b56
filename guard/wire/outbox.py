"""What an agent has yet to tell the coordinator."""

import threading
from collections import deque
from itertools import islice
from typing import Generic, TypeVar

from guard.records import CheckpointReport, Incident, StepReport, Worker
from guard.wire import limits
from guard.wire.messages import Confirmation, Decision, RelayedHeartbeat, SyncRequest

T = TypeVar("T")

QUEUED_STEPS = 20_000
_STEPS_PER_BATCH = 500
_RECORDS_PER_BATCH = 25  # so that a batch of the longest texts stays under the size of a request
_HEARTBEATS_PER_BATCH = 50


class _Latest(Generic[T]):
    """The latest version of each record, and which of them the coordinator lacks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[str, T] = {}
        self.unsent: dict[str, T] = {}

    def put(self, key: str, record: T) -> None:
        with self._lock:
            self._known[key] = self.unsent[key] = record
            if len(self._known) > limits.KEPT_ENTRIES:
                del self._known[next(iter(self._known))]

    def peek(self, count: int = _RECORDS_PER_BATCH) -> tuple[T, ...]:
        with self._lock:
            return tuple(islice(self.unsent.values(), count))

    def sent(self, key: str, record: T) -> None:
        with self._lock:
            if self.unsent.get(key) is record:
                del self.unsent[key]

    def send_again(self) -> None:
        with self._lock:
            self.unsent = self._known | self.unsent


class Outbox:
    """The reports that wait to be sent. Any thread may add; one takes. Only old steps are ever dropped."""

    def __init__(self) -> None:
        self.steps: deque[StepReport] = deque(maxlen=QUEUED_STEPS)
        self._steps_in_flight: tuple[StepReport, ...] = ()
        self._incidents = _Latest[Incident]()
        self._checkpoints = _Latest[CheckpointReport]()
        self._confirmations = _Latest[Confirmation]()
        self._decisions = _Latest[Decision]()
        self._relayed = _Latest[RelayedHeartbeat]()

    def add(self, record: Incident | CheckpointReport | Confirmation | Decision | RelayedHeartbeat) -> None:
        if isinstance(record, Incident):
            self._incidents.put(record.id, record)
        elif isinstance(record, CheckpointReport):
            self._checkpoints.put(record.name, record)
        elif isinstance(record, Decision):
            self._decisions.put(record.directive.id, record)
        elif isinstance(record, RelayedHeartbeat):
            self._relayed.put(str(record.worker.rank), record)
        else:
            self._confirmations.put(record.directive_id, record)

    @property
    def backlog(self) -> bool:
        """Whether something should not wait for the next heartbeat."""
        kinds = (self._incidents, self._checkpoints, self._confirmations, self._decisions, self._relayed)
        return any(kind.unsent for kind in kinds) or len(self.steps) >= _STEPS_PER_BATCH

    @property
    def empty(self) -> bool:
        return not (self.backlog or self.steps or self._steps_in_flight)

    def batch(self, worker: Worker) -> SyncRequest:
        """Return the next things to send. They stay here until `delivered`."""
        if not self._steps_in_flight:
            count = min(len(self.steps), _STEPS_PER_BATCH)
            self._steps_in_flight = tuple(self.steps.popleft() for _ in range(count))
        return SyncRequest.model_construct(
            worker=worker,
            steps=self._steps_in_flight,
            incidents=self._incidents.peek(),
            checkpoints=self._checkpoints.peek(),
            confirmations=self._confirmations.peek(),
            decisions=self._decisions.peek(),
            relayed=self._relayed.peek(_HEARTBEATS_PER_BATCH),
        )

    def delivered(self, batch: SyncRequest) -> None:
        self._steps_in_flight = ()
        for incident in batch.incidents:
            self._incidents.sent(incident.id, incident)
        for checkpoint in batch.checkpoints:
            self._checkpoints.sent(checkpoint.name, checkpoint)
        for confirmation in batch.confirmations:
            self._confirmations.sent(confirmation.directive_id, confirmation)
        for decision in batch.decisions:
            self._decisions.sent(decision.directive.id, decision)
        for heartbeat in batch.relayed:
            self._relayed.sent(str(heartbeat.worker.rank), heartbeat)

    def refused(self, batch: SyncRequest) -> None:
        """Give up what can never be taken, lest it block all behind it: the steps first, then the rest."""
        self.delivered(SyncRequest(worker=batch.worker) if batch.steps else batch)

    def send_again(self) -> None:
        """Queue all records again, for a coordinator that has lost its journal."""
        self._incidents.send_again()
        self._checkpoints.send_again()
        self._decisions.send_again()
