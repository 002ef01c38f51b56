"""Reads a trainer's data through the guard's cursor, exactly when and as far as the trainer would."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.batch import Batch
from guard_agents.data.cursor import END, Cursor, Position
from guard_agents.data.window import Window
from guard_agents.tensors.rng import RngState, preserved_rng


class Source(NamedTuple):
    """A trainer's data, and its way of reading it."""

    data: Any
    """As `run.train` takes it."""
    is_over: Callable[[int], bool]
    """Whether the epoch ends after this many batches. Reading past its end could draw random numbers."""
    accumulate: Callable[[], int]
    lazy: bool
    """Each batch is fetched just before its forward pass, and not with the first of its step."""
    one_shot: bool = False


class WindowCursor(Cursor):
    """A cursor whose batches are windows."""

    def __init__(
        self,
        source: Source,
        ranks: Collectives,
        device: torch.device,
        heartbeat: Heartbeat,
        report: Callable[[str], None],
    ) -> None:
        super().__init__(source.data, 1, ranks, device, heartbeat, report)
        self._source = source
        self._newest: Window | None = None
        self._rng_at_opening: dict[str, Any] | None = None
        self._rng_before_first: dict[str, Any] | None = None
        self._rng_before_last: dict[str, Any] | None = None
        self._draws = False

    @property
    def is_one_shot(self) -> bool:
        return super().is_one_shot or self._source.one_shot

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        self._rng_at_opening, self._rng_before_first = self._rng(), None

    def pull(self) -> tuple[Any, bool]:
        """One batch, and whether the epoch ends with it."""
        if self._source.is_over(self._offset):
            return END, True
        rng = self._rng()
        if (batch := self._next()) is END:
            return END, True
        if self._offset == 1 and rng != self._rng_at_opening:  # a sampler draws its seed only now
            self._rng_before_first = rng
        self._rng_before_last = rng
        return batch, self._source.is_over(self._offset)

    def drain(self) -> None:
        window = self._newest
        if window is None or window.is_complete:
            return
        with preserved_rng(self._device):
            before = self._rng()
            while window.fetch_one():
                pass
            self._draws |= self._rng() != before

    def pass_over(self, batches: int, *, read: bool = True) -> None:
        """Go where a trainer's own checkpoint stood. A stateful loader is there already."""
        for _ in range(batches if read else 0):
            self.pull()
            self._heartbeat.progress()
        if not read:
            self._offset = batches

    def fetch(self) -> Batch | None:
        self.drain()
        if self._ahead and self._source.lazy and self._ranks.any(self._draws):
            self.seek(self._ahead[0].position)  # their draws belong between the forward passes
        return super().fetch()

    def _reopen(self) -> None:
        window, self._newest = self._newest, None  # which is being read, and is not to be drained
        super()._reopen()
        self._newest = window

    def _read(self, *, protect: bool = False) -> Window | None:
        self._catch_up()
        accumulate = self._source.accumulate()
        size = accumulate - self._offset % accumulate
        window = self._newest = Window(self, self.epoch, self._offset, size, protect or self._is_written_to)
        while window.fetch_one() and not self._source.lazy:
            pass
        self._latest = weakref.ref(window)
        return window if window.held else None

    def _position_of_source(self, cheaply: bool = False) -> Position:
        self.drain()
        position = super()._position_of_source(cheaply)
        return {**position, "before_first": self._rng_before_first, "before_last": self._rng_before_last}

    def _catch_up(self, *, alone: bool = False) -> None:
        self.drain()
        super()._catch_up(alone=alone)

    def _open_at(self, position: Position) -> Iterator[Any]:
        draws = _draws_to_repeat(position)
        start = min(draws, default=position["offset"])
        is_closed = position["closed"] and position.get("is_stream", False)
        batches = self._epochs.resume({**position, "closed": is_closed, "offset": start})
        for offset in range(start, position["offset"]):
            if offset in draws:
                RngState.from_plain(draws[offset]).restore(self._device)
            next(batches, None)
            self._heartbeat.progress()
        self._rng_at_opening = None
        self._rng_before_first, self._rng_before_last = position["before_first"], position["before_last"]
        return batches

    def close(self) -> None:
        """A trainer never goes on with the same cursor."""
        self._last_read = None
        self._let_go()

    def _rng(self) -> dict[str, Any]:
        return RngState.capture(self._device).to_plain()


def _draws_to_repeat(position: Position) -> dict[int, Any]:
    """The generators before those reads whose draws outlast them: a shuffle, and a batch read ahead."""
    offset, loader = position["offset"], position["loader"]
    if position.get("is_stream") and position["delivered"]:  # which has all the draws
        return {}
    if not offset or position["own"] is not None or (loader and loader["worker_rng"]):
        return {}
    draws = {0: position["before_first"]} | ({} if loader else {offset - 1: position["before_last"]})
    return {place: rng for place, rng in draws.items() if rng is not None}
