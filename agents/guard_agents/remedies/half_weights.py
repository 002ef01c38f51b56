"""Widens the weights of a model that the user cast to half precision."""

from typing import Any

import torch
from torch import nn

from guard_agents.remedies.precision import with_half_as
from guard_agents.tensors.names import plain_modules, unwrap
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.shards import is_sharded
from guard_agents.torch_internals.modules import own_buffers, own_parameters

_USERS_TYPES = "_guard_users_types"
_INPUT_HOOK = "_guard_input_hook"


def users_types(module: nn.Module) -> dict[str, torch.dtype]:
    """Of a module's own half-precision tensors, as they were before any cast of ours."""
    if _USERS_TYPES in vars(module):
        types: dict[str, torch.dtype] = vars(module)[_USERS_TYPES]
        return types
    tensors = {**own_parameters(module), **own_buffers(module)}
    return {
        name: each.dtype for name, each in tensors.items() if each is not None and each.dtype in HALF_TYPES
    }


def has_half_weights(model: nn.Module) -> bool:
    return any(
        name in own_parameters(module) for _, module in plain_modules(model) for name in users_types(module)
    )


@torch.no_grad()
def cast_half_weights(model: nn.Module, dtype: torch.dtype | None) -> bool:
    """Cast what the user made half to `dtype`, or back for None. Returns whether anything changed."""
    changed = False
    for _, module in plain_modules(model):
        for name, original in (types := users_types(module)).items():
            tensor, wanted = getattr(module, name, None), dtype or original
            if tensor is None or tensor.dtype is wanted or is_sharded(tensor):  # FSDP2 casts as it gathers
                continue
            changed, vars(module)[_USERS_TYPES] = True, types
            if name in own_parameters(module):
                _cast_parameter(tensor, wanted)
            else:
                own_buffers(module)[name] = tensor.to(wanted)
    if changed:
        _cast_inputs(unwrap(model), dtype)
    return changed


def _cast_parameter(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Its gradient is kept, since an unedited script has its first ones before the guard begins."""
    gradient = parameter.grad
    parameter.grad = None
    parameter.data = parameter.data.to(dtype)
    if gradient is not None:
        parameter.grad = gradient.to(dtype)


class _InputCast:
    """Outside the step too, the user's code still hands the model half-precision inputs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return with_half_as((args, kwargs), self._dtype)


def _cast_inputs(model: nn.Module, dtype: torch.dtype | None) -> None:
    if (handle := vars(model).pop(_INPUT_HOOK, None)) is not None:
        handle.remove()
    if dtype is not None:
        vars(model)[_INPUT_HOOK] = model.register_forward_pre_hook(_InputCast(dtype), with_kwargs=True)
