"""Walks nested containers of tensors: batches, state dicts and the guard's own state."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch

from guard_agents.tensors.shards import Shard
from guard_agents.tensors.subclasses import flatten, is_wrapper, with_inner

T = TypeVar("T")

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def _copy_unless_a_handle(value: Any) -> Any:
    """An open file or a lock cannot be copied, and is no state to take back."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def copy_tree(
    value: Any, on_tensor: Callable[[Any], Any], on_other: Callable[[Any], Any] = _copy_unless_a_handle
) -> Any:
    """New containers around what `on_tensor` makes of each tensor or shard. Much quicker than deepcopy."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict:
        return {
            key: item if type(item) in _ATOMS else copy_tree(item, on_tensor, on_other)
            for key, item in value.items()
        }
    if kind is list or kind is tuple:
        if _ATOMS.issuperset(map(type, value)):
            return kind(value)
        return kind([copy_tree(item, on_tensor, on_other) for item in value])
    if isinstance(value, torch.Tensor | Shard):
        return on_tensor(value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return kind._make(copy_tree(item, on_tensor, on_other) for item in value)
    if isinstance(value, dict) or (
        isinstance(value, MutableMapping) and isinstance(vars(value).get("data"), dict)
    ):
        items = {key: copy_tree(item, on_tensor, on_other) for key, item in value.items()}
        with contextlib.suppress(TypeError, NotImplementedError, RuntimeError):  # it may be immutable
            twin = copy.copy(value)
            for key, item in items.items():
                twin[key] = item
            return twin
    return on_other(value)


def same(value: Any) -> Any:
    return value


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    if is_wrapper(tensor):
        return with_inner(tensor, lambda _, inner: cloned(inner))
    return tensor.detach().clone()


def flatten_all(tree: T) -> T:
    """The tree with each wrapper subclass as a dict of its inner tensors. No tensor is copied."""
    flattened: T = copy_tree(tree, flatten, same)
    return flattened


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor, with the subscripts that lead to it."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Shard):
        yield path, value.values
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if type(item) not in _ATOMS:
                yield from tensors_in(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            if type(item) not in _ATOMS:
                yield from tensors_in(item, f"{path}[{place}]")
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from tensors_in(getattr(value, field.name, None), f"{path}.{field.name}")
