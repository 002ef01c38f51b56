"""What `state_dict` leaves out of a model: frozen weights, eval modes, unsaved buffers, carried tensors."""

import os
from typing import Any, NamedTuple

import torch

from guard_agents.model.carried import CarriedTensors, fit_to_save
from guard_agents.model.state_tree import placed_like
from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.tensors.cuda_graphs import is_overwritten
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.state_dicts import is_unsaved_buffer
from guard_agents.torch_internals.tensors import versions


class _First(NamedTuple):
    """A buffer as it was when the run began."""

    tensor: torch.Tensor | None
    version: list[int]
    values: torch.Tensor | None


class ExtraState:
    """Only what the run has changed is saved, so a resume leaves the rest as the script sets it up."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._trainable = {key: parameter.requires_grad for key, parameter in watched.parameters.items()}
        self._training = {key: module.training for key, module in watched.modules.items()}
        self._buffers = {
            key: _first(own_buffers(module)[name])
            for key, (module, name) in watched.buffer_slots.items()
            if is_unsaved_buffer(module, name) or own_buffers(module)[name] is None
        }
        self._process = os.urandom(8).hex()
        self._carried = CarriedTensors(watched)
        self._carried.survey(everywhere=True)
        self._carried.capture(with_values=True)

    def changes(self) -> dict[str, Any]:
        """Its tensors are the live ones."""
        watched, buffers = self._watched, self._watched.buffers()
        return {
            "trainable": {
                key: parameter.requires_grad
                for key, parameter in watched.parameters.items()
                if parameter.requires_grad != self._trainable.get(key)
            },
            "training": {
                key: module.training
                for key, module in watched.modules.items()
                if module.training != self._training.get(key)
            },
            "buffers": {
                key: buffers.get(key)
                for key, first in self._buffers.items()
                if _has_changed(buffers.get(key), first)
            },
            "process": self._process,
            "carried": {
                key: self._as_saved(key, attributes) for key, attributes in self._carried.changes().items()
            },
        }

    def restore(self, changes: dict[str, Any]) -> None:
        watched = self._watched
        for key, trainable in (self._trainable | changes["trainable"]).items():
            if key in watched.parameters:
                watched.parameters[key].requires_grad_(trainable)
        self._restore_modes(self._training | changes["training"])
        for key in self._buffers.keys() & watched.buffer_slots.keys():
            self._restore_buffer(key, changes["buffers"])
        if "carried" in changes:  # an earlier release saved none
            self._restore_carried(changes["carried"], is_resumed=changes["process"] != self._process)

    def _as_saved(self, key: str, attributes: dict[str, Any]) -> dict[str, Any] | None:
        """None if they are more than tensors and numbers: to restore half would be worse than nothing."""
        state = {
            name: value
            for name, value in attributes.items()
            if type(value) is not str and not is_overwritten(value)
        }
        if not fit_to_save(state):
            return None
        return {
            name: [
                copy_tree(value, torch.Tensor.detach, same),
                all(each.is_cpu for _, each in tensors_in(value)),
                isinstance(value, torch.Tensor) and value is self._carried.captured(key, name),
            ]
            for name, value in state.items()
        }

    @torch.no_grad()
    def _restore_carried(self, saved: dict[str, Any], *, is_resumed: bool) -> None:
        live = {} if is_resumed else self._carried.changes()  # a resumed script may have set up more
        for key, attributes in live.items():
            if saved.get(key, self._as_saved(key, attributes)) is not None:
                self._carried.put_back(
                    key, [name for name, now in attributes.items() if type(now) is not str]
                )
        for key in saved.keys() & self._watched.modules.keys():
            attributes = vars(self._watched.modules[key])
            for name, (value, is_on_host, is_first) in (saved[key] or {}).items():
                first, device = attributes.get(name), "cpu" if is_on_host else self._watched.device
                if is_first and isinstance(first, torch.Tensor) and first.shape == value.shape:
                    first.copy_(value)  # the script may hold it too
                else:
                    attributes[name] = copy_tree(value, lambda each, to=device: each.to(to, copy=True), same)  # type: ignore[misc]

    def _restore_modes(self, modes: dict[str, bool]) -> None:
        """A whole model in evaluation mode, then or now, is being evaluated. That is no part of training."""
        modules = self._watched.modules
        roots = {key for key in modules if key.endswith("/") and modules[key].training and modes.get(key)}
        for key in modes.keys() & modules.keys():
            if key.partition("/")[0] + "/" in roots:
                modules[key].training = modes[key]

    def _restore_buffer(self, key: str, changed: dict[str, torch.Tensor | None]) -> None:
        (module, name), first = self._watched.buffer_slots[key], self._buffers[key]
        live = own_buffers(module).get(name)
        if key not in changed and not _has_changed(live, first):
            return
        saved = changed.get(key, first.values)
        like = torch.empty(0, device=self._watched.device) if live is None else live
        own_buffers(module)[name] = None if saved is None else placed_like(saved.detach(), like)


def _first(buffer: torch.Tensor | None) -> _First:
    if buffer is None:
        return _First(None, [], None)
    # A large one is nearly always a cache, which is replaced and not written to.
    return _First(buffer, versions([buffer]), cloned(buffer) if buffer.numel() <= SMALL_ELEMENTS else buffer)


def _has_changed(buffer: torch.Tensor | None, first: _First) -> bool:
    return buffer is not first.tensor or (buffer is not None and versions([buffer]) != first.version)
