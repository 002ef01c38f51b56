"""Where the run stands in its data: it can be saved, sought, and looked past."""

import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from guard.errors import UsageError
from guard.runs.assignment import SIGTERM_SEEN
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.batch import Batch
from guard_agents.data.epochs import Epochs, StateOf
from guard_agents.data.provenance import Provenance
from guard_agents.data.unreadable import Unreadable
from guard_agents.tensors.rng import RngState, preserved_rng
from guard_agents.tensors.trees import copy_tree, same

Position = dict[str, Any]
END = object()
"""In place of a batch, when the epoch has none left."""
_STEPS_TO_TRUST = 3


class _SecondPass(Enum):
    """What a stream was seen to do when it was iterated again."""

    UNTRIED = auto()
    STARTS_AGAIN = auto()
    GOES_ON = auto()


class _Ahead(NamedTuple):
    """A step's batches, fetched early for an experiment."""

    batch: Batch | None
    position: Position
    rng_before: dict[str, Any]
    rng_after: dict[str, Any]


class Cursor:
    """The position in the data. All ranks move their cursors together.

    An epoch ends for all when it ends for one.
    """

    def __init__(
        self,
        data: Any,
        accumulate: int,
        ranks: Collectives,
        device: torch.device,
        heartbeat: Heartbeat,
        report: Callable[[str], None],
        state_of: StateOf | None = None,
    ) -> None:
        """`report` is told, on all ranks, when the data does not come back the same."""
        self._report = report
        self._second_pass = _SecondPass.UNTRIED
        self._has_streams = False
        """On any rank."""
        self._is_safe_to_reopen = False
        """On all ranks."""
        self.data = data
        self.accumulate = accumulate
        self._epochs = Epochs(data, device, heartbeat.progress, state_of)
        self._ranks = ranks
        self._device = device
        self._heartbeat = heartbeat
        self._untouched_batches = 0
        self._batches: Iterator[Any] | None = None
        self._sought: Position | None = None
        self._reported: Position | None = None
        self._fetched_from: Position | None = None
        self._ahead: deque[_Ahead] = deque()
        self._lengths: list[int | None] = []
        self._offset = 0
        self._last_read: Any = None
        self._latest: Callable[[], Batch | None] = lambda: None
        """Returns the batch that was read last, if anything still holds it."""
        self.goes_past_errors = False
        """A batch whose samples raise is handed out as unreadable."""
        self.epoch = 0
        self.epoch_closed = False
        """The epoch's end has been acted on, and the next has not begun."""
        self.lost_batches = False
        """A rollback could not take the stream with it."""

    @property
    def is_one_shot(self) -> bool:
        """Whether the data is an iterator, which has no second epoch either."""
        return self._epochs.is_one_shot

    @property
    def only_goes_forward(self) -> bool:
        """Whether the data is known not to start again."""
        return self.is_one_shot or self._second_pass is _SecondPass.GOES_ON

    @property
    def is_known_to_rewind(self) -> bool:
        """Whether the data can be read again, as far as is known without trying a stream."""
        return not self.is_one_shot and (
            not self._has_streams or self._second_pass is _SecondPass.STARTS_AGAIN
        )

    @property
    def opening_leaves_trace(self) -> bool:
        """Whether opening an epoch again would change this rank's script."""
        return self._epochs.call_leaves_trace

    @property
    def readers(self) -> list[Any]:
        """The script's objects that reading the data again would call, and that the guard does not rewind."""
        return self._epochs.readers(are_batches_written_to=self._untouched_batches < 0)

    @property
    def can_rewind(self) -> bool:
        """Whether the data may be read again. Every rank asks, since a stream has to be tried once."""
        is_open = self._batches is not None and self._sought is None
        if (
            is_open
            and self._has_streams
            and self._second_pass is _SecondPass.UNTRIED
            and not self.is_one_shot
        ):
            self._try_second_pass()
        return not self.only_goes_forward

    def _try_second_pass(self) -> None:
        if not self._offset:
            self.peek(1)  # so that there is a first batch to compare with
        present = self.position()
        source = self._position_of_source()
        going_on = None
        if self._epochs.is_stream and self._batches is not None:
            with preserved_rng(self._device):
                going_on = self._epochs.try_again(source, self._batches)
        if not self._ranks.any(going_on is not None):
            self._second_pass = _SecondPass.STARTS_AGAIN
            self.seek(present)
            return
        if going_on is None:
            self._sought = source
            self._catch_up(alone=True)
        else:
            self._batches = going_on
        self._second_pass = _SecondPass.GOES_ON
        self._compare_notes(source)

    def _compare_notes(self, reached: Position | None = None) -> None:
        """Tell each other of the epoch that is open now, and of how it came back up to that position."""
        epochs = self._epochs
        difference = epochs.take_difference(reached) if reached else None
        own = [epochs.length(), epochs.is_stream, epochs.is_safe_to_reopen, difference]
        lengths, are_streams, are_safe, differences = zip(*self._ranks.gather(own), strict=True)
        self._lengths = list(lengths)
        self._has_streams = any(are_streams)
        self._is_safe_to_reopen = all(are_safe)
        if any(differences):
            self._report(next(filter(None, differences)))

    def begin(self, epoch: int) -> None:
        self._catch_up()  # a generator of the loader's own carries its state into the next epoch
        self._ahead.clear()  # a trainer ends an epoch without fetching the end that an experiment saw
        self._batches = self._epochs.begin(epoch)
        self.epoch, self._offset, self.epoch_closed = epoch, 0, False
        self._compare_notes()

    def begin_at(self, step: int) -> None:
        """Where a run that began at step 0 would stand. Data of unknown length begins where it is."""
        epoch = 0
        while step and all(lengths := self._ranks.gather(self._epochs.length_of(epoch))):
            steps = -(-min(lengths) // self.accumulate)
            if step < steps:
                break
            passed = 1 if self._epochs.may_differ else step // steps
            epoch, step = epoch + passed, step - passed * steps
        else:
            step = 0
        self.begin(epoch)
        if step and (position := self.position())["own"] is None:  # else the script has restored it
            self.seek({**position, "offset": step * self.accumulate, "delivered": None})

    @contextmanager
    def reporting(self, position: Position | None) -> Iterator[None]:
        """Meanwhile, `position` returns this one, though the cursor stays where it is."""
        self._reported = position
        try:
            yield
        finally:
            self._reported = None

    def position(self) -> Position:
        if self._reported is not None:
            return self._reported
        if self._sought is not None:
            return {**self._sought, "closed": self.epoch_closed}
        if self._ahead:
            return self._ahead[0].position
        return self._position_of_source()

    def _position_of_source(self, cheaply: bool = False) -> Position:
        state = self._epochs.state(self._offset, cheaply)
        place = {"epoch": self.epoch, "offset": self._offset, "closed": self.epoch_closed}
        return {**place, "ranks": self._ranks.size, **state}

    @property
    def can_put_back(self) -> bool:
        """Not if the last fetch failed before it had found its place."""
        return self._fetched_from is not None

    @property
    def fetched_from(self) -> Position | None:
        """The position before the last fetch."""
        return self._fetched_from

    def put_back(self) -> None:
        """Go back to before the last fetch."""
        self._sought = self._fetched_from
        self._ahead.clear()

    def seek(self, position: Position) -> None:
        """Takes effect at the next fetch. A stream that has begun and only goes forward stays where it is."""
        if self._batches is None or self.can_rewind:
            self._sought, self.epoch, self.epoch_closed = position, position["epoch"], position["closed"]
            self._ahead.clear()
        else:
            self.lost_batches = True

    def _catch_up(self, *, alone: bool = False) -> None:
        position = self._sought
        self._sought = None
        if position is None or (self.only_goes_forward and self._batches is not None):
            return
        if position.get("ranks", self._ranks.size) != self._ranks.size:  # each has another share now
            opening = {**position["opening"], "samplers": None}
            position = {**position, "opening": opening, "delivered": None}
        self._batches = None  # ends the old loader workers first
        with preserved_rng(self._device):
            self._batches = self._open_at(position)
        self._offset = position["offset"]
        if not alone:
            self._compare_notes(position)

    def _open_at(self, position: Position) -> Iterator[Any]:
        batches = self._epochs.resume(position)
        if position["closed"] and position["own"] is None and position["offset"] == self._epochs.length():
            next(batches, None)
        return batches

    def fetch(self) -> Batch | None:
        """The next step's argument; None when the epoch is over."""
        if not self._ahead:
            self._fetched_from = None
            self._catch_up()
            self._fetched_from = self._position_of_source(cheaply=True)
            return self._read()
        ahead = self._ahead.popleft()
        self._fetched_from = ahead.position
        if ahead.rng_before == ahead.rng_after:
            in_step = True
        elif in_step := RngState.capture(self._device).to_plain() == ahead.rng_before:
            RngState.from_plain(ahead.rng_after).restore(self._device)
        if self._ranks.any(not in_step) and self.can_rewind:  # it drew other numbers than it would now
            if in_step and ahead.rng_before != ahead.rng_after:
                RngState.from_plain(ahead.rng_before).restore(self._device)
            self.seek(ahead.position)
            return self._read()
        return ahead.batch

    def peek(self, distance: int) -> Batch | None:
        """The argument of a later step in this epoch, which `fetch` will still give."""
        with preserved_rng(self._device):
            while len(self._ahead) < distance:
                if self._ahead and self._ahead[-1].batch is None:
                    return None
                self._catch_up()
                if self._ahead:
                    RngState.from_plain(self._ahead[-1].rng_after).restore(self._device)
                if (latest := self._latest()) is not None:
                    latest.leave_the_source()
                position, before = self._position_of_source(), RngState.capture(self._device).to_plain()
                batch = self._read(protect=True)
                self._ahead.append(_Ahead(batch, position, before, RngState.capture(self._device).to_plain()))
        return self._ahead[distance - 1].batch

    def note_use(self, batch: Batch) -> None:
        """Batches are copied until the step has shown that it does not write to them."""
        if 0 <= self._untouched_batches < _STEPS_TO_TRUST:
            self._untouched_batches = -1 if batch.was_written_to else self._untouched_batches + 1

    @property
    def _is_written_to(self) -> bool:
        return self._untouched_batches < _STEPS_TO_TRUST

    def _next(self) -> Any:
        """One batch from the source, or `END`."""
        assert self._batches is not None
        try:
            batch = next(self._batches, END)
        except Exception:
            # SIGTERM has ended the loader's workers. The other ranks may be in this step already, and wait.
            if not (SIGTERM_SEEN.is_set() and not self.only_goes_forward):
                raise
            self._reopen()
            batch = next(self._batches, END)
        self._offset += batch is not END
        if isinstance(batch, Unreadable):
            if not self.goes_past_errors:
                raise batch.error
            traceback.clear_frames(batch.error.__traceback__)  # they would keep the loader's workers alive
            batch.has_stand_in = self._last_read is not None
        elif batch is not END:
            self._last_read = batch
        return batch

    def or_stand_in(self, batch: Any) -> Any:
        return copy_tree(self._last_read, same, same) if isinstance(batch, Unreadable) else batch

    def take_provenance(self, offset: int) -> Provenance:
        """Return where a batch came from that was just read."""
        return self._epochs.indices.take(offset)

    def _reopen(self) -> None:
        self._sought = self._position_of_source(cheaply=True)
        self._catch_up(alone=True)

    def _read(self, *, protect: bool = False) -> Batch | None:
        self._catch_up()
        lengths = [length for length in self._lengths if length is not None]
        known = len(lengths) == len(self._lengths)
        unequal = known and min(lengths) < max(lengths)
        wanted = min(self.accumulate, min(lengths) - self._offset) if unequal else self.accumulate
        start = self._offset
        batches: list[Any] = []
        sources: list[Provenance] = []
        while len(batches) < wanted and (batch := self._next()) is not END:
            batches.append(batch)
            sources.append(self.take_provenance(self._offset - 1))
        self._epochs.has_run_out |= len(batches) < wanted
        if not known and self._ranks.size > 1:
            counts = self._ranks.sum([len(batches) > place for place in range(self.accumulate)])
            del batches[counts.count(self._ranks.size) :]
        self._offset = start + len(batches)
        if not self._offset and not self.is_one_shot:
            raise UsageError(self._why_empty())
        if not batches:
            return None
        values = list(map(self.or_stand_in, batches))
        is_list = self.accumulate > 1
        protect = protect or self._is_written_to
        fetched = Batch(values if is_list else values[0], protect, sources[: len(values)], is_list=is_list)
        fetched.unreadable = next((each for each in batches if isinstance(each, Unreadable)), None)
        self._latest = weakref.ref(fetched)
        return fetched

    def _why_empty(self) -> str:
        on_a_rank = " on at least one rank" if self._ranks.size > 1 else ""
        again = ": if it can be iterated only once, pass a function of the epoch" if self.epoch else ""
        return f"the data is empty in epoch {self.epoch}{on_a_rank}{again}"

    @property
    def batches_read(self) -> int:
        """In this epoch."""
        return int(self._sought["offset"] if self._sought else self._offset)

    @property
    def at_known_end(self) -> bool:
        lengths = [length for length in self._lengths if length is not None]
        sized = bool(lengths) and len(lengths) == len(self._lengths)
        return sized and self.position()["offset"] >= min(lengths)

    def close(self) -> None:
        """End the loader's workers, unless the next call of `train` needs this very iterator to go on."""
        self._last_read = None
        if self._is_safe_to_reopen:
            self._let_go()

    def _let_go(self) -> None:
        if self._batches is not None and not self.only_goes_forward:
            self._sought = self.position()
            self._batches = None
            self._ahead.clear()
            self._epochs.end_workers()


class SavedPosition:
    """The position as part of the run's state, which is restored before there is a cursor to put there."""

    def __init__(self) -> None:
        self.cursor: Cursor | None = None
        self.restored: Position | None = None

    @property
    def epoch(self) -> int:
        return self.cursor.epoch if self.cursor else self.restored["epoch"] if self.restored else 0

    def save(self) -> Position | None:
        return self.cursor.position() if self.cursor else self.restored

    def load(self, position: Position) -> None:
        self.restored = position
        if self.cursor is not None:
            self.cursor.seek(position)
