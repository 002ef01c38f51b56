"""The batches of one update, which a trainer may fetch one by one between its forward passes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from guard_agents.data.feed import Batch

if TYPE_CHECKING:
    from guard_agents.data.window_cursor import WindowCursor

END = object()
"""In place of a batch, when the epoch has none left."""


class Window(Batch):
    """The batches of one update. Those that no attempt has reached yet may still be in the loader."""

    def __init__(self, cursor: "WindowCursor", size: int, protect: bool) -> None:
        self.epoch, self.offset = cursor.epoch, cursor.batches_read
        self.ends_epoch = False
        self.held: list[Batch] = []
        self._cursor, self._size, self._protect = cursor, size, protect
        self._is_taken = False

    @property
    def is_complete(self) -> bool:
        return len(self.held) == self._size or self.ends_epoch

    def fetch_one(self) -> bool:
        if self.is_complete:
            return False
        batch, self.ends_epoch = self._cursor.pull()
        if batch is not END:
            self.held.append(Batch(batch, self._protect))
        return batch is not END

    def complete(self) -> int:
        """Fetch the rest without a trace in the generators. Returns how many batches there are."""
        if not self.is_complete:
            self._cursor.drain()
        return len(self.held)

    def take(self) -> "Turn":
        if self._is_taken:
            return self.copy()
        self._is_taken = True
        return Turn(self, [batch.take() for batch in self.held])

    def copy(self) -> "Turn":
        self.complete()
        return Turn(self, [batch.copy() for batch in self.held])

    @property
    def pristine(self) -> list[Any]:
        return [batch.pristine for batch in self.held]

    @property
    def was_written_to(self) -> bool:
        return any(batch.was_written_to for batch in self.held)


class Turn(list[Any]):
    """A window's batches for one run of the step. It is a list so that the probe finds the inputs."""

    def __init__(self, window: Window, batches: list[Any]) -> None:
        super().__init__(batches)
        self.window = window

    def as_fetched(self) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is the step's last."""
        window, place = self.window, 0
        while place < len(self) or window.fetch_one():
            if place == len(self):
                self.append(window.held[place].take())
            place += 1
            yield self[place - 1], window.is_complete and place == len(window.held)
