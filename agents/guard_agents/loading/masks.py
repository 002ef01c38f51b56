"""Keeps loaded pruning masks in force on plain parameters.

torch.nn.utils.prune would do it by renaming the model's keys, and would break `deepcopy` and FSDP2.
"""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from guard_agents.tensors.shards import local

_HELD: Any = WeakIdKeyDictionary()
"""For each masked parameter, where it is pruned and the handle of its gradient hook."""
_HOOKED_OPTIMIZERS: Any = WeakIdKeyDictionary()


def hold_at_zero(parameter: torch.Tensor, pruned: torch.Tensor) -> None:
    """Zero the gradient there, which is enough for every optimizer that works element by element."""
    release(parameter)
    handle: RemovableHandle | None = None
    if parameter.requires_grad:
        handle = parameter.register_hook(
            unserializable_hook(lambda gradient: gradient * ~pruned.to(gradient.device))
        )
    _HELD[parameter] = pruned, handle


def release(parameter: torch.Tensor) -> None:
    _, handle = _HELD.pop(parameter, (None, None))
    if handle is not None:
        handle.remove()


def reapply_after_steps(optimizer: torch.optim.Optimizer) -> None:
    """Old momentum, and updates that mix elements, can move a weight whose gradient is zero."""
    if optimizer not in _HOOKED_OPTIMIZERS:
        _HOOKED_OPTIMIZERS[optimizer] = optimizer.register_step_post_hook(_reapply)


@torch.no_grad()
def _reapply(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _HELD:
                local(parameter).masked_fill_(local(_HELD[parameter][0]).to(parameter.device), 0)
