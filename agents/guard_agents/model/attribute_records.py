"""Records what a tree of plain containers holds, so that the same containers can be given it back."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from guard_agents.model.watched import SMALL_ELEMENTS
from guard_agents.tensors.shards import is_sharded
from guard_agents.torch_internals.tensors import versions

MOST_ITEMS = 20_000
"""More would make each step wait for the record."""
_MAPPINGS = (dict, defaultdict, OrderedDict, Counter)
_SEQUENCES = (list, deque, set, tuple)
_SCALARS = (type(None), int, float, str, bytes, np.number, np.bool_)


class NotPlainData(Exception):
    """The value is too large, is part of a model or a graph, or cannot be stored."""


@dataclass(slots=True, eq=False)
class Record:
    """A container, tensor or array, and what it held. Any other value is its own record."""

    live: Any
    held: Any
    """A dict or a list of records; or a copy of a small tensor or array; else None."""
    version: int = 0


def record(value: Any) -> Any:
    """Tensors in sequences, such as buffered batches, are taken to be replaced and never written to."""
    items = 0

    def visit(value: Any, copies: bool) -> Any:
        nonlocal items
        kind = type(value)
        if kind in _MAPPINGS or kind in _SEQUENCES:
            if (items := items + len(value)) > MOST_ITEMS:
                raise NotPlainData
            if kind in _MAPPINGS:
                return Record(value, {key: visit(item, copies) for key, item in value.items()})
            return Record(value, [visit(item, False) for item in value])
        if kind is np.ndarray and not value.dtype.hasobject:
            return Record(value, value.copy() if copies and value.size <= SMALL_ELEMENTS else None)
        if not isinstance(value, torch.Tensor):
            return value
        if value.requires_grad or is_sharded(value):
            raise NotPlainData
        is_copied = copies and value.numel() <= SMALL_ELEMENTS
        return Record(value, value.clone() if is_copied else None, *versions([value]))

    try:
        return visit(value, True)
    except RecursionError:  # it contains itself
        raise NotPlainData from None


def differ(one: Any, other: Any) -> bool:
    if not (isinstance(one, Record) and isinstance(other, Record)):
        return one is not other and not (
            isinstance(one, _SCALARS) and type(one) is type(other) and one == other
        )
    if one.live is not other.live or one.version != other.version:
        return True
    left, right = one.held, other.held
    if isinstance(left, dict):
        return left.keys() != right.keys() or any(differ(item, right[key]) for key, item in left.items())
    if isinstance(left, list):
        return len(left) != len(right) or any(map(differ, left, right))
    return isinstance(left, np.ndarray) and left.tobytes() != right.tobytes()


def put_back(recorded: Any) -> Any:
    """Returns the very object that was recorded, as it then was."""
    if not isinstance(recorded, Record):
        return recorded
    live, held = recorded.live, recorded.held
    if isinstance(held, dict):
        return _filled(live, {key: put_back(item) for key, item in held.items()})
    if isinstance(held, list):
        return _filled(live, list(map(put_back, held)))
    if isinstance(held, np.ndarray) and held.tobytes() != live.tobytes():
        live[...] = held
    elif isinstance(held, torch.Tensor) and versions([live]) != [recorded.version]:
        live.copy_(held)
    return live


def as_value(recorded: Any, on_tensor: Callable[[torch.Tensor], Any]) -> Any:
    """What was recorded, in new containers that a checkpoint can store."""
    if isinstance(recorded, _SCALARS):
        return recorded
    if not isinstance(recorded, Record):
        raise NotPlainData
    live, held = recorded.live, recorded.held
    if isinstance(held, dict):
        items = {as_value(record(key), on_tensor): as_value(item, on_tensor) for key, item in held.items()}
        return _filled(copy.copy(live), items)
    if isinstance(held, list):
        return _filled(copy.copy(live), [as_value(item, on_tensor) for item in held])
    value = live if held is None else held
    return on_tensor(value) if isinstance(value, torch.Tensor) else value


def from_value(value: Any, first: Any, on_tensor: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of a stored value, in the containers of the record `first` where it has any.

    Others may hold those, and only they know a `defaultdict`'s factory.
    """
    kind = type(value)
    if kind not in _MAPPINGS and kind not in _SEQUENCES:
        return on_tensor(value) if isinstance(value, torch.Tensor) else copy.copy(value)
    is_known = isinstance(first, Record) and type(first.live) is kind
    target = first.live if is_known else copy.copy(value)
    if kind in _SEQUENCES:
        return _filled(target, [from_value(item, None, on_tensor) for item in value])
    inner = first.held if is_known else {}
    return _filled(target, {key: from_value(item, inner.get(key), on_tensor) for key, item in value.items()})


def _filled(container: Any, items: Any) -> Any:
    if isinstance(container, tuple):
        is_same = len(container) == len(items) and all(a is b for a, b in zip(container, items, strict=True))
        return container if is_same else tuple(items)
    container.clear()
    if isinstance(container, dict | set):
        container.update(items)
    else:
        container.extend(items)
    return container
