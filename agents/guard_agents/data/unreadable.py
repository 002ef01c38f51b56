"""Lets a loader go on past a batch whose samples raised."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from guard.system.device_errors import device_error
from guard_agents.comm.barrier import ScriptsIterator, call_script
from guard_agents.data.indices import IndexLog, can_be_tapped
from guard_agents.torch_internals.loaders import is_loader_iterator, was_raised_by_samples


@dataclass
class Unreadable:
    """In place of a batch that the dataset or the collate function raised for."""

    error: Exception
    has_stand_in: bool = False
    """An earlier batch takes its place in the step, so that this rank joins in the step's collectives."""


class PastErrors:
    """A map-style loader's iterator, which gives an `Unreadable` where that would raise."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> "PastErrors":
        return self

    def __next__(self) -> Any:
        try:
            return call_script(next, self._batches)
        except StopIteration:
            raise
        except Exception as error:
            if device_error(error) or not was_raised_by_samples(error):
                raise
            return Unreadable(error)


def iterate(data: Iterable[Any], log: IndexLog) -> Iterator[Any]:
    """A stream that has raised is over, and to go on would silently lose the rest of it."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return ScriptsIterator(data)
    if _is_accelerates(data):
        return _through_accelerate(data, log)
    with log.tapping(data):
        batches = ScriptsIterator(data)
    return PastErrors(batches.inner) if is_loader_iterator(batches.inner) else batches


def is_tapped(loader: Any) -> bool:
    """Return whether `iterate` gets to see this map-style loader's indices."""
    return can_be_tapped(loader.base_dataloader if _is_accelerates(loader) else loader)


def _is_accelerates(loader: Any) -> bool:
    return type(loader).__name__ == "DataLoaderShard" and "base_dataloader" in vars(loader)


def _through_accelerate(loader: Any, log: IndexLog) -> Iterator[Any]:
    """Its iterator is a generator that reads ahead, so the error has to be caught beneath it."""
    base, batches = loader.base_dataloader, ScriptsIterator(loader)
    vars(base)["__iter__"] = lambda: iterate(base, log)
    try:
        first = list(islice(batches, 1))
    finally:
        del vars(base)["__iter__"]
    while first:
        yield first.pop()
    yield from batches
