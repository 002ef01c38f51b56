"""Keeps fp32 copies of half-precision weights, which the optimizer updates in their place."""

from collections.abc import Container
from typing import Any

import torch
from torch.optim import Optimizer

from guard_agents.model.state_tree import placed_like
from guard_agents.model.watched import Watched
from guard_agents.tensors.norms import HALF_TYPES


class MasterWeights:
    """Stands fp32 copies in for half-precision parameters while the optimizer steps."""

    def __init__(self) -> None:
        self.copies: dict[str, torch.Tensor] = {}
        self._swapped: list[tuple[list[torch.Tensor], int, torch.Tensor]] = []

    def saved(self) -> dict[str, torch.Tensor]:
        return dict(self.copies)

    def restore(self, watched: Watched, saved: dict[str, Any]) -> None:
        self.copies = {key: placed_like(master, watched.parameters[key]) for key, master in saved.items()}

    @torch.no_grad()
    def swap_in(self, optimizer: Optimizer, key_of: dict[int, str]) -> None:
        for group in optimizer.param_groups:
            for place, parameter in enumerate(group["params"]):
                if parameter.dtype not in HALF_TYPES or parameter.grad is None:
                    continue
                key = key_of[id(parameter)]
                master = self.copies.get(key, parameter).float()
                # Where the user's code or a mask changed the weight, the weight wins.
                master = torch.where(master.to(parameter.dtype) == parameter, master, parameter.float())
                master.grad = parameter.grad.float()
                self.copies[key] = group["params"][place] = master
                optimizer.state[master] = optimizer.state.pop(parameter, {})
                _cast_moments(optimizer.state[master], parameter, torch.float32)
                self._swapped.append((group["params"], place, parameter))

    @torch.no_grad()
    def swap_out(self, optimizer: Optimizer) -> None:
        for members, place, parameter in self._swapped:
            master, members[place] = members[place], parameter
            parameter.copy_(master)
            master.grad = None
            optimizer.state[parameter] = optimizer.state.pop(master)
        self._swapped.clear()


def moments_of_own_type(optimizer: Optimizer) -> set[str]:
    """Return the names of the moments that it keeps in another type than their weights', such as fp32."""
    return {
        name
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, torch.Tensor)
        for name, moment in _moments(state, parameter).items()
        if moment.dtype != parameter.dtype
    }


def cast_optimizer_state(optimizer: Optimizer, with_masters: bool, spared: Container[str]) -> None:
    """Give the moments, but for the `spared`, the type of the weights that the optimizer will update."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, torch.Tensor):
            widened = with_masters and parameter.dtype in HALF_TYPES
            _cast_moments(state, parameter, torch.float32 if widened else parameter.dtype, spared)


def _cast_moments(
    state: dict[str, Any], parameter: torch.Tensor, dtype: torch.dtype, spared: Container[str] = ()
) -> None:
    for name, moment in _moments(state, parameter).items():
        if name not in spared:
            state[name] = moment.to(dtype)


def _moments(state: dict[str, Any], parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and name != "step"
        if value.shape == parameter.shape
    }
