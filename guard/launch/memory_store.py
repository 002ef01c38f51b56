"""Holds copies of the training state in one node's memory, where they outlive the ranks that made them."""

import contextlib
import mmap
import os
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from guard.runs.copies import Label, Moment
from guard.system.memory_file import memory_file

Peer = Callable[..., Any]
"""Calls a method of another node's store, given its name and arguments."""

_CHUNK_BYTES = 2**26
_WORDS_PER_SUM = 512


@dataclass(eq=False)
class Copy:
    """The tensors are in a file that has no name, and is freed with its last descriptor."""

    label: Label
    payload: bytes
    descriptor: int | None = None
    crc: int | None = None

    def __post_init__(self) -> None:
        if self.descriptor is not None:
            weakref.finalize(self, os.close, self.descriptor)

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        if self.descriptor is not None:
            for offset in range(0, os.fstat(self.descriptor).st_size, _CHUNK_BYTES):
                yield offset, os.pread(self.descriptor, _CHUNK_BYTES, offset)

    def block(self) -> memoryview:
        if self.descriptor is None:
            return memoryview(b"")
        return memoryview(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ))

    def checksum(self) -> int:
        """Return a CRC-32 of the sums of each page, which is quicker than one of the bytes."""
        crc = zlib.crc32(self.payload)
        if self.descriptor is None:
            return crc
        content = np.frombuffer(self.block(), np.uint8)
        pages, rest = np.split(content, [len(content) - len(content) % (8 * _WORDS_PER_SUM)])
        sums = pages.view(np.uint64).reshape(-1, _WORDS_PER_SUM).sum(axis=1)
        return zlib.crc32(sums.tobytes() + rest.tobytes(), crc)


class MemoryStore:
    """The copies of this node's ranks, and those of its neighbour's. Any thread may call it."""

    def __init__(self) -> None:
        self._copies: dict[tuple[str, int, str], Copy] = {}
        self._arriving: dict[Label, Copy] = {}
        self._peers: Mapping[str, Peer] = {}
        self._neighbour: Peer | None = None
        self._directory: Mapping[Label, str] = {}
        self._unsent: dict[tuple[str, int, str], Copy] = {}
        self._has_unsent = threading.Event()
        self.trouble: str | None = None
        """Why the latest small copies have not reached the neighbour, if they have failed to."""
        threading.Thread(target=self._send_small_copies, name="guard-forward", daemon=True).start()

    def route(self, peers: Mapping[str, Peer], neighbour: str | None, directory: Mapping[Label, str]) -> None:
        """Learn, before each start, what this node's ranks may resume from and where it is held."""
        self._peers = peers
        self._directory = directory
        self._neighbour = None if neighbour is None else peers[neighbour]
        self.trouble = None

    def labels(self) -> list[Label]:
        return [copy.label for copy in list(self._copies.values())]

    def offered_to(self, rank: int) -> list[Label]:
        return [label for label in self._directory if label.rank == rank or label.has_model]

    def put(self, copy: Copy) -> None:
        """Keep a small copy, and send it on to the neighbour in the background."""
        self._copies[copy.label.place] = copy
        if self._neighbour is not None:
            self._unsent[copy.label.place] = copy
            self._has_unsent.set()

    def secure(self, copy: Copy, *, forward: bool) -> str | None:
        """Give a model its checksum and, with `forward`, send it on. Return why that failed, if it did."""
        self._copies[copy.label.place] = copy
        copy.crc = copy.checksum()
        neighbour = self._neighbour
        if neighbour is None or not forward:
            return None
        return _failure_of(partial(_transfer, copy, neighbour))

    def drop(self, place: tuple[str, int, str]) -> None:
        """Forget a copy whose memory is about to be written to."""
        self._copies.pop(place, None)

    def release(self, run_id: str, *, but_start: str | None = None, but_moment: Moment | None = None) -> None:
        for label in self.labels():
            moment = label.moment
            if moment.run_id == run_id and moment.start != but_start and moment != but_moment:
                self._copies.pop(label.place, None)

    def get(self, label: Label, node: str) -> Copy | None:
        """Return a whole copy from this node, which is `node`, or from the one that has it, or else None."""
        if self._held(label) is None and (holder := self._peers.get(self._directory.get(label, ""))):
            with contextlib.suppress(Exception):
                holder("send_to", label, node)
        copy = self._held(label)
        return copy if copy and copy.crc in (None, copy.checksum()) else None

    def send_to(self, label: Label, node: str) -> None:
        copy = self._held(label)
        if copy:
            _transfer(copy, self._peers[node])

    def take_small(self, copies: list[tuple[Label, bytes]]) -> None:
        self._copies.update({label.place: Copy(label, payload) for label, payload in copies})

    def take_chunk(self, label: Label, offset: int, chunk: bytes) -> None:
        if offset == 0:
            self.drop(label.place)
            self._arriving = {each: copy for each, copy in self._arriving.items() if each[1:3] != label[1:3]}
            self._arriving[label] = Copy(label, b"", memory_file("guard-copy"))
        descriptor = self._arriving[label].descriptor
        assert descriptor is not None
        os.pwrite(descriptor, chunk, offset)

    def take_rest(self, label: Label, payload: bytes, crc: int | None) -> None:
        copy = self._arriving.pop(label, None) or Copy(label, b"")
        copy.payload = payload
        copy.crc = crc
        self._copies[label.place] = copy

    def _held(self, label: Label) -> Copy | None:
        copy = self._copies.get(label.place)
        return copy if copy and copy.label == label else None

    def _send_small_copies(self) -> None:
        while self._has_unsent.wait():
            self._has_unsent.clear()
            copies = [self._unsent.pop(place) for place in list(self._unsent)]
            neighbour = self._neighbour
            if copies and neighbour is not None:
                small = [(copy.label, copy.payload) for copy in copies]
                trouble = _failure_of(partial(neighbour, "take_small", small))
                if neighbour is self._neighbour:  # else it is news of an earlier start
                    self.trouble = trouble


def _failure_of(send: Callable[[], object]) -> str | None:
    try:
        send()
    except Exception as error:  # Ray's, or whatever the neighbour raised
        last_line = str(error).strip().rpartition("\n")[2]
        return f"the neighbouring node did not take them ({type(error).__name__}: {last_line:.200})"
    return None


def _transfer(copy: Copy, peer: Peer) -> None:
    for offset, chunk in copy.chunks():
        peer("take_chunk", copy.label, offset, chunk)
    peer("take_rest", copy.label, copy.payload, copy.crc)


def directory_for(ranks: set[int], node: str, held: Mapping[str, list[Label]]) -> dict[Label, str]:
    """List what these ranks may resume from: their own copies, and the nearest model that fits."""
    nearest_last = sorted(held, key=lambda holder: holder == node)
    found = {label: holder for holder in nearest_last for label in held[holder]}
    own = {label: holder for label, holder in found.items() if label.rank in ranks}
    wanted = {(label.moment, label.replica) for label in own}
    models = {
        (label.moment, label.replica): label
        for holder in nearest_last
        for label in held[holder]
        if label.has_model and (label.moment, label.replica) in wanted
    }
    return own | {label: found[label] for label in models.values()}


def newest_whole_state(held: Mapping[str, list[Label]]) -> dict[Label, str]:
    """Return the fewest copies that give every rank its state at the newest moment, and who holds each."""
    by_moment: defaultdict[Moment, dict[Label, str]] = defaultdict(dict)
    for holder, labels in held.items():
        for label in labels:
            by_moment[label.moment][label] = holder
    for moment in sorted(by_moment, key=lambda each: (each.revision, each.step, each.serial), reverse=True):
        holders = by_moment[moment]
        models = {label.replica: label for label in holders if label.has_model}
        small = [label for label in holders if not label.has_model]
        with_own_model = [label for label in holders if label.has_model]
        usable = [label for label in (*with_own_model, *small, *models.values()) if label.replica in models]
        by_rank = {label.rank: label for label in usable}  # the last of a rank's labels adds the least
        if len(by_rank) == moment.world_size:
            return {label: holders[label] for label in (*by_rank.values(), *models.values())}
    return {}
