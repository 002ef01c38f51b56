"""The key-value store that torchrun's agent keeps on rank 0's host, as failover uses it."""

import json
import threading
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from guard.runs.copies import Label, Moment
from guard_agents.torch_internals.distributed import default_store

SLOTS = ("own 0", "own 1", "own with model 0", "own with model 1")
_PULSE_SECONDS = 1.0
_QUICKEST_POLL_SECONDS = 0.002
_SLOWEST_POLL_SECONDS = 0.1
_JOIN_SECONDS = 1.0


class SmallCopy(NamedTuple):
    """A rank's own state at one moment."""

    label: Label
    payload: bytes


class Silence(NamedTuple):
    """Who has gone longest without a sign of life."""

    who: str
    seconds: float


class AgentStore:
    """Holds each rank's small copies and its pulse. Any call may wait for ever once that host is lost.

    The small copies of the ranks on that host would be lost with it, so a rank elsewhere mirrors them.
    """

    def __init__(self, start: str, rank: int, world_size: int) -> None:
        self._store = default_store()
        self._prefix = f"guard/copies/{start}"
        self._rank = rank
        self._world_size = world_size
        self.mirrored_ranks: tuple[int, ...] = ()
        self.takes_roll_calls = False
        """Set it only once every rank has made its store."""
        self.trouble: str | None = None
        self._held: dict[tuple[int, str], SmallCopy] = {}
        self._awaited: Mapping[str, Moment] = {}
        """By slot, the moment of which the mirrored ranks' copies are due."""
        self._pulses: dict[int, tuple[bytes, float]] = {}
        """By rank, its last pulse and when that was first seen."""
        self._last_answer = time.monotonic()
        self._has_work = threading.Event()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._store.set(self._key(rank, "pulse"), "")

    def open(self) -> None:
        """Begin to send this rank's pulse, and to mirror."""
        self._pulses = {}
        self._last_answer = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_in_touch, args=(self._closed,), name="guard-copies", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._has_work.set()
        if self._thread is not None:
            self._thread.join(_JOIN_SECONDS)

    def put(self, copy: SmallCopy) -> None:
        """Keep one of this rank's copies, here and in the store."""
        label = copy.label
        self._held[label.rank, label.slot] = copy
        if self.mirrored_ranks:
            self._awaited = {**self._awaited, label.slot: label.moment}
            self._has_work.set()
        if self.trouble:
            return
        try:
            self._store.set(self._key(label.rank, label.slot), _encoded(copy))
        except RuntimeError as error:
            self._note_failure(error)

    def held_here(self) -> list[SmallCopy]:
        """Return this rank's copies and the mirrored ones. It does not wait for the store."""
        return list(self._held.values())

    def read_all(self) -> list[SmallCopy]:
        """Return the copies of all ranks."""
        found = (self._read(rank, slot) for rank in range(self._world_size) for slot in SLOTS)
        return [copy for copy in found if copy is not None]

    def is_first_to_claim(self, topic: str) -> bool:
        return bool(self._store.add(f"{self._prefix}/claims/{topic}", 1) == 1)

    def longest_silence(self) -> Silence:
        """Return who has been silent for longest, as far as this rank has looked. It does not wait."""
        unanswered = time.monotonic() - self._last_answer
        pulses = dict(self._pulses)
        if pulses:
            rank = min(pulses, key=lambda rank: pulses[rank][1])
            silent_before = self._last_answer - pulses[rank][1]
            if silent_before > 2 * _PULSE_SECONDS:
                return Silence(f"rank {rank}", silent_before + unanswered)
        return Silence("torchrun's store on rank 0's host", unanswered)

    def _keep_in_touch(self, closed: threading.Event) -> None:
        delay = _PULSE_SECONDS
        next_pulse = 0.0
        try:
            while not closed.is_set():
                if time.monotonic() >= next_pulse:
                    next_pulse = time.monotonic() + _PULSE_SECONDS
                    self._exchange_pulses()
                is_complete = self._mirror()
                delay = _PULSE_SECONDS if is_complete else min(2 * delay, _SLOWEST_POLL_SECONDS)
                if self._has_work.wait(delay):
                    self._has_work.clear()
                    delay = _QUICKEST_POLL_SECONDS
        except RuntimeError as error:
            self._note_failure(error)

    def _exchange_pulses(self) -> None:
        self._store.set(self._key(self._rank, "pulse"), str(time.monotonic()))
        ranks = range(self._world_size) if self.takes_roll_calls else [self._rank]
        pulses = self._store.multi_get([self._key(rank, "pulse") for rank in ranks])
        now = time.monotonic()
        for rank, pulse in zip(ranks, pulses, strict=True):
            if rank not in self._pulses or self._pulses[rank][0] != pulse:
                self._pulses[rank] = (pulse, now)
        self._last_answer = now

    def _mirror(self) -> bool:
        """Fetch the mirrored ranks' copies that are due, and return whether all have come."""
        is_complete = True
        for slot, moment in self._awaited.items():
            for rank in self.mirrored_ranks:
                if self._has_mirrored(rank, slot, moment):
                    continue
                copy = self._read(rank, slot)
                if copy is not None:
                    self._held[rank, slot] = copy
                is_complete &= self._has_mirrored(rank, slot, moment)
        return is_complete

    def _has_mirrored(self, rank: int, slot: str, moment: Moment) -> bool:
        copy = self._held.get((rank, slot))
        return copy is not None and copy.label.moment.serial >= moment.serial

    def _read(self, rank: int, slot: str) -> SmallCopy | None:
        key = self._key(rank, slot)
        if not self._store.check([key]):
            return None
        fields, _, payload = self._store.get(key).partition(b"\n")
        return SmallCopy(Label.from_json(json.loads(fields)), payload)

    def _note_failure(self, error: Exception) -> None:
        first_line = str(error).partition("\n")[0]
        self.trouble = f"torchrun's store does not take them ({first_line})"

    def _key(self, rank: int, slot: str) -> str:
        return f"{self._prefix}/{rank}/{slot}"


def at_moment(copies: Iterable[SmallCopy], moment: Moment) -> dict[int, SmallCopy]:
    """Return, by rank, the copies of one moment."""
    return {copy.label.rank: copy for copy in copies if copy.label.moment == moment}


def _encoded(copy: SmallCopy) -> bytes:
    return json.dumps(copy.label).encode() + b"\n" + copy.payload
