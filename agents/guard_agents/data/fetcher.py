"""Gets the batches for `guard.watch`, and does so as a plain loop would if the guard's own way fails."""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from itertools import count, islice

from torch.utils.data import IterableDataset

from guard_agents.comm.barrier import Barrier, Part
from guard_agents.data.batch import Batch
from guard_agents.data.cursor import Cursor
from guard_agents.data.feed import Feed

DATA = Part(
    "handling of the data",
    "The data is iterated anew, so in this epoch, and after any resume, some samples may be seen twice and "
    "some not at all. Updates with NaN or inf are still skipped, and nothing else is repaired",
)


class Fetcher:
    """Takes batches from the feed, behind the barrier. The script's own errors pass."""

    def __init__(
        self,
        barrier: Barrier,
        feed: Feed,
        cursor: Cursor,
        epochs: int | None,
        on_epoch_end: Callable[[int], object] | None,
    ) -> None:
        self._barrier = barrier
        self._feed = feed
        self._cursor = cursor
        self._epochs = epochs
        self._on_epoch_end = on_epoch_end
        self._reached = (0, 0)
        """The epoch and the offset in it up to which batches were handed out."""
        self._plain: Iterator[Batch] | None = None

    def next(self, index: int) -> Batch | None:
        """Return the batch of this step, or None when the data is over."""
        return self._barrier.essential(DATA, partial(self._next_of_feed, index), self._next_plainly)

    def close_epoch_if_over(self) -> None:
        self._barrier.essential(DATA, self._feed.close_epoch_if_over, lambda: None)

    def _next_of_feed(self, index: int) -> Batch | None:
        self._reached = (self._cursor.epoch, self._cursor.batches_read)
        batch = self._feed.next(index)
        self._reached = (self._cursor.epoch, self._cursor.batches_read)
        return batch

    def _next_plainly(self) -> Batch | None:
        if self._plain is None:
            epoch, offset = self._reached
            offset = offset if epoch == self._cursor.epoch else 0
            self._plain = _plain_batches(self._cursor, offset, self._epochs, self._on_epoch_end)
        return next(self._plain, None)


def _plain_batches(
    cursor: Cursor, offset: int, epochs: int | None, on_epoch_end: Callable[[int], object] | None
) -> Iterator[Batch]:
    """Yield each step's batch from `offset` in the cursor's epoch on. Only the cursor's fields are used."""
    data = cursor.data
    first = cursor.epoch + cursor.epoch_closed
    for epoch in count(first) if epochs is None else range(first, epochs):
        cursor.epoch = epoch
        source = data if isinstance(data, Iterable) or hasattr(data, "__getitem__") else data(epoch)
        if hasattr(getattr(source, "sampler", None), "set_epoch"):
            source.sampler.set_epoch(epoch)
        # To pass over the batches of a stream could use up new records.
        is_indexed = isinstance(source, Sized) and not isinstance(
            getattr(source, "dataset", 0), IterableDataset
        )
        passed = offset if is_indexed and epoch == first and not cursor.epoch_closed else 0
        batches = islice(source, passed, None)
        is_empty = not passed
        while parts := list(islice(batches, cursor.accumulate)):
            is_empty = False
            yield Batch(parts if cursor.accumulate > 1 else parts[0], protect=False)
        if on_epoch_end is not None:
            on_epoch_end(epoch)
        if isinstance(data, Iterator) or (is_empty and epoch > first):
            return
