"""Remembers which samples of the dataset went into each recent batch."""

import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from guard.code_names import names_in

_KEPT_BATCHES = 512
"""A loader's workers are at most this far ahead of the step."""
_REORDERING = {"sort", "sorted", "argsort", "lexsort", "shuffle", "randperm", "permutation", "reversed"}


class IndexLog:
    """What a batch sampler has drawn, by the batch's offset in the epoch."""

    def __init__(self) -> None:
        self.drawn: dict[int, Any] = {}

    def recording(self, batches: Iterator[Any], collate: Any, offset: int = 0) -> Iterator[Any]:
        keeps_order = not _may_reorder(collate)
        for place, indices in enumerate(batches, offset):  # a sampler may reuse its list
            self.drawn[place] = indices.copy() if keeps_order and type(indices) is list else None
            self.drawn.pop(place - _KEPT_BATCHES, None)
            yield indices

    @contextmanager
    def tapping(self, loader: DataLoader[Any]) -> Iterator[None]:
        """An iterator that is made of the loader meanwhile is recorded for as long as it lives."""
        sampler = loader.batch_sampler
        if sampler is None or type(loader) is not DataLoader:  # a subclass may look at its sampler's type
            yield
            return
        vars(loader)["batch_sampler"] = _Tap(sampler, loader.collate_fn, self)
        try:
            yield
        finally:
            vars(loader)["batch_sampler"] = sampler


class _Tap:
    def __init__(self, sampler: Any, collate: Any, log: IndexLog) -> None:
        self._sampler, self._collate, self._log = sampler, collate, log

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._log.recording(iter(self._sampler), self._collate)


def _may_reorder(collate: Any, depth: int = 2) -> bool:
    """Told from its code, since to run it or the dataset once more could change the run."""
    if isinstance(collate, functools.partial):
        return _may_reorder(collate.func, depth)
    if not isinstance(function := getattr(collate, "__func__", collate), types.FunctionType):
        parts = (type(collate).__call__, *getattr(collate, "__dict__", {}).values())
        return depth > 0 and any(_may_reorder(each, depth - 1) for each in parts if callable(each))
    names = set(names_in(function))
    helpers = (each for each in map(function.__globals__.get, names) if isinstance(each, types.FunctionType))
    return bool(names & _REORDERING) or (depth > 0 and any(_may_reorder(each, 0) for each in helpers))
