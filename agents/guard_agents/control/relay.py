"""Carries heartbeats from other nodes to an embedded coordinator, which listens on loopback only.

They go through the key-value store of torch.distributed, which every rank reaches already, and which
answers while the training threads hang.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from guard.records import Outcome, Pulse, Worker
from guard.wire import limits
from guard.wire.link import Link
from guard.wire.messages import Confirmation, RelayedHeartbeat

log = logging.getLogger("guard")

_PER_REQUEST = 100  # so that a request with the longest stacks stays under its limit
_STOP_SECONDS = 2.0


class _Repeater:
    """Calls a function on a thread, at an interval and once more at the end."""

    def __init__(self, function: Callable[[], None], interval: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(function, interval), name="guard-relay", daemon=True
        )
        self._thread.start()

    def _run(self, function: Callable[[], None], interval: float) -> None:
        while True:
            is_last = self._stopped.is_set()
            try:
                function()
            except Exception as error:  # the coordinator copes with ranks that it does not hear
                log.debug("a heartbeat was not relayed: %s", error)
            if is_last:
                return
            self._stopped.wait(interval)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_STOP_SECONDS)


class HeartbeatSender:
    """On a rank that cannot reach the coordinator: keeps its latest heartbeat in the store."""

    def __init__(self, channel: str, worker: Worker, pulse: Callable[[], Pulse], interval: float) -> None:
        self._store, self._key = _store(), f"{channel}/{worker.rank}"
        self._worker, self._pulse = worker, pulse
        self._confirmations: deque[Confirmation] = deque(maxlen=limits.WAITING_COMMANDS)
        self._outcome: Outcome | None = None
        self._repeater = _Repeater(self._send, interval)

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


class HeartbeatForwarder:
    """On rank 0: passes each new heartbeat in the store on to the coordinator."""

    def __init__(self, channel: str, ranks: list[int], link: Link, interval: float) -> None:
        self._store, self._link = _store(), link
        self._awaited = [f"{channel}/{rank}" for rank in ranks]
        self._latest: dict[str, bytes] = {}
        self._repeater = _Repeater(self._forward, interval)

    def close(self) -> None:
        self._repeater.stop()

    def _forward(self) -> None:
        # Asking for a key that is not there yet would block.
        self._latest |= {key: b"" for key in self._awaited if self._store.check([key])}
        self._awaited = [key for key in self._awaited if key not in self._latest]
        keys = list(self._latest)
        for start in range(0, len(keys), _PER_REQUEST):
            some = keys[start : start + _PER_REQUEST]
            values = zip(some, self._store.multi_get(some), strict=True)
            if news := {key: value for key, value in values if value != self._latest[key]}:
                self._link.relay(tuple(map(RelayedHeartbeat.model_validate_json, news.values())))
                self._latest |= news


def _store() -> Any:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()
