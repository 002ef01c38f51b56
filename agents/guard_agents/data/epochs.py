"""Opens one epoch of any kind of data, at its start or at a saved position."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from guard.errors import UsageError
from guard_agents.data.indices import IndexLog
from guard_agents.data.map_loader import MapLoader, is_map_loader
from guard_agents.data.unreadable import iterate
from guard_agents.tensors.rng import RngState, from_bytes, to_bytes
from guard_agents.tensors.trees import cloned, copy_tree


class Epochs:
    """The user's data as iterators. `on_progress` hears of each batch that is read only to be passed over."""

    def __init__(self, data: Any, device: torch.device, on_progress: Callable[[], None]) -> None:
        if not (_is_iterable(data) or callable(data)):
            raise UsageError(
                f"data should be an iterable or a function of the epoch, not {type(data).__name__}"
            )
        self._data = data
        self._on_progress = on_progress
        self._device = device
        self._current: Any = None
        self._map_loader: MapLoader | None = None
        self._opening: dict[str, Any] = {}
        self._own: dict[str, Any] | None = None
        self.indices = IndexLog()
        self.has_run_out = False
        """The open epoch's iterator has raised StopIteration."""
        self.is_one_shot = isinstance(data, Iterator) and _own_state(data) is None

    def begin(self, epoch: int) -> Iterator[Any]:
        rng = RngState.capture(self._device).to_plain()
        self._select(epoch)
        self._opening = {
            "rng": rng,
            "generators": [to_bytes(each.get_state()) for each in self._generators()],
        }
        batches = self._map_loader.begin() if self._map_loader else iterate(self._current, self.indices)
        self.state(0)
        return batches

    def state(self, offset: int, cheaply: bool = False) -> dict[str, Any]:
        """`cheaply` takes the data's own state from when it was last asked, to be read forward from."""
        if not cheaply:
            own = None if self._map_loader else _own_state(self._current)
            place = {"offset": offset, "ran_out": self.has_run_out}
            self._own = None if own is None else {**place, "state": copy_tree(own, cloned)}
        return {
            "opening": self._opening,
            "own": self._own,
            "loader": self._map_loader and self._map_loader.state(),
        }

    def resume(self, epoch: int, offset: int, state: dict[str, Any]) -> Iterator[Any]:
        """Disturbs the global generators, which the caller puts back."""
        self._opening = state["opening"]
        RngState.from_plain(self._opening["rng"]).restore(self._device)
        self._select(epoch)
        self._rewind_generators()
        if self._map_loader and state["loader"]:
            return self._map_loader.resume(offset, state["loader"], self._rewind_all_rng)
        self._own, to_pass = state["own"], offset
        if self._own is not None and hasattr(self._current, "load_state_dict"):
            self._current.load_state_dict(copy_tree(self._own["state"], cloned))
            to_pass -= self._own["offset"]
            if self._own["ran_out"]:  # iterating from this state would begin the next epoch
                self.has_run_out = True
                _own_state(self._current)  # makes a lazy loader take the state now
                return iter(())
        batches = iterate(self._current, self.indices)
        for _ in islice(batches, to_pass):
            to_pass -= 1
            self._on_progress()
        if to_pass > 0:
            raise UsageError(
                f"the data ended before batch {offset} of epoch {epoch}, where the run stood: "
                "it must give the same batches each time it is iterated"
            )
        return batches

    def length(self) -> int | None:
        """Of the open epoch, where `len` can be trusted."""
        data = self._current
        is_indexed = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
        try:
            return len(data) if is_indexed or isinstance(data, Sequence | torch.Tensor) else None
        except TypeError:  # a sampler without a length
            return None

    def length_of(self, epoch: int) -> int | None:
        """Before any epoch is open."""
        self._select(epoch)
        return self.length()

    @property
    def may_differ(self) -> bool:
        """In length, from epoch to epoch."""
        return not _is_iterable(self._data)

    def _select(self, epoch: int) -> None:
        self.has_run_out = False
        self.indices.drawn.clear()
        self._current = self._data if _is_iterable(self._data) else self._data(epoch)
        if not _is_iterable(self._current):
            raise UsageError(f"data({epoch}) should return an iterable, not {type(self._current).__name__}")
        if not is_map_loader(self._current):
            self._map_loader = None
        elif self._map_loader is None or self._map_loader.loader is not self._current:
            self._map_loader = MapLoader(self._current, self.indices)
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _samplers(self) -> list[Any]:
        batch_sampler = getattr(self._current, "batch_sampler", None)
        sampler = getattr(self._current, "sampler", None)
        found = [self._current, sampler, batch_sampler]
        found += [getattr(outer, "sampler", None) for outer in (sampler, batch_sampler)]
        return list({id(each): each for each in found if each is not None}.values())

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(holder, "generator", None) for holder in self._samplers())
        return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())

    def _rewind_generators(self) -> None:
        for generator, state in zip(self._generators(), self._opening["generators"], strict=False):
            generator.set_state(from_bytes(state))

    def _rewind_all_rng(self) -> None:
        RngState.from_plain(self._opening["rng"]).restore(self._device)
        self._rewind_generators()


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _own_state(data: Any) -> Any:
    if not (hasattr(data, "state_dict") and hasattr(data, "load_state_dict")):
        return None
    try:
        return data.state_dict()
    except (AttributeError, NotImplementedError, RuntimeError):
        return None  # Accelerate's loader has one that only raises
