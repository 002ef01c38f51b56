"""What `state_dict` leaves out of a model: frozen parameters, evaluation modes and non-persistent buffers."""

from typing import Any, NamedTuple

import torch

from guard_agents.model.state_tree import placed_like
from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.tensors.trees import cloned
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
        }

    def restore(self, changes: dict[str, Any]) -> None:
        watched = self._watched
        for key, trainable in (self._trainable | changes["trainable"]).items():
            if key in watched.parameters:
                watched.parameters[key].requires_grad_(trainable)
        self._restore_modes(self._training | changes["training"])
        for key in self._buffers.keys() & watched.buffer_slots.keys():
            self._restore_buffer(key, changes["buffers"])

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
