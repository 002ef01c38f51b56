"""Hands out the batch for each step across epochs, and remembers enough to do so again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from guard.errors import UsageError
from guard.records import Activity
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.cursor import Cursor
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in

_TRAIL_LENGTH = 1100
_STEPS_TO_TRUST = 3


class Feed:
    def __init__(
        self,
        cursor: Cursor,
        epochs: int | None,
        on_epoch_end: Callable[[int], object] | None,
        device: torch.device,
        heartbeat: Heartbeat,
    ) -> None:
        self.cursor = cursor
        self._epochs = epochs
        self._on_epoch_end = on_epoch_end
        self._device = device
        self._heartbeat = heartbeat
        self._trail: dict[tuple[int, int], RngState] = {}
        """The generators before each recent fetch, by step and epoch. The user's loop may draw from them."""
        self._python_rng: Any = None
        self._retracing = False
        self._untouched_batches = 0
        self.after_epoch_end: Callable[[], object] = lambda: None
        """Called in the next epoch, before its first fetch, if the user's callback has run."""
        self.lost_batches = False
        """A rollback could not take a one-shot stream with it."""

    def next(self, index: int) -> "Batch | None":
        """None when the data is over."""
        cursor = self.cursor
        while True:
            if cursor.epoch_closed and not self._begin_epoch(index):
                return None
            self._mark(index)
            self._heartbeat.enter(Activity.FETCHING)
            if batches := cursor.fetch():
                return self._held(batches)
            self.close_epoch()

    @property
    def has_callback(self) -> bool:
        return self._on_epoch_end is not None

    def put_back(self, index: int) -> None:
        """Undo this step's fetch, for a run that saves and ends before it."""
        self.cursor.put_back()
        if (rng := self._trail.get((index, self.cursor.epoch))) is not None:
            rng.restore(self._device)

    def peek(self, distance: int) -> "Batch | None":
        batches = self.cursor.peek(distance)
        return Batch(self._as_argument(batches), protect=True) if batches else None

    def close_epoch(self) -> None:
        self.cursor.epoch_closed = True
        if self._on_epoch_end is not None and (self.cursor.can_rewind or self.cursor.batches_read):
            self._heartbeat.enter(Activity.USER_CODE)
            self._on_epoch_end(self.cursor.epoch)

    def _begin_epoch(self, index: int) -> bool:
        cursor = self.cursor
        is_last = self._epochs is not None and cursor.epoch + 1 >= self._epochs
        if not cursor.can_rewind and not cursor.batches_read:
            raise UsageError("the data is empty")
        if is_last or (not cursor.can_rewind and self.lost_batches):
            return False
        if not cursor.can_rewind:
            raise UsageError(
                f"the data was exhausted at step {index}, and an iterator cannot start again: "
                "pass an iterable, or a function of the epoch that returns one"
            )
        self._heartbeat.enter(Activity.FETCHING)
        cursor.begin(cursor.epoch + 1)
        if self._on_epoch_end is not None:
            self.after_epoch_end()
        return True

    def _as_argument(self, batches: list[Any]) -> Any:
        return batches if self.cursor.accumulate > 1 else batches[0]

    def _held(self, batches: list[Any]) -> "Batch":
        return Batch(self._as_argument(batches), protect=self._untouched_batches < _STEPS_TO_TRUST)

    def note_use(self, batch: "Batch") -> None:
        """Batches are copied until the step has shown that it does not write to them."""
        if 0 <= self._untouched_batches < _STEPS_TO_TRUST:
            self._untouched_batches = -1 if batch.was_written_to else self._untouched_batches + 1

    def _mark(self, index: int) -> None:
        key = (index, self.cursor.epoch)
        if self._retracing and key in self._trail:
            self._trail[key].restore(self._device)
            return
        rng = RngState.capture(self._device)
        if rng.python != self._python_rng:  # 20 kB that seldom change, so the marks share them
            self._python_rng = rng.python
        self._trail.pop(key, None)
        self._trail[key] = rng._replace(python=self._python_rng)
        if len(self._trail) > _TRAIL_LENGTH:
            del self._trail[next(iter(self._trail))]

    @contextmanager
    def retracing(self) -> Iterator[None]:
        """Meanwhile, each fetch begins with the generators as they were the first time."""
        was_retracing, self._retracing = self._retracing, True
        try:
            yield
        finally:
            self._retracing = was_retracing


class Batch:
    """The step's argument, kept as it was fetched for any later run of the same step."""

    def __init__(self, value: Any, protect: bool) -> None:
        self._unused: list[Any] = [value]
        self._copy = _twin if protect else same
        self.pristine = copy_tree(value, self._copy, same)
        tensors = [tensor for _, tensor in tensors_in(value) if not tensor.is_inference()] if protect else []
        self._versions = [(tensor, tensor._version) for tensor in tensors]

    def take(self) -> Any:
        """The user's own object the first time, and then copies."""
        return self._unused.pop() if self._unused else self.copy()

    def copy(self) -> Any:
        return copy_tree(self.pristine, self._copy, same)

    @property
    def was_written_to(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    return cloned(tensor).requires_grad_(tensor.requires_grad)
