"""Tensors that a module's own `state_dict` leaves out, or gives other values for.

A quantizer that is still collecting statistics saves them in the place of its scale, for example. That suits
an export, but a run that goes on from it is not the same run.
"""

import torch
from torch import nn

from guard_agents.model.watched import SMALL_ELEMENTS, Watched, child_key
from guard_agents.torch_internals.modules import own_buffers, own_parameters
from guard_agents.torch_internals.state_dicts import is_unsaved_buffer
from guard_agents.torch_internals.tensors import has_values


def at_own_discretion(watched: Watched) -> dict[str, torch.Tensor]:
    """Return the small tensors of the modules that have a `state_dict` method of their own, by key."""
    return {
        child_key(key, name): tensor
        for key, module in watched.modules.items()
        for name, tensor in _candidates(module).items()
    }


def withheld_tensors(watched: Watched) -> dict[str, torch.Tensor]:
    """Return the live tensors that their modules do not save as they are just now, by key."""
    if watched.flat_handles or watched.engines:  # their `state_dict` may wait for the other ranks
        return {}
    found = {}
    for key, module in watched.modules.items():
        tensors = _candidates(module)
        saved = module.state_dict() if tensors else {}
        for name, tensor in tensors.items():
            if not _is_alias(saved.get(name), tensor):
                found[child_key(key, name)] = tensor.detach()
    return found


@torch.no_grad()
def restore_withheld(watched: Watched, saved: dict[str, torch.Tensor]) -> None:
    """Call this after the models are loaded."""
    live = at_own_discretion(watched) if saved else {}
    for key in saved.keys() & live.keys():
        if live[key].shape == saved[key].shape:
            live[key].copy_(saved[key])


def _candidates(module: nn.Module) -> dict[str, torch.Tensor]:
    if type(module).state_dict is nn.Module.state_dict:
        return {}
    return {
        name: tensor
        for name, tensor in (own_parameters(module) | own_buffers(module)).items()
        if tensor is not None and _is_small_and_plain(tensor) and not is_unsaved_buffer(module, name)
    }


def _is_small_and_plain(tensor: torch.Tensor) -> bool:
    return _is_plain(tensor) and tensor.numel() <= SMALL_ELEMENTS and not tensor.is_inference()


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and has_values(tensor)


def _is_alias(saved: object, tensor: torch.Tensor) -> bool:
    return isinstance(saved, torch.Tensor) and _is_plain(saved) and saved.data_ptr() == tensor.data_ptr()
