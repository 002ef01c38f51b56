"""Puts back the script's own objects, for a step that changes them too seldom to have been seen at it."""

import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.sandbox import copy_if_room, takes_writes
from guard_agents.diagnosis.script_state import cells_of, globals_of, own_attributes
from guard_agents.model.watched import Watched
from guard_agents.tensors.fingerprint import fingerprints

PutBack = Callable[[], object]


@contextmanager
def preserved(reached: list[Any], watched: Watched, ranks: Collectives) -> Iterator[None]:
    """Undo, in place, what the block does to the objects that `script_state` has reached.

    Every rank enters it, and it raises `Inconclusive` if there is no room. Only what has changed is written.
    """
    of_the_run = set(map(id, (*watched.parameters.values(), *watched.buffers().values())))
    tensors = [
        thing
        for thing in reached
        if isinstance(thing, torch.Tensor) and id(thing) not in of_the_run and takes_writes(thing)
    ]
    tensors += [torch.from_numpy(thing.view(np.uint8)) for thing in reached if _is_plain_array(thing)]
    copies = copy_if_room({"values": tensors}, ranks)["values"]
    digests = fingerprints(tensors)
    ways_back = [way for thing in reached for way in _ways_back(thing)]
    try:
        yield
    finally:
        for put_back in ways_back:
            put_back()
        for tensor, copy, before, after in zip(tensors, copies, digests, fingerprints(tensors), strict=True):
            if before != after and tensor.shape == copy.shape:
                tensor.data.copy_(copy)


def _is_plain_array(thing: Any) -> bool:
    if type(thing) is not np.ndarray or thing.dtype.hasobject:
        return False
    return bool(thing.flags.writeable and thing.flags.c_contiguous and thing.ndim and thing.size)


def _ways_back(thing: Any) -> list[PutBack]:
    match thing:
        case dict():
            return [partial(_refill_table, thing, dict(thing))]
        case list() | deque():
            return [partial(_refill, thing, thing.extend, list(thing))]
        case set():
            return [partial(_refill, thing, thing.update, list(thing))]
        case random.Random():
            return [partial(thing.setstate, thing.getstate())]
        case np.random.Generator():
            return [partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)]
        case np.random.RandomState() | torch.Generator():
            return [partial(thing.set_state, thing.get_state())]  # type: ignore[arg-type]
        case types.FunctionType():
            return [
                *(partial(setattr, cell, "cell_contents", cell.cell_contents) for cell in cells_of(thing)),
                partial(thing.__globals__.update, globals_of(thing)),
            ]
    own = own_attributes(thing)
    return [] if own is None else [partial(_refill_table, own, dict(own))]


def _refill_table(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    for key in table.keys() - contents.keys():
        del table[key]
    for key, value in contents.items():
        if key not in table or table[key] is not value:
            table[key] = value


def _refill(container: Any, add_all: Callable[[Iterable[Any]], None], contents: list[Any]) -> None:
    if len(container) != len(contents) or not all(map(is_, container, contents)):
        container.clear()
        add_all(contents)
