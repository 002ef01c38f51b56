"""A DataLoader's iterator, and the watch that it keeps on its workers."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter


def iterates_as_usual(loader: DataLoader[Any]) -> bool:
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def is_loader_iterator(batches: Iterator[Any]) -> bool:
    """Unlike a generator, it goes on after an error."""
    return isinstance(batches, _BaseDataLoaderIter)


def was_raised_by_samples(error: Exception) -> bool:
    """By the dataset or the collate function, here or in a worker. Not by the sampler or a dead worker."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    places = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    return bool(places & {("torch.utils.data._utils.fetch", "fetch"), ("torch._utils", "reraise")})


def has_persistent_iterator(loader: DataLoader[Any]) -> bool:
    return loader._iterator is not None


def drop_persistent_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


@contextmanager
def excusing_terminated_workers(on_terminated: Callable[[], object]) -> Iterator[None]:
    """torch raises from its SIGCHLD handler, so wherever the main thread is, when a loader's worker dies."""
    handling: Any = signal_handling
    check = handling._error_if_any_worker_fails

    def lenient_check() -> None:
        try:
            check()
        except RuntimeError as error:
            if "killed by signal: Terminated" not in str(error):
                raise
            on_terminated()

    handling._error_if_any_worker_fails = lenient_check
    try:
        yield
    finally:
        handling._error_if_any_worker_fails = check
