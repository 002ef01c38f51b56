"""Vetoes a fused optimizer on the device, so that the host need not wait before the update."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from guard_agents.tensors.shards import local


def takes_device_veto(optimizer: Optimizer, parameters: list[torch.Tensor]) -> bool:
    """Not at its first update, which makes its state whatever it is told."""
    is_fused = type(optimizer) in (Adam, AdamW, SGD) and all(
        each.get("fused") for each in optimizer.param_groups
    )
    return is_fused and bool(parameters) and keeps_its_state(optimizer, parameters)


def keeps_its_state(optimizer: Optimizer, parameters: list[torch.Tensor]) -> bool:
    """In an update that it is told to skip."""
    is_stateless = isinstance(optimizer, SGD) and not any(
        group["momentum"] for group in optimizer.param_groups
    )
    return is_stateless or all(map(optimizer.state.get, parameters))


class Judgement(NamedTuple):
    """What one rank's device makes of an optimizer's gradients."""

    norms: torch.Tensor
    """Of each gradient, unscaled."""
    overflowed: torch.Tensor
    """A GradScaler has told the optimizer to skip, so the norms mean nothing."""
    is_refused: torch.Tensor
    """They have not overflowed, and their norm is over the limit or not finite."""


def judge(optimizer: Optimizer, norms: torch.Tensor, limit: float) -> Judgement:
    """Judge the gradients that have these norms, as they are just before the update."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is not None:
        norms = norms / local(scale).to(norms.device)
    is_sound = torch.linalg.vector_norm(norms) <= min(limit, torch.finfo(norms.dtype).max)
    found_inf = getattr(optimizer, "found_inf", None)
    if found_inf is None:
        return Judgement(norms, torch.zeros_like(is_sound), ~is_sound)
    overflowed = local(found_inf).to(norms.device).reshape(()) != 0
    return Judgement(norms, overflowed, ~(is_sound | overflowed))


def skip_if(optimizer: Optimizer, flag: torch.Tensor) -> Callable[[], None]:
    """Set the flag by which a GradScaler skips an update. Returns a function that takes it off again."""
    theirs = getattr(optimizer, "found_inf", None)
    vars(optimizer)["found_inf"] = flag.float()
    if theirs is None:
        return partial(delattr, optimizer, "found_inf")
    return partial(setattr, optimizer, "found_inf", theirs)
