"""The store that `guard run` and `GuardedTrainer` keep in each node's memory."""

import contextlib
import mmap
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from guard.runs.copies import Label, Moment
from guard.system import local_socket
from guard.system.local_socket import Message
from guard_agents.failover.model_copy import Block
from guard_agents.failover.store import Alarm, Content, Offer, Role, Source, Store

_START_SECONDS = 10.0
_SEND_SECONDS = 2.0
_FETCH_SECONDS = 900.0


class NodeStore(Store, Source):
    """Small copies and models have a connection each, so that the former never queue behind the latter."""

    outlives_ranks = True

    def __init__(self, name: str, rank: int, run_url: str) -> None:
        self._name, self._rank = name, rank
        self._run_url = run_url
        self._connections: dict[str, socket.socket] = {}
        self._is_securing = False
        self._role = Role()
        self._sending_small = threading.Lock()
        self._troubles: dict[str, str | None] = {}
        """By connection, the node's last word on why its neighbour lacks those copies."""
        deadline = time.monotonic() + _START_SECONDS
        while not self._connections:
            try:
                self._connection("small")
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def labels(self) -> list[Label]:
        return [Label.from_json(fields) for fields in self._ask("list", self._rank).header]

    def get(self, label: Label) -> Content:
        is_whole, payload, descriptors = self._ask("get", label, seconds=_FETCH_SECONDS)
        try:
            if not is_whole:
                raise OSError(f"the copy of step {label.moment.step} is damaged, or its node is gone")
            return payload, _mapped(descriptors[0]) if descriptors else None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def release(self, run_id: str, *, but_start: str | None = None, but_moment: Moment | None = None) -> None:
        self._ask("release", run_id, but_start, but_moment)

    def assume(self, role: Role) -> None:
        self._role = role
        local_socket.send(self._connection("models"), ["run", self._run_url, role.state_bytes])

    @property
    def keeps_models(self) -> bool:
        return True

    @property
    def trouble(self) -> str | None:
        while _is_readable(self._connection("small")):
            self._troubles["small"] = local_socket.receive(self._connection("small")).header
        return next(filter(None, self._troubles.values()), None)

    def hand_over(self, label: Label, payload: bytes) -> None:
        with self._sending_small:
            local_socket.send(self._connection("small"), ["put", label], payload)

    def vacate(self, label: Label) -> None:
        local_socket.send(self._connection("models"), ["drop", label])

    def secure(self, label: Label, payload: bytes, block: Block) -> None:
        request = ["secure", label, self._role.is_on_one_host]
        local_socket.send(self._connection("models"), request, payload, [block.segment.descriptor])
        self._is_securing = True

    @property
    def is_securing(self) -> bool:
        """The last copy has yet to get its checksum, or to reach the neighbour."""
        if self._is_securing and _is_readable(self._connection("models")):
            self._troubles["models"] = local_socket.receive(self._connection("models")).header
            self._is_securing = False
        return self._is_securing

    def drop_models(self, run_id: str) -> None:
        self.release(run_id)

    def rescue(self, offer: Offer | None, alarm: Alarm) -> None:
        """The copies made before are in the node's memory already."""
        if offer is None or not self._ask("volunteer", offer.label).header:
            return
        model = offer.copy()
        if model is None:
            return
        payload, block = model
        with local_socket.connect(self._name, _FETCH_SECONDS) as connection:
            local_socket.send(connection, ["secure", offer.label, False], payload, [block.segment.descriptor])
            local_socket.receive(connection)

    def after_checkpoint(self, run_id: str, *, is_final: bool) -> None:
        if is_final:
            self.release(run_id)

    def stand_by(self, rescue: Callable[[Alarm], None]) -> None:
        connection = self._connection("orders")
        local_socket.send(connection, ["stand by", self._rank])
        connection.settimeout(None)

        def await_order() -> None:
            with contextlib.suppress(OSError):
                if local_socket.receive(connection).header:
                    local_socket.send(connection, "begun")
                    rescue(Alarm("the launcher has found a rank lost"))
                    local_socket.send(connection, "done")

        threading.Thread(target=await_order, name="guard-rescue", daemon=True).start()

    def close(self) -> None:
        self._is_securing = False
        while self._connections:
            with self._connections.popitem()[1] as connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # a loader's workers hold it open too

    def _connection(self, purpose: str) -> socket.socket:
        if purpose not in self._connections:
            self._connections[purpose] = local_socket.connect(self._name, _SEND_SECONDS)
        return self._connections[purpose]

    def _ask(self, *request: Any, seconds: float = _START_SECONDS) -> Message:
        with local_socket.connect(self._name, seconds) as connection:
            local_socket.send(connection, request)
            return local_socket.receive(connection)


def _mapped(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)


def _is_readable(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
