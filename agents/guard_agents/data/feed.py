"""Hands out the batch for each step across epochs, and remembers enough to do so again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from guard.errors import GuardError, UsageError
from guard.records import Activity
from guard.system.device_errors import device_error
from guard_agents.comm.barrier import call_script
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.batch import Batch
from guard_agents.data.cursor import Cursor, Position
from guard_agents.data.trail import USUAL_LENGTH, Trail
from guard_agents.tensors.rng import RngState, preserved_rng


class Feed:
    """The batches of a stretch of training, for the loop and for its replays."""

    def __init__(
        self,
        cursor: Cursor,
        device: torch.device,
        heartbeat: Heartbeat,
        epochs: int | None = None,
        on_epoch_end: Callable[[int], object] | None = None,
        after_callback: Callable[[], object] = lambda: None,
        on_pass: Callable[[Batch], object] = lambda batch: None,
    ) -> None:
        """`after_callback` is called in the next epoch, before its first fetch, if `on_epoch_end` has run."""
        self._cursor = cursor
        self._epochs = self._epochs_of_the_run = epochs
        self._on_epoch_end = on_epoch_end
        self._after_callback = after_callback
        self._on_pass = on_pass
        self._device = device
        self._heartbeat = heartbeat
        self._trail = Trail[RngState]()
        """The generators before each recent fetch, by step and epoch. The user's loop may draw from them."""
        self._last_mark = RngState.capture(device)
        self._restore_point = 0
        self._retracing = False
        self._before_raising: Callable[[], None] | None = None

    def go_past_errors(self, before_raising: Callable[[], None]) -> None:
        """Hand out unreadable batches. `before_raising` is called if the data raises and cannot go on."""
        self._cursor.goes_past_errors, self._before_raising = True, before_raising

    @property
    def can_rewind(self) -> bool:
        """Whether the data may be read again. Every rank asks, and only when about to go back.

        The first time, a stream is opened once more to find out, and that can change its order.
        """
        return self._cursor.can_rewind

    @property
    def is_known_to_rewind(self) -> bool:
        """The question for a run that may be healthy, since asking it touches nothing."""
        return self._cursor.is_known_to_rewind

    @property
    def opening_leaves_trace(self) -> bool:
        """Whether opening an epoch again would change this rank's script."""
        return self._cursor.opening_leaves_trace

    @property
    def readers(self) -> list[Any]:
        """The script's objects that reading the data again would call, and that the guard does not rewind."""
        return self._cursor.readers

    @property
    def is_one_shot(self) -> bool:
        """Whether the data is already known not to come back. Asking touches nothing."""
        return self._cursor.only_goes_forward

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    def next(self, index: int) -> Batch | None:
        """None when the data is over."""
        while not self._cursor.epoch_closed or self._begin_epoch(index):
            if (batch := self._fetch(index)) is not None:
                return batch
            self.close_epoch()
        return None

    def next_in_epoch(self, index: int) -> Batch | None:
        """For a loop that crosses from epoch to epoch itself. Its replays go no further than this epoch."""
        self._epochs = self._cursor.epoch + 1
        return self._fetch(index)

    def next_unseen(self, index: int) -> Batch | None:
        """For an experiment, which draws the numbers that the run drew, and ends epochs with no callback."""
        cursor = self._cursor
        with self.retracing():
            if not cursor.epoch_closed and (batch := self._fetch(index)) is not None:
                return batch
            if cursor.epoch + 1 == self._epochs_of_the_run:
                return None
            cursor.begin(cursor.epoch + 1)
            return self._fetch(index)

    def peek(self, distance: int) -> Batch | None:
        """The batch of a later step in this epoch."""
        return self._cursor.peek(distance)

    def pass_over(self, batch: Batch) -> None:
        """Do what the front end does for a skipped batch, as a trainer moves its scheduler on."""
        self._on_pass(batch)

    def put_back(self, index: int, *, with_rng: bool = True) -> None:
        """Undo this step's fetch, for a run that ends before the step."""
        self._cursor.put_back()
        if with_rng and (rng := self._trail.get(index, self._cursor.epoch)) is not None:
            rng.restore(self._device)

    def before_fetch(self, index: int) -> tuple[Position | None, RngState | None]:
        """What it takes to fetch this step's batch again in another process."""
        return self._cursor.fetched_from, self._trail.get(index, self._cursor.epoch)

    @contextmanager
    def as_before_fetch(self, index: int) -> Iterator[None]:
        """Meanwhile, the position and the generators read as they did before this step's fetch."""
        position, rng = self.before_fetch(index)
        with preserved_rng(self._device), self._cursor.reporting(position):
            if rng is not None:
                rng.restore(self._device)
            yield

    def note_use(self, batch: Batch, restore_point: int) -> None:
        """A replay would begin at that step."""
        self._restore_point = restore_point
        self._cursor.note_use(batch)

    def close_epoch_if_over(self) -> None:
        """For a run that ends with an epoch's last batch, and so never fetches past it."""
        if self._cursor.at_known_end and not self._cursor.epoch_closed:
            self.close_epoch()

    def close_epoch(self) -> None:
        cursor = self._cursor
        cursor.epoch_closed = True
        if self._on_epoch_end is not None and (not cursor.is_one_shot or cursor.batches_read):
            self._heartbeat.enter(Activity.USER_CODE)
            call_script(self._on_epoch_end, cursor.epoch)

    def _fetch(self, index: int) -> Batch | None:
        self._mark(index)
        self._heartbeat.enter(Activity.FETCHING)
        try:
            return self._cursor.fetch()
        except Exception as error:
            is_the_datas = not (isinstance(error, GuardError) or device_error(error) or self._retracing)
            if is_the_datas and self._before_raising and self._cursor.can_put_back:
                self._before_raising()
            raise

    def _begin_epoch(self, index: int) -> bool:
        cursor = self._cursor
        is_last = self._epochs is not None and cursor.epoch + 1 >= self._epochs
        if cursor.is_one_shot and not cursor.batches_read:
            raise UsageError("the data is empty")
        if is_last or (cursor.is_one_shot and cursor.lost_batches):
            return False
        if cursor.is_one_shot:
            raise UsageError(
                f"the data was exhausted at step {index}, and an iterator cannot start again: "
                "pass an iterable, or a function of the epoch that returns one"
            )
        self._heartbeat.enter(Activity.FETCHING)
        cursor.begin(cursor.epoch + 1)
        if self._on_epoch_end is not None:
            self._after_callback()
        return True

    def _mark(self, index: int) -> None:
        epoch = self._cursor.epoch
        if self._retracing and (rng := self._trail.get(index, epoch)) is not None:
            rng.restore(self._device)
            return
        rng = RngState.capture(self._device)
        self._last_mark = rng.sharing(self._last_mark, thoroughly=len(self._trail) > USUAL_LENGTH)
        self._trail.add(index, self._last_mark, self._restore_point, epoch)

    @contextmanager
    def retracing(self) -> Iterator[None]:
        """Meanwhile, each fetch begins with the generators as they were the first time."""
        was_retracing, self._retracing = self._retracing, True
        try:
            yield
        finally:
            self._retracing = was_retracing
