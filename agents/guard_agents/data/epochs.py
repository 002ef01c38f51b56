"""Opens one epoch of any kind of data, at its start or at a saved position."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from guard.errors import UsageError
from guard.text.messages import compose
from guard_agents.comm.barrier import call_script
from guard_agents.data.delivery import Delivery
from guard_agents.data.indices import IndexLog
from guard_agents.data.map_loader import MapLoader, is_map_loader
from guard_agents.data.sampler_state import SamplerState
from guard_agents.data.unreadable import is_tapped, iterate
from guard_agents.tensors.rng import RngState, from_bytes, to_bytes
from guard_agents.tensors.trees import cloned, copy_tree

_OTHER_BATCHES = compose(
    "the data gave different batches when it was read again",
    evidence="its first {offset} batches of epoch {epoch} are not those that were trained on",
    action="training goes on, so in this epoch some samples may be seen twice and some not at all",
)
_GOES_ON = compose(
    "the data gave different batches when it was read again",
    evidence="iterated again, it begins with another batch, as a queue does",
    action="the run continues from that batch, and not from its earlier position",
)
_OPENINGS_WATCHED = 2
"""A function may leave the first epoch as it is."""

StateOf = Callable[[Any], list[Any] | None]
"""Returns values that change with all that an object of the script's can reach, or None if it cannot."""


class _Kind(Enum):
    """How an epoch is entered in its middle, and how that is checked."""

    STATEFUL = auto()
    """Through its own `state_dict`, which is trusted."""
    SAMPLED = auto()
    """Its sampler draws again, and the indices are compared."""
    STORED = auto()
    """It is read again, which uses nothing up, and the batches are compared."""
    STREAM = auto()
    """The same, but only if its first batch shows that it starts again."""


class Epochs:
    """The user's data as iterators. `on_progress` hears of each batch that is read only to be passed over."""

    def __init__(
        self,
        data: Any,
        device: torch.device,
        on_progress: Callable[[], None],
        state_of: StateOf | None = None,
    ) -> None:
        if not (_is_iterable(data) or callable(data)):
            raise UsageError(
                f"data should be an iterable or a function of the epoch, not {type(data).__name__}"
            )
        self._data = data
        self._on_progress = on_progress
        self._state_of = state_of
        self._openings = 0
        self.call_leaves_trace = False
        """The data's function or `set_epoch` was seen to print or to change something, as by a shuffle."""
        self._device = device
        self._current: Any = None
        self._kind = _Kind.STORED
        self._map_loader: MapLoader | None = None
        self._sampler_state = SamplerState([], None)
        self._opening: dict[str, Any] = {}
        self._own: dict[str, Any] | None = None
        self._delivery = Delivery()
        self._difference: str | None = None
        self._next_epochs_batches: Iterator[Any] | None = None
        """Opened to see whether a finished epoch starts again. It did not, so it holds new records."""
        self.indices = IndexLog()
        self.has_run_out = False
        """The open epoch's iterator has raised StopIteration."""
        self.is_one_shot = isinstance(data, Iterator) and _own_state(data) is None

    @property
    def is_stream(self) -> bool:
        """Whether reading the open epoch again might use up new records."""
        return self._kind is _Kind.STREAM

    @property
    def is_safe_to_reopen(self) -> bool:
        """Whether the open epoch is known to come back the same."""
        return self._kind is _Kind.STATEFUL or (self._kind is _Kind.SAMPLED and not self._own_samplers())

    def readers(self, *, are_batches_written_to: bool) -> list[Any]:
        """Return the script's objects that make the open epoch's batches, unless they save their state."""
        data = self._current
        is_a_trainers = str(getattr(self._data, "__module__", "")).startswith("guard_agents.")
        readers = [] if data is self._data or is_a_trainers else [self._data]
        if self._kind is _Kind.STATEFUL:
            return readers
        if type(data) in (list, tuple, range, torch.Tensor):  # its batches are the data itself
            return [*readers, data] if are_batches_written_to else readers
        if not isinstance(data, DataLoader):
            return [*readers, data]
        # The walk of a script's state does not enter a framework's own wrappers.
        held = [data.dataset, data.collate_fn]
        for thing in held:
            own = getattr(thing, "__dict__", {})
            inner = [own.get("dataset"), own.get("data_collator"), *_listed(own.get("datasets"))]
            held += [part for part in inner if part is not None and not any(part is seen for seen in held)]
            readers += [thing, *own.values()]
        return readers

    def begin(self, epoch: int) -> Iterator[Any]:
        if self._next_epochs_batches is not None:
            batches = self._next_epochs_batches
            self._next_epochs_batches = None
            self._delivery.begin_anew(0)
            self.has_run_out = False
            return batches
        rng = RngState.capture(self._device).to_plain()
        self._select(epoch)
        self._opening = {
            "rng": rng,
            "generators": [to_bytes(each.get_state()) for each in self._generators()],
            "samplers": self._sampler_state.at_opening(),
        }
        self._observe(None)
        batches = self._map_loader.begin() if self._map_loader else iterate(self._current, self.indices)
        self.state(0)
        if self._own is not None:
            self._kind = _Kind.STATEFUL
        return self._followed(batches)

    def state(self, offset: int, cheaply: bool = False) -> dict[str, Any]:
        """`cheaply` takes the data's own state from when it was last asked, to be read forward from."""
        if not cheaply:
            own = None if self._map_loader else _own_state(self._current)
            place = {"offset": offset, "ran_out": self.has_run_out}
            self._own = None if own is None else {**place, "state": copy_tree(own, cloned)}
        is_observed = self._kind is not _Kind.STATEFUL
        return {
            "opening": self._opening,
            "own": self._own,
            "loader": self._map_loader and self._map_loader.state(),
            "delivered": self._delivery.state(offset) if is_observed else None,
            "is_stream": self.is_stream,
        }

    def resume(self, position: dict[str, Any]) -> Iterator[Any]:
        """Return the batches from this position on. The caller puts the global generators back."""
        offset = position["offset"]
        self._open_as_before(position)
        if self._map_loader and position["loader"]:
            return self._map_loader.resume(offset, position["loader"], self._rewind_all)
        self._own = position["own"]
        to_pass = offset - self._delivery.begins_at
        if self._own is not None and hasattr(self._current, "load_state_dict"):
            self._kind = _Kind.STATEFUL
            self._current.load_state_dict(copy_tree(self._own["state"], cloned))
            to_pass -= self._own["offset"]
            if self._own["ran_out"]:  # iterating from this state would begin the next epoch
                self.has_run_out = True
                _own_state(self._current)  # makes a lazy loader take the state now
                return iter(())
        batches = self._followed(iterate(self._current, self.indices))
        if self.is_stream and to_pass > 0:
            batches = _with_first_read(batches)
            if self._delivery.began_otherwise:
                return self._going_on(batches, position)
        for _ in islice(batches, to_pass):
            to_pass -= 1
            self._on_progress()
        if to_pass > 0:
            raise UsageError(
                f"the data ended before batch {offset} of epoch {position['epoch']}, where the run stood: "
                "it must give the same batches each time it is iterated"
            )
        return batches

    def try_again(self, position: dict[str, Any], present: Iterator[Any]) -> Iterator[Any] | None:
        """Open a stream once more, to see whether it starts again. The caller puts the generators back.

        If it does, this returns None, and the `present` iterator is of no more use, since the two may share
        a file. Otherwise it returns the batches to go on with, of which none is lost.
        """
        self._open_as_before(position)
        batches = _with_first_read(self._followed(iterate(self._current, self.indices)))
        if not self._delivery.began_otherwise:
            return None
        batches = self._going_on(batches, position)
        if position["closed"]:
            return batches
        self._delivery.disown()
        return _in_turns(batches, present)  # each may hold records that it has read ahead

    def take_difference(self, position: dict[str, Any]) -> str | None:
        """Return how the data that was read up to this position differed from before, if it did."""
        difference = self._difference
        self._difference = None
        if difference is None and self._delivery.differs:
            return _OTHER_BATCHES.format(**position)
        return difference

    def end_workers(self) -> None:
        """Let go of the persistent ones."""
        self._map_loader = None

    def length(self) -> int | None:
        """Of the open epoch, where `len` can be trusted."""
        try:
            return len(self._current) if _is_indexed(self._current) or _is_held(self._current) else None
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

    def _open_as_before(self, position: dict[str, Any]) -> None:
        self._opening = position["opening"]
        self._next_epochs_batches = None
        RngState.from_plain(self._opening["rng"]).restore(self._device)
        self._select(position["epoch"])
        self._rewind_samplers()
        self._observe(position.get("delivered"))  # an earlier release kept none

    def _going_on(self, batches: Iterator[Any], position: dict[str, Any]) -> Iterator[Any]:
        self._difference = _GOES_ON
        self._delivery.begin_anew(position["offset"])
        if not position["closed"]:
            return batches
        self._next_epochs_batches = batches
        return iter(())

    def _observe(self, earlier: dict[str, Any] | None) -> None:
        is_sampled = self._kind is _Kind.SAMPLED
        may_draw = bool(self._own_samplers()) if is_sampled else not _is_held(self._current)
        self._delivery = Delivery(earlier, may_draw=may_draw)
        self._delivery.after_first = self._sampler_state.note_first_draw
        self.indices.begin(self._delivery if is_sampled else Delivery())

    def _followed(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._delivery.follow(batches) if self._kind in (_Kind.STORED, _Kind.STREAM) else batches

    def _select(self, epoch: int) -> None:
        self.has_run_out = False
        self._openings += 1
        data = self._data if _is_iterable(self._data) else self._call(self._data, epoch)
        self._current = data
        if not _is_iterable(data):
            raise UsageError(f"data({epoch}) should return an iterable, not {type(data).__name__}")
        if not is_map_loader(data):
            self._map_loader = None
        elif self._map_loader is None or self._map_loader.loader is not data:
            self._map_loader = MapLoader(data, self.indices)
        if self._map_loader or (_is_indexed(data) and is_tapped(data)):
            self._kind = _Kind.SAMPLED
        elif _is_indexed(data) or _is_held(data):
            self._kind = _Kind.STORED
        else:
            self._kind = _Kind.STREAM
        own_samplers = self._own_samplers()
        if list(map(id, own_samplers)) != list(map(id, self._sampler_state.samplers)):
            self._sampler_state = SamplerState(own_samplers, getattr(data, "dataset", None))
        for sampler in self._samplers():
            if not hasattr(sampler, "set_epoch"):
                continue
            if sampler is data and _own_state(data) is None:  # nothing puts its state back
                self._call(sampler.set_epoch, epoch)
            else:
                call_script(sampler.set_epoch, epoch)

    def _call(self, function: Callable[[int], Any], epoch: int) -> Any:
        if self._state_of is None or self._openings > _OPENINGS_WATCHED or self.call_leaves_trace:
            return call_script(function, epoch)
        before = self._state_of(function)
        result = call_script(function, epoch)
        self.call_leaves_trace = not _differs_only_in(epoch, before, self._state_of(function))
        return result

    def _samplers(self) -> list[Any]:
        batch_sampler = getattr(self._current, "batch_sampler", None)
        sampler = getattr(self._current, "sampler", None)
        found = [self._current, sampler, batch_sampler]
        found += [getattr(outer, "sampler", None) for outer in (sampler, batch_sampler)]
        return _distinct(found)

    def _own_samplers(self) -> list[Any]:
        """Return those that are not torch's, which carry nothing but a generator."""
        if not _is_indexed(self._current):
            return []
        found = self._samplers()[1:]
        unsharded = getattr(self._current.batch_sampler, "batch_sampler", None)
        found = _distinct([*found, unsharded, getattr(unsharded, "sampler", None)])
        return [each for each in found if not type(each).__module__.startswith("torch.")]

    def _generators(self) -> list[torch.Generator]:
        found = _distinct(getattr(holder, "generator", None) for holder in self._samplers())
        return [each for each in found if isinstance(each, torch.Generator)]

    def _rewind_samplers(self) -> None:
        if (attributes := self._opening.get("samplers")) is not None:
            self._sampler_state.put_back(attributes)
        for generator, state in zip(self._generators(), self._opening["generators"], strict=False):
            generator.set_state(from_bytes(state))

    def _rewind_all(self) -> None:
        RngState.from_plain(self._opening["rng"]).restore(self._device)
        self._rewind_samplers()


def _differs_only_in(epoch: int, before: list[Any] | None, after: list[Any] | None) -> bool:
    """Tell whether a call has done no more than note the epoch, which it may do any number of times."""
    if before is None or after is None or len(before) != len(after):
        return False
    return all(
        old == new or (type(new) is int and new == epoch) for old, new in zip(before, after, strict=True)
    )


def _with_first_read(batches: Iterator[Any]) -> Iterator[Any]:
    first = list(islice(batches, 1))
    return chain(first, batches)


def _in_turns(*iterators: Iterator[Any]) -> Iterator[Any]:
    waiting = deque(iterators)
    while waiting:
        batches = waiting.popleft()
        for batch in islice(batches, 1):
            waiting.append(batches)
            yield batch


def _listed(datasets: Any) -> list[Any]:
    if isinstance(datasets, dict):
        return list(datasets.values())
    return list(datasets) if isinstance(datasets, list | tuple) else []


def _distinct(things: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in things if each is not None}.values())


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _is_indexed(data: Any) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def _is_held(data: Any) -> bool:
    return isinstance(data, Sequence | torch.Tensor)


def _own_state(data: Any) -> Any:
    if not (hasattr(data, "state_dict") and hasattr(data, "load_state_dict")):
        return None
    try:
        return data.state_dict()
    except (AttributeError, NotImplementedError, RuntimeError):
        return None  # Accelerate's loader has one that only raises
