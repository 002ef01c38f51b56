"""How modules name, order and load the entries of their state dicts."""

from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

WRAPPER_PARTS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""What DDP, `torch.compile`, activation checkpointing and FSDP1 put into keys."""
EXTRA_STATE = "_extra_state"
PACKED_PARAMS = "_packed_params"
SPECTRAL_NORM_KEYS = {"orig": "original", "u": "0._u", "v": "0._v"}
"""Under `parametrizations.NAME.`"""


def is_convolution(module: nn.Module) -> TypeGuard[_ConvNd]:
    return isinstance(module, _ConvNd)


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, _NormBase)


def has_own_loader(module: nn.Module) -> bool:
    """Whether its class loads its entries in another way than those of `torch.nn` do."""
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


def is_unsaved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._non_persistent_buffers_set


def rnn_weight_names(module: nn.RNNBase) -> list[str]:
    """In the order in which they were made, which pruning does not change."""
    return module._flat_weights_names


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def weight_norm(direction: torch.Tensor, gain: torch.Tensor, dim: int) -> torch.Tensor:
    """The very bits that a weight-normed layer computes."""
    return torch._weight_norm(direction, gain, dim)
