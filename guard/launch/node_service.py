"""What stays up on each node while workers come and go: a store for their state, and a spare process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from guard.launch.memory_store import Copy, MemoryStore, Peer
from guard.launch.spare_client import spare_name
from guard.runs import rescue_file
from guard.runs.copies import Label, Moment
from guard.runs.run_folder import RunFolder
from guard.system import local_socket
from guard.system.local_socket import Message

_ANSWER_SECONDS = 2.0
"""A rank that takes longer to acknowledge an order is frozen."""
_DRAIN_SECONDS = 2.0


class NodeService:
    """Serves the node's ranks on a local socket. The launcher and the other nodes call its methods."""

    def __init__(self, name: str, node: str) -> None:
        self._name = name
        self._node = node
        self._store = MemoryStore()
        self._lock = threading.Lock()
        self._writers: set[threading.Thread] = set()
        self._standing_by: dict[tuple[int, int], socket.socket] = {}
        """By rank and process id."""
        self._donors: set[tuple[Moment, str]] = set()
        self._fetching: defaultdict[Label, threading.Lock] = defaultdict(threading.Lock)
        self._largest_state = 0
        self._run_url = ""
        self._spare: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._accept, args=(local_socket.listen(name),), daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the store, on behalf of another node's store."""
        return getattr(self._store, method)(*arguments)

    def route(self, peers: Mapping[str, Peer], neighbour: str | None, directory: Mapping[Label, str]) -> None:
        self._store.route(peers, neighbour, directory)
        self._donors.clear()
        self._fetching.clear()

    def labels(self) -> list[Label]:
        """List what is held. Call it after the ranks have ended, whose last copies may still be arriving."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for writer in list(self._writers):
            writer.join(max(0.0, deadline - time.monotonic()))
        return self._store.labels()

    def largest_state(self) -> int:
        """Return the most bytes that a rank on this node has had to save."""
        return self._largest_state

    def rescue(self, lost: int | None, is_hung: bool, seconds: float) -> None:
        """Have the ranks save, and wait for them. To end a hung one frees those that wait for it."""
        deadline = time.monotonic() + seconds
        asked = []
        standing_by = self._standing_by
        self._standing_by = {}
        with contextlib.ExitStack() as connections:
            for (rank, pid), connection in standing_by.items():
                connections.enter_context(connection)
                with contextlib.suppress(OSError):
                    local_socket.send(connection, rank != lost)  # which fails if the process is gone
                    if rank != lost:
                        asked.append(connection)
                    elif is_hung:
                        os.kill(pid, signal.SIGKILL)
            for connection in asked:
                with contextlib.suppress(OSError):
                    for patience in (_ANSWER_SECONDS, max(0.1, deadline - time.monotonic())):
                        connection.settimeout(patience)
                        local_socket.receive(connection)

    def write_out(self, labels: list[Label]) -> bool:
        """Write these copies to the run's folder, and return whether all of them are there."""
        copies = [copy for label in labels if (copy := self._store.get(label, self._node))]
        if len(copies) < len(labels) or not self._run_url:
            return False
        root, _, name = self._run_url.rpartition("/")
        folder = RunFolder(root or "/", name)
        files = [[copy] for copy in copies if copy.label.has_model]
        files.append([copy for copy in copies if not copy.label.has_model])
        for content in filter(None, files):
            first = content[0].label
            name = rescue_file.file_name(first.moment, first.rank, has_model=first.has_model)
            payloads = [(copy.label, copy.payload) for copy in content]
            rescue_file.write(folder, name, payloads, content[0].block())
        return True

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            local_socket.peer_of(connection)
            told: str | None = None
            while True:
                message = local_socket.receive(connection)
                self._answer(connection, message)
                if message.header[0] == "put" and self._store.trouble != told:  # else it has no answer
                    told = self._store.trouble
                    local_socket.send(connection, told)
        self._writers.discard(threading.current_thread())

    def _answer(self, connection: socket.socket, message: Message) -> None:
        store = self._store
        match message.header:
            case ["put", label]:
                self._writers.add(threading.current_thread())
                store.put(Copy(Label.from_json(label), message.payload))
            case ["drop", label]:
                store.drop(Label.from_json(label).place)
            case ["secure", label, forward]:
                self._writers.add(threading.current_thread())
                copy = Copy(Label.from_json(label), message.payload, next(iter(message.descriptors), None))
                local_socket.send(connection, store.secure(copy, forward=forward))
            case ["run", url, size]:
                self._run_url = url
                self._largest_state = max(self._largest_state, size)
            case ["release", run_id, start, moment]:
                store.release(run_id, but_start=start, but_moment=moment and Moment(*moment))
                local_socket.send(connection, True)
            case ["list", rank]:
                local_socket.send(connection, store.offered_to(rank))
            case ["get", fields]:
                with self._fetching[Label.from_json(fields)]:  # the node's ranks share one transfer
                    found = store.get(Label.from_json(fields), self._node)
                descriptors = [] if found is None or found.descriptor is None else [found.descriptor]
                local_socket.send(connection, found is not None, found.payload if found else b"", descriptors)
            case ["volunteer", fields]:
                label = Label.from_json(fields)
                with self._lock:
                    is_first = (label.moment, label.replica) not in self._donors
                    self._donors.add((label.moment, label.replica))
                local_socket.send(connection, is_first)
            case ["stand by", rank]:
                key = (rank, local_socket.peer_of(connection))
                earlier = self._standing_by.get(key)
                if earlier:
                    earlier.close()
                self._standing_by[key] = connection.dup()
                raise ConnectionError  # `rescue` reads from it from now on
            case ["prepare spare", modules, environment, cwd]:
                self._prepare_spare(modules, environment, cwd)

    def _prepare_spare(self, modules: list[str], environment: dict[str, str], cwd: str) -> None:
        with self._lock:
            if self._spare is None or self._spare.poll() is not None:
                self._spare = subprocess.Popen(  # it ends when its input closes, as it does with this process
                    [
                        sys.executable,
                        "-u",
                        "-P",
                        "-m",
                        "guard.launch.spare",
                        spare_name(self._name),
                        *modules,
                    ],
                    env=environment,
                    cwd=cwd,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
