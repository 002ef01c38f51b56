"""Tensors that a module keeps from step to step in plain attributes, such as a recurrent hidden state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from guard_agents.model.counters import OF_EVERY_MODULE, ModuleNumbers, Numbers
from guard_agents.model.watched import Watched
from guard_agents.tensors.cuda_graphs import is_overwritten
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in
from guard_agents.torch_internals import fsdp
from guard_agents.torch_internals.modules import own_parameters
from guard_agents.torch_internals.tensors import base_of, versions

_MOST_ELEMENTS = 2**24
"""In all. More is nearly always activations that are kept for a plot, and holding them could cost the run."""
_MOST_GUESSED = 2**20
"""Elements of an attribute that is copied in case it is written to."""
_MOST_ITEMS = 128
_NUMBERS = (int, float, bool, type(None))
_COMPUTED_FROM = ("_orig", "_v")
"""Pruning, spectral norm and weight norm make `weight` anew from a parameter with such an ending."""


class _Held(NamedTuple):
    """An attribute that holds tensors, as it was."""

    layout: Any
    """Its lists and dicts are copies."""
    tensors: list[torch.Tensor]
    versions: list[int]
    values: list[torch.Tensor] | None
    """If it is written to in place."""


class _Before(NamedTuple):
    module: nn.Module
    attributes: dict[str, Any]
    held: dict[str, _Held]


class CarriedTensors:
    """The attributes of the modules as they were at the last `capture`.

    A module in which a tensor has changed is put back whole, since a cache and its length belong together.
    Of any other module only the numbers are, such as a count of its passes.
    """

    def __init__(self, watched: Watched, numbers: ModuleNumbers | None = None) -> None:
        """Give no `numbers` wherever the loop's body may set them after the `capture`."""
        self._watched = watched
        self._numbers = numbers
        self._accepted: set[str] = set()
        self._names: dict[str, list[str]] = {}
        """By the key of each module that carries tensors, or may come to."""
        self._too_large: set[tuple[str, str]] = set()
        self._written: set[tuple[str, str]] = set()
        self._before: dict[str, _Before] = {}

    def survey(self, *, everywhere: bool) -> None:
        """Find the attributes anew. `everywhere`: any module may yet come to carry a tensor."""
        modules, room = self._watched.modules, _MOST_ELEMENTS
        known = {key for key, names in self._names.items() if names}  # even if they are None just now
        self._names = {
            key: []
            for key, module in modules.items()
            if everywhere or key in known or (_is_the_users(module) and _has_an_empty_attribute(module))
        }
        self._too_large = set()
        if self._numbers is not None:
            self._numbers.survey()
        found = [(key, *each) for key, module in modules.items() for each in self._carried_by(module)]
        for key, name, size in sorted(found, key=lambda each: each[2]):
            if (room := room - size) >= 0:
                self._names.setdefault(key, []).append(name)
            else:
                self._too_large.add((key, name))

    def capture(self, *, with_values: bool = False) -> None:
        """Values are copied only for tensors that were seen to be written to, unless `with_values`."""
        for key, before in self._before.items():
            for name, each in before.held.items():
                if versions(each.tensors) != each.versions:
                    self._written.add((key, name))
        self._accepted.clear()
        if self._numbers is not None:
            self._numbers.capture()
        modules, self._before = self._watched.modules, {}
        for key, names in self._names.items():
            if (module := modules.get(key)) is not None:
                attributes = vars(module).copy()
                held = {
                    name: _hold(
                        attributes[name],
                        (with_values and size <= _MOST_GUESSED) or (key, name) in self._written,
                    )
                    for name in names
                    if (size := _size_of(attributes.get(name)))
                }
                self._before[key] = _Before(module, attributes, held)
        for key, name in self._too_large:
            if key in self._before:
                self._before[key].attributes.pop(name, None)

    @property
    def can_put_back(self) -> bool:
        held = (each for before in self._before.values() for each in before.held.values())
        return all(each.values is not None or versions(each.tensors) == each.versions for each in held)

    def accept_new(self) -> None:
        """Leave alone each module that has been given a tensor where it had none."""
        for key, changes in self._changes_beside_tensors().items():
            if any(_size_of(value) for name, value in changes.items() if name not in self._before[key].held):
                del self._before[key]
                self._accepted.add(key)

    def captured(self, key: str, name: str) -> Any:
        return self._before[key].attributes.get(name)

    def changes(self) -> dict[str, dict[str, Any]]:
        """Return the attributes that differ now, of each module in which a tensor or a number does."""
        modules = self._watched.modules
        numbers = {
            key: {name: vars(modules[key]).get(name) for name in before}
            for key, before in self._changed_numbers().items()
        }
        return numbers | self._changes_beside_tensors()

    def _changed_numbers(self) -> Numbers:
        """Return their earlier values. The length of a cache that stays as it is must stay too."""
        if self._numbers is None:
            return {}
        self._numbers.follow_written_weights()
        changed = self._numbers.changed()
        left_alone = self._accepted | {key for key, _ in self._too_large}
        modules = self._watched.modules
        return {
            key: before
            for key, before in changed.items()
            if key in modules and key not in left_alone
            if key in self._before or not any(self._carried_by(modules[key]))
        }

    def _changes_beside_tensors(self) -> dict[str, dict[str, Any]]:
        found = {key: self._changes_of(key, before) for key, before in self._before.items()}
        return {key: changes for key, changes in found.items() if changes}

    @torch.no_grad()
    def put_back(self, key: str, names: list[str]) -> None:
        if key not in self._before:
            numbers = self._changed_numbers().get(key, {})
            vars(self._watched.modules[key]).update({name: numbers[name] for name in numbers.keys() & names})
            return
        module, attributes, held = self._before[key]
        for name in names:
            if name not in attributes:
                vars(module).pop(name, None)
                continue
            each = held.get(name)
            if each is not None and each.values is None and versions(each.tensors) != each.versions:
                continue  # only a restore point has its values
            value = vars(module)[name] = attributes[name]
            if each is None:
                continue
            if type(value) in (list, dict):  # in place, since the script may hold it too
                value.clear()
                (value.extend if type(value) is list else value.update)(copy_tree(each.layout, same, same))
            if each.values is not None and versions(each.tensors) != each.versions:
                for tensor, values in zip(each.tensors, each.values, strict=True):
                    if tensor.shape == values.shape and not (tensor.is_inference() or tensor.equal(values)):
                        tensor.copy_(values)
                each.versions[:] = versions(each.tensors)

    def _changes_of(self, key: str, before: _Before) -> dict[str, Any]:
        now = vars(before.module)
        changes = {
            name: now.get(name)
            for name in (now.keys() | before.attributes.keys()) - OF_EVERY_MODULE
            if (key, name) not in self._too_large and not _is_computed(before.module, name)
            if now.get(name) is not before.attributes.get(name)
            or _has_changed(now.get(name), before.held.get(name))
        }
        carried = {name for name, _ in self._carried_by(before.module)} if changes else set()
        return changes if changes.keys() & (carried | before.held.keys()) else {}

    def _carried_by(self, module: nn.Module) -> Iterator[tuple[str, int]]:
        for name in vars(module).keys() - OF_EVERY_MODULE:
            value = vars(module)[name]
            size = 0 if _is_computed(module, name) else _size_of(value)
            if size and not any(id(each) in self._watched.key_of for _, each in tensors_in(value)):
                yield name, size


def fit_to_save(attributes: dict[str, Any]) -> bool:
    """Whether a checkpoint can hold them."""
    sizes = list(map(_size_of, attributes.values()))
    return None not in sizes and sum(filter(None, sizes)) <= _MOST_ELEMENTS


def _is_the_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


def _has_an_empty_attribute(module: nn.Module) -> bool:
    return any(vars(module)[name] is None for name in vars(module).keys() - OF_EVERY_MODULE)


def _size_of(value: Any) -> int | None:
    """The elements of its tensors. None unless it is made of plain tensors, numbers and small containers."""
    kind = type(value)
    if kind is torch.Tensor:
        return (
            value.numel()
            if value.layout is torch.strided
            and not (
                value.is_meta or value.is_nested or is_overwritten(value) or _is_view_of_flat_weights(value)
            )
            else None
        )
    if kind in _NUMBERS:
        return 0
    if kind not in (list, tuple, dict) or len(value) > _MOST_ITEMS:
        return None
    if kind is dict and not all(type(key) in (str, int) for key in value):
        return None
    sizes = [_size_of(item) for item in (value.values() if kind is dict else value)]
    return None if None in sizes else sum(filter(None, sizes))


def _is_view_of_flat_weights(tensor: torch.Tensor) -> bool:
    """The first FSDP puts these in the weights' places for each pass, and then frees their memory."""
    return fsdp.is_flattened(base_of(tensor))


def _is_computed(module: nn.Module, name: str) -> bool:
    return any(name + ending in own_parameters(module) for ending in _COMPUTED_FROM)


def _hold(value: Any, with_values: bool) -> _Held:
    tensors = [tensor for _, tensor in tensors_in(value)]
    values = list(map(cloned, tensors)) if with_values else None
    return _Held(copy_tree(value, same, same), tensors, versions(tensors), values)


def _has_changed(value: Any, held: _Held | None) -> bool:
    if held is None:
        return False
    tensors = [tensor for _, tensor in tensors_in(value)]
    return list(map(id, tensors)) != list(map(id, held.tensors)) or versions(tensors) != held.versions
