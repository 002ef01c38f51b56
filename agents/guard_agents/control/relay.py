"""Lets one rank carry the heartbeats of others to the coordinator.

In a large job that spares the coordinator a connection for each rank. An embedded coordinator listens on
loopback, so there it is the only way in from other hosts. The heartbeats go through the key-value store of
torch.distributed, which every rank reaches already.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from guard.records import Outcome, Pulse, Worker
from guard.wire import limits
from guard.wire.link import Link
from guard.wire.messages import Confirmation, RelayedHeartbeat
from guard_agents.control.repeater import Repeater
from guard_agents.torch_internals.distributed import default_store

MOST_DIRECT_RANKS = 64
"""In a job of up to this size, each rank that can reach the coordinator has a connection of its own."""
_KEYS_PER_READ = 100
_MISSED_ROUNDS = 4
_LAST_CALL_SECONDS = 1.0
_GONE = -(2**40)
"""Added to a carrier's count of rounds as it leaves."""


def carriers(hosts: Sequence[str], *, embedded: bool) -> list[int]:
    """Return, for each rank, the one that takes its heartbeats to the coordinator."""
    is_large = len(hosts) > MOST_DIRECT_RANKS
    first_on_host: dict[str, int] = {}
    routes = []
    for rank, host in enumerate(hosts):
        if embedded and host != hosts[0]:  # an embedded coordinator listens on loopback
            routes.append(0)
        elif is_large:
            routes.append(first_on_host.setdefault(host, rank))
        else:
            routes.append(rank)
    return routes


class HeartbeatSender:
    """Keeps this rank's latest heartbeat in the store, and watches that its carrier comes for it."""

    def __init__(
        self, channel: str, worker: Worker, carrier: int, pulse: Callable[[], Pulse], interval: float
    ) -> None:
        self._store = default_store()
        self._key = f"{channel}/{worker.rank}"
        self._rounds_key = f"{channel}/rounds/{carrier}"
        self._rounds = 0
        self._worker = worker
        self._pulse = pulse
        self._patience = _MISSED_ROUNDS * interval
        self._trusted_until = time.monotonic() + self._patience
        self.heard_at = time.monotonic()
        """When the carrier was last seen to make a round."""
        self._confirmations: deque[Confirmation] = deque(maxlen=limits.WAITING_COMMANDS)
        self._outcome: Outcome | None = None
        self._repeater = Repeater(self._send, self._send, interval)

    def is_carried(self) -> bool:
        """Return False once the carrier has left or seems frozen, or the store is silent. It never waits."""
        return time.monotonic() < self._trusted_until

    def confirm(self, directive_id: str, step: int) -> None:
        self._confirmations.append(Confirmation(directive_id=directive_id, step=step))

    def close(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._repeater.stop()

    def _send(self) -> None:
        heartbeat = RelayedHeartbeat(
            worker=self._worker,
            pulse=self._pulse(),
            confirmations=tuple(self._confirmations),
            outcome=self._outcome,
        )
        self._store.set(self._key, heartbeat.model_dump_json())
        before = self._rounds
        self._rounds = self._store.add(self._rounds_key, 0)
        if self._rounds != before:
            self.heard_at = time.monotonic()
            self._trusted_until = time.monotonic() + self._patience if self._rounds > 0 else -math.inf


class HeartbeatForwarder:
    """On a carrier: hands each new heartbeat in the store to its link.

    It has a thread of its own, since a store that stalls must not silence the carrier too.
    """

    def __init__(self, channel: str, carrier: int, ranks: list[int], link: Link, interval: float) -> None:
        self._store = default_store()
        self._link = link
        self._rounds_key = f"{channel}/rounds/{carrier}"
        self._awaited = [f"{channel}/{rank}" for rank in ranks]
        self._running = set(ranks)
        self._latest: dict[str, bytes] = {}
        self._repeater = Repeater(self._make_round, self._leave, interval)

    def close(self) -> None:
        self._repeater.stop()

    def _make_round(self) -> None:
        if self._link.can_carry:
            self._forward()
            self._store.add(self._rounds_key, 1)

    def _leave(self) -> None:
        """A rank that has written its last heartbeat is either in the last round, or sees that we left."""
        deadline = time.monotonic() + _LAST_CALL_SECONDS
        self._forward()
        while self._running and time.monotonic() < deadline:
            time.sleep(_LAST_CALL_SECONDS / 10)
            self._forward()
        self._store.add(self._rounds_key, _GONE)
        self._forward()

    def _forward(self) -> None:
        # Asking for a key that is not there yet would block.
        self._latest |= {key: b"" for key in self._awaited if self._store.check([key])}
        self._awaited = [key for key in self._awaited if key not in self._latest]
        keys = list(self._latest)
        for start in range(0, len(keys), _KEYS_PER_READ):
            some = keys[start : start + _KEYS_PER_READ]
            for key, value in zip(some, self._store.multi_get(some), strict=True):
                if value != self._latest[key]:
                    self._latest[key] = value
                    heartbeat = RelayedHeartbeat.model_validate_json(value)
                    self._link.carry(heartbeat)
                    if heartbeat.outcome:
                        self._running.discard(heartbeat.worker.rank)
