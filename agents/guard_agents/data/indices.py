"""Remembers which samples of the dataset went into each recent batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

_KEPT_BATCHES = 512
"""A loader's workers are at most this far ahead of the step."""


class IndexLog:
    """What a batch sampler has drawn, by the batch's offset in the epoch."""

    def __init__(self) -> None:
        self.drawn: dict[int, Any] = {}

    def recording(self, batches: Iterator[Any], offset: int = 0) -> Iterator[Any]:
        for place, indices in enumerate(batches, offset):
            self.drawn[place] = indices.copy() if type(indices) is list else None  # a sampler may reuse it
            self.drawn.pop(place - _KEPT_BATCHES, None)
            yield indices

    @contextmanager
    def tapping(self, loader: DataLoader[Any]) -> Iterator[None]:
        """An iterator that is made of the loader meanwhile is recorded for as long as it lives."""
        sampler = loader.batch_sampler
        if sampler is None or type(loader) is not DataLoader:  # a subclass may look at its sampler's type
            yield
            return
        vars(loader)["batch_sampler"] = _Tap(sampler, self)
        try:
            yield
        finally:
            vars(loader)["batch_sampler"] = sampler


class _Tap:
    def __init__(self, sampler: Any, log: IndexLog) -> None:
        self._sampler, self._log = sampler, log

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._log.recording(iter(self._sampler))
