"""Reads and writes what a communication hook keeps from step to step, whatever its class.

The tree holds only plain values and tensors. Process groups, modules and other handles stay where they are.
"""

import random
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from guard_agents.tensors.trees import cloned, copy_tree, tensors_in

_SETTINGS = (bool, int, float, str, type(None))
_VALUES = (*_SETTINGS, bytes, np.generic)
_WATCHED_ELSEWHERE = (nn.Module, nn.Parameter, Optimizer)

Node = dict[str, Any]
"""A value under a key that names its kind. It is empty for a handle."""


class HookState:
    """The `state` argument of one hook. Make it before training, while it shows the script's settings."""

    def __init__(self, state: Any, device: torch.device) -> None:
        self.state = state
        self._device = device
        fields = _fields_of(state).items()
        self._at_start = {
            name: value for name, value in fields if isinstance(name, str) and type(value) in _SETTINGS
        }

    @property
    def holds_anything(self) -> bool:
        """Whether there is more to it than handles. Most of torch's hooks get only a process group."""
        node = self._read()
        if "fields" not in node:
            return "value" not in node
        is_mapping = isinstance(self.state, MutableMapping)
        return is_mapping or any(node["fields"].values()) or bool(self.unsaved_fields())

    def state_dict(self) -> dict[str, Any]:
        """Return the state as a tree, whose tensors are the live ones."""
        return {"state": self._read(), "at_start": self._at_start}

    def load_state_dict(self, saved: dict[str, Any]) -> list[str]:
        """Put a copy of `saved` in place, but for the settings that the script has changed since.

        Returns the names of those. A setting is a number or string that training had left as it was.
        """
        node = saved["state"]
        if "fields" not in node:
            self._written(self.state, node)
            return []
        edited = [
            name
            for name, value in saved["at_start"].items()
            if node["fields"].get(name) == {"value": value} and self._at_start.get(name, value) != value
        ]
        live = _fields_of(self.state)
        for name in live.keys() - node["fields"].keys() - self._at_start.keys():
            if _read(live[name]):
                _delete_field(self.state, name)
        for name, field in node["fields"].items():
            if field and name not in edited:
                _set_field(self.state, name, self._written(live.get(name), field))
        return edited

    def unsaved_fields(self) -> list[str]:
        """Return the names of the fields that keep tensors or containers in objects which are not read."""
        if "fields" not in self._read():
            return []
        names = [str(name) for name, value in _fields_of(self.state).items() if any(_hidden_state(value))]
        if isinstance(self.state, MutableMapping) and not all(map(_is_plain_key, self.state)):
            names.append("the entries whose keys are objects")
        return names

    @torch.no_grad()
    def forget_gradients(self) -> None:
        """Drop what earlier gradients have left, as far as the hook is known to do without it."""
        if hasattr(self.state, "error_dict"):  # PowerSGD makes these anew for a bucket that has none
            for by_bucket in (self.state.error_dict, self.state.p_memory_dict, self.state.q_memory_dict):
                by_bucket.clear()
            return
        for _, tensor in tensors_in(self._read()):
            if tensor.is_floating_point() and not tensor.isfinite().all():
                tensor.nan_to_num_(0.0, 0.0, 0.0)

    def _read(self) -> Node:
        state = self.state
        if node := ({} if isinstance(state, MutableMapping) else _read(state)):
            return node
        return {"fields": {name: _read(value) for name, value in _fields_of(state).items()}}

    @torch.no_grad()
    def _written(self, live: Any, node: Node) -> Any:
        """Return what `node` stands for. That is `live` itself where it can take the contents."""
        match node:
            case {"value": value}:
                return value
            case {"array": array}:
                return array.copy()
            case {"tensor": tensor, "is_on_host": is_on_host}:
                if isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (
                    tensor.shape,
                    tensor.dtype,
                ):
                    return live.copy_(tensor)
                return tensor.to("cpu" if is_on_host else self._device, copy=True)
            case {"dict": nodes}:
                mapping = live if isinstance(live, MutableMapping) else {}
                items = {key: self._written(mapping.get(key), item) for key, item in nodes.items()}
                mapping.clear()
                mapping.update(items)
                return mapping
            case {"list": nodes}:
                members = live if isinstance(live, list) else []
                members[:] = self._written_members(live, nodes)
                return members
            case {"tuple": nodes}:
                return tuple(self._written_members(live, nodes))
            case {"generator": state} if live is not None:
                _set_generator(live, state)
            case {"state_dict": state} if live is not None:
                live.load_state_dict(copy_tree(state, cloned))
        return live

    def _written_members(self, live: Any, nodes: list[Node]) -> list[Any]:
        members = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        return [self._written(members.get(place), node) for place, node in enumerate(nodes)]


def _read(value: Any) -> Node:
    if isinstance(value, _VALUES):
        return {"value": value}
    if isinstance(value, _WATCHED_ELSEWHERE):
        return {}
    if isinstance(value, torch.Tensor):
        return {"tensor": value.detach(), "is_on_host": value.is_cpu}
    if isinstance(value, np.ndarray):
        return {"array": value.copy()}
    if isinstance(value, MutableMapping):
        has_plain_keys = all(map(_is_plain_key, value))
        return {"dict": {key: _read(item) for key, item in value.items()}} if has_plain_keys else {}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_read(member) for member in value]}
    if (state := _generator_state(value)) is not None:
        return {"generator": state}
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return {"state_dict": value.state_dict()}
    return {}


def _is_plain_key(key: Any) -> bool:
    return isinstance(key, _VALUES) or (type(key) is tuple and all(map(_is_plain_key, key)))


def _hidden_state(value: Any) -> Iterator[bool]:
    """Yield, for each object in `value` that is not read, whether it seems to keep state."""
    node = _read(value)
    if node.keys() & {"dict", "list", "tuple"}:
        for member in value.values() if "dict" in node else value:
            yield from _hidden_state(member)
    elif not node and not isinstance(value, _WATCHED_ELSEWHERE):
        fields = _fields_of(value).values()
        is_container = hasattr(value, "__len__")
        yield is_container or any(isinstance(field, torch.Tensor | dict | list) for field in fields)


def _generator_state(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    return value.get_state() if isinstance(value, torch.Generator) else None


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(state.clone())  # it cannot read a view into a larger block
    else:
        generator.set_state(state)


def _fields_of(state: Any) -> dict[Any, Any]:
    if isinstance(state, MutableMapping):
        return {key: value for key, value in state.items() if _is_plain_key(key)}
    if isinstance(state, (*_WATCHED_ELSEWHERE, type)):
        return {}
    slots = [name for kind in type(state).__mro__ for name in vars(kind).get("__slots__", ())]
    in_slots = {name: getattr(state, name) for name in slots if name[:2] != "__" and hasattr(state, name)}
    return {**in_slots, **getattr(state, "__dict__", {})}


def _set_field(state: Any, name: Any, value: Any) -> None:
    if isinstance(state, MutableMapping):
        state[name] = value
    else:
        object.__setattr__(state, name, value)  # it may be a frozen dataclass


def _delete_field(state: Any, name: Any) -> None:
    if isinstance(state, MutableMapping):
        del state[name]
    else:
        object.__delattr__(state, name)
