"""The batches of one update, which a trainer may fetch one by one between its forward passes."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from guard_agents.data.batch import Batch, Part
from guard_agents.data.cursor import END
from guard_agents.data.provenance import Provenance
from guard_agents.data.unreadable import Unreadable


class Reader(Protocol):
    def pull(self) -> tuple[Any, bool]: ...

    def or_stand_in(self, batch: Any) -> Any: ...

    def drain(self) -> None: ...

    def take_provenance(self, offset: int) -> Provenance: ...


class Window(Batch):
    """The batches of one update. Those that no attempt has reached yet may still be in the loader."""

    def __init__(self, reader: Reader, epoch: int, offset: int, size: int, protect: bool) -> None:
        self.epoch, self.offset = epoch, offset
        self.ends_epoch = False
        self.held: list[Batch] = []
        self._reader, self._size, self._protect = reader, size, protect
        self._is_taken = False

    @property
    def is_complete(self) -> bool:
        return len(self.held) == self._size or self.ends_epoch

    def fetch_one(self) -> bool:
        if self.is_complete:
            return False
        batch, self.ends_epoch = self._reader.pull()
        if isinstance(batch, Unreadable):
            self.unreadable = self.unreadable or batch
        if batch is not END:
            source = self._reader.take_provenance(self.offset + len(self.held))
            self.held.append(Batch(self._reader.or_stand_in(batch), self._protect, [source]))
        return batch is not END

    def complete(self) -> int:
        """Fetch the rest without a trace in the generators. Returns how many batches there are."""
        if not self.is_complete:
            self._reader.drain()
        return len(self.held)

    def refill(self, batches: Sequence[Any], epoch: int, offset: int, ends_epoch: bool) -> None:
        """Become the window that held these batches."""
        self.held, self._size = [Batch(batch, protect=True) for batch in batches], len(batches)
        self.epoch, self.offset, self.ends_epoch, self.unreadable = epoch, offset, ends_epoch, None

    def take(self) -> "MicroBatches":
        if self._is_taken:
            return self.copy()
        self._is_taken = True
        return MicroBatches(self, [batch.take() for batch in self.held])

    def copy(self) -> "MicroBatches":
        self.complete()
        return MicroBatches(self, [batch.copy() for batch in self.held])

    def leave_the_source(self) -> None:
        self.complete()
        for batch in self.held:
            batch.leave_the_source()

    @property
    def pristine(self) -> list[Any]:
        return [batch.pristine for batch in self.held]

    @property
    def parts(self) -> list[Part]:
        return [part for batch in self.held for part in batch.parts]

    def made_of(self, part: Any) -> "MicroBatches":
        return MicroBatches(self, [batch.made_of(part) for batch in self.held])

    @property
    def was_written_to(self) -> bool:
        return any(batch.was_written_to for batch in self.held)


class MicroBatches(list[Any]):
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
