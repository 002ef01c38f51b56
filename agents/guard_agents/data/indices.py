"""Remembers which samples of the dataset went into each recent batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, default_collate

from guard_agents.comm.barrier import ScriptsIterator, call_script
from guard_agents.data.delivery import Delivery
from guard_agents.data.provenance import UNKNOWN, Provenance

_KEPT_BATCHES = 512
"""A loader's workers are at most this far ahead of the step."""
_KEPT_SAMPLES_OF = 2
"""Batches that have not been handed out. A loader in this process may read one ahead."""


class IndexLog:
    """What a batch sampler has drawn, by the batch's offset in the epoch."""

    def __init__(self) -> None:
        self.begin(Delivery())

    def begin(self, delivery: Delivery) -> None:
        """Start a pass, whose indices go through `delivery`."""
        self._delivery = delivery
        self._drawn: dict[int, Provenance] = {}
        self._latest = -1

    def take(self, offset: int) -> Provenance:
        return self._drawn.pop(offset, UNKNOWN)

    def recording(self, batches: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
        is_stacked = loader.collate_fn is default_collate and loader.batch_sampler is not None
        for place, indices in enumerate(self._delivery.follow(batches)):
            if type(indices) is list:  # a sampler may reuse its list
                self._drawn[place] = Provenance(indices.copy(), is_stacked)
            self._drawn.pop(place - _KEPT_BATCHES, None)
            self._latest = place
            yield indices

    def collate_of(self, loader: DataLoader[Any]) -> Callable[[Any], Any]:
        """Return the loader's collate function, made to keep its samples where that is needed and free."""
        collate: Callable[[Any], Any] = loader.collate_fn
        if loader.num_workers or collate is default_collate or loader.batch_sampler is None:
            return collate

        def keeping_samples(samples: Any) -> Any:
            if self._latest in self._drawn and type(samples) is list:  # which it may sort in place
                self._drawn[self._latest] = self._drawn[self._latest]._replace(samples=samples.copy())
            self._drawn.pop(self._latest - _KEPT_SAMPLES_OF, None)
            return call_script(collate, samples)

        return keeping_samples

    @contextmanager
    def tapping(self, loader: DataLoader[Any]) -> Iterator[None]:
        """An iterator that is made of the loader meanwhile is recorded for as long as it lives."""
        if not can_be_tapped(loader):
            yield
            return
        own = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
        vars(loader).update(batch_sampler=_Tap(loader, self), collate_fn=self.collate_of(loader))
        try:
            yield
        finally:
            vars(loader).update(own)


def can_be_tapped(loader: Any) -> bool:
    """A subclass may look at its sampler's type."""
    return type(loader) is DataLoader and loader.batch_sampler is not None


class _Tap:
    def __init__(self, loader: DataLoader[Any], log: IndexLog) -> None:
        self._sampler: Any = loader.batch_sampler
        self._loader = loader
        self._log = log

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._log.recording(ScriptsIterator(self._sampler), self._loader)
