"""Tells whether a recording holds all that a real step did to the model.

Hooks, masks, noise or clipping by value change a gradient after the recorded calls, and a module may update
its own buffers. A copy that trains on such recordings is not the model that the script would have made.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch

from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import size_of
from guard_agents.restore.memory_budget import MEMORY

_TOLERANCE = 0.05
"""As a share of a tensor's largest value. Half precision and unordered sums stay well below it."""
_NEGLIGIBLE = 1e-3
"""As a share of the largest gradient. That of a bias before a normalisation is rounding noise."""

Tensors = Mapping[str, torch.Tensor]


class Witness(NamedTuple):
    """The gradients and buffers with which a real step came to its update, on the host."""

    gradients: Tensors
    buffers: Tensors

    @classmethod
    def of(cls, watched: Watched) -> Self:
        """Raises `MemoryError` if the host has no room."""
        gradients = {
            key: weight.grad for key, weight in watched.parameters.items() if weight.grad is not None
        }
        buffers = {key: buffer for key, buffer in watched.buffers().items() if buffer.is_floating_point()}
        if size_of([gradients, buffers]) > MEMORY.room():
            raise MemoryError("the host has no room for a copy of the gradients")
        return cls(_on_host(gradients), _on_host(buffers))

    def confirms(self, gradients: Tensors, buffers: Tensors) -> bool:
        """Tell whether a replay has given the same. Clipping by norm scales all gradients alike."""
        overlap = 0.0
        square = 0.0
        for key, replayed in gradients.items():
            wide = replayed.cpu().double()
            square += float(wide.square().sum())
            if key in self.gradients:
                overlap += float((wide * self.gradients[key]).sum())
        if square and not overlap > 0:
            return False
        scale = overlap / square if square else 1.0
        floor = _NEGLIGIBLE * scale * max(map(_largest, gradients.values()), default=0.0)
        for key, replayed in gradients.items():
            real = self.gradients.get(key, torch.zeros(()))
            if not _is_close(scale * replayed.cpu().float(), real, floor):
                return False
        return all(_is_close(buffers[key].cpu(), real, 0.0) for key, real in self.buffers.items())


def _on_host(tensors: Tensors) -> Tensors:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}


def _largest(tensor: torch.Tensor) -> float:
    """Masks and observers hold infinities by design, and those do not count."""
    return float(tensor.abs().nan_to_num(0.0, 0.0).max()) if tensor.numel() else 0.0


def _is_close(replayed: torch.Tensor, real: torch.Tensor, floor: float) -> bool:
    allowed = _TOLERANCE * max(_largest(real), floor)
    return torch.allclose(replayed.float(), real.float(), rtol=0, atol=allowed, equal_nan=True)
