"""Takes back what layers such as ActNorm have initialised from a bad first batch.

Such a layer sets its weights in its first forward pass, and flips a flag so as not to do it again. It writes
through `.data`, which no version counter shows, and its flag may be in no `state_dict`.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from guard_agents.model.watched import SMALL_ELEMENTS
from guard_agents.tensors.norms import can_be_non_finite, is_finite
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.tensors import has_values, versions


class BeforeFirstPass:
    """One layer as it was before the first step. It does not keep the layer alive."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self._switches = {name: value for name, value in vars(module).items() if _is_switch(value)}
        self._switches.pop("training", None)
        self._scalars = {
            name: buffer.detach().clone()
            for name, buffer in own_buffers(module).items()
            if buffer is not None and _is_plain(buffer) and buffer.numel() == 1
        }
        weights = _own_weights(module)
        self._versions = versions(list(weights.values()))
        may_initialise = bool(self._switches or self._scalars)
        # Statistics of a batch give one value for each channel, so no matrix need be copied.
        self._vectors = {
            name: weight.detach().clone()
            for name, weight in weights.items()
            if may_initialise and weight.numel() == max(weight.shape, default=1) <= SMALL_ELEMENTS
        }

    def has_initialised(self, module: nn.Module) -> bool:
        """Tell whether the layer has flipped a flag, and has set weights of which there are copies."""
        weights = _own_weights(module)
        has_flipped_a_flag = self._flipped_switches(module) or any(
            not saved.any() and _has_changed(own_buffers(module).get(name), saved)
            for name, saved in self._scalars.items()
        )
        has_set_weights = any(_has_changed(weights.get(name), saved) for name, saved in self._vectors.items())
        return bool(has_flipped_a_flag) and has_set_weights

    def can_mend(self, module: nn.Module) -> bool:
        weights = _own_weights(module)
        copied = {name for name, saved in self._vectors.items() if _fits(weights.get(name), saved)}
        return all(is_finite(self._vectors[name]) for name in copied) and copied >= _spoilt_weights(module)

    def is_untouched(self, module: nn.Module) -> bool:
        return versions(list(_own_weights(module).values())) == self._versions

    def put_back(self, module: nn.Module) -> None:
        for name in self._flipped_switches(module):
            setattr(module, name, self._switches[name])
        tensors: dict[str, Any] = {**own_buffers(module), **_own_weights(module)}
        for name, saved in (self._scalars | self._vectors).items():
            if _has_changed(tensors.get(name), saved):
                tensors[name].data.copy_(saved)

    def _flipped_switches(self, module: nn.Module) -> list[str]:
        values = {name: vars(module).get(name) for name in self._switches}
        return [
            name
            for name, value in values.items()
            if type(value) in (bool, int) and bool(value) != bool(self._switches[name])
        ]


def undo_initialisation(layers: Iterable[BeforeFirstPass]) -> None:
    """Have the layers initialise again in their next pass. Call this only after a vetoed step."""
    for before in layers:
        if (module := before.module()) is not None and before.has_initialised(module):
            before.put_back(module)


def mend_initialisation(layers: Iterable[tuple[nn.Module, BeforeFirstPass | None]]) -> None:
    """Have the layers initialise again from the next batch, if that explains every weight that is not finite.

    Nothing is done once the script has written to other weights, since it may have loaded the bad ones too.
    """
    initialised = []
    others = []
    for module, before in layers:
        if before is not None and before.has_initialised(module):
            initialised.append((module, before))
        else:
            others.append((module, before))
    if not any(_spoilt_weights(module) for module, _ in initialised):
        return
    if not all(before.can_mend(module) for module, before in initialised):
        return
    for module, before in others:
        if _spoilt_weights(module) or (before is not None and not before.is_untouched(module)):
            return
    for module, before in initialised:
        before.put_back(module)


def _is_switch(value: Any) -> bool:
    """A flag may say "is ready" or "is yet to be initialised". A count of passes starts at 0."""
    return type(value) is bool or (type(value) is int and not value)


def _is_plain(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and has_values(tensor) and not tensor.is_inference()


def _own_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in module.named_parameters(recurse=False) if _is_plain(weight)}


def _spoilt_weights(module: nn.Module) -> set[str]:
    weights = _own_weights(module)
    return {name for name, weight in weights.items() if can_be_non_finite(weight) and not is_finite(weight)}


def _fits(tensor: torch.Tensor | None, saved: torch.Tensor) -> bool:
    return tensor is not None and _is_plain(tensor) and tensor.shape == saved.shape


def _has_changed(tensor: torch.Tensor | None, saved: torch.Tensor) -> bool:
    return tensor is not None and _fits(tensor, saved) and not torch.equal(tensor, saved.to(tensor))
