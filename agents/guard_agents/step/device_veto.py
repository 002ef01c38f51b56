"""Vetoes a fused optimizer on the device, so that the host need not wait before the update."""

from collections.abc import Callable
from functools import partial

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer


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


def veto_above(
    optimizer: Optimizer, each: torch.Tensor, limit: float
) -> tuple[torch.Tensor, Callable[[], None]]:
    """Uses the flag by which a GradScaler skips an update, given the norm of each gradient.

    Returns the unscaled norms followed by whether the scaler skips and whether anyone does, and a clean-up.
    """
    theirs, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    each = each if scale is None else each / scale.to(each.device)
    is_refused = ~(torch.linalg.vector_norm(each) <= min(limit, torch.finfo(each.dtype).max))
    overflowed = torch.zeros_like(is_refused) if theirs is None else theirs.to(each.device).reshape(()) != 0
    flags = torch.stack([overflowed, overflowed | is_refused]).float()
    vars(optimizer)["found_inf"] = flags[1]
    restore = (
        partial(delattr, optimizer, "found_inf")
        if theirs is None
        else partial(setattr, optimizer, "found_inf", theirs)
    )
    return torch.cat([each, flags]), restore
