"""The one place where a load changes the model and the optimizer. A failure undoes all of it."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from guard.errors import CheckpointError
from guard_agents.loading import masks
from guard_agents.loading.conversion import Conversion
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.resizing import ResizePlan
from guard_agents.model.quantized import load_state
from guard_agents.tensors.shards import is_sharded, local
from guard_agents.tensors.subclasses import copy_into, flatten, is_wrapper, with_inner
from guard_agents.torch_internals.modules import empty_state_like
from guard_agents.torch_internals.state_dicts import forward_pre_hooks


def apply_load(
    target: LiveModel,
    conversion: Conversion,
    resize_plan: ResizePlan,
    optimizer: torch.optim.Optimizer | None,
    optimizer_state: dict[str, Any] | None,
) -> None:
    try:
        with contextlib.ExitStack() as undo:
            undo.callback(_refresh_computed_weights, target.model)
            values = {key: value for key, value in conversion.values.items() if key not in conversion.kept}
            undo.callback(_restore, target, {key: _copy(target.state[key]) for key in values})
            _resize(resize_plan, undo)
            _load(target, values)
            if optimizer is not None and optimizer_state is not None:
                undo.callback(
                    vars(optimizer).update, state=optimizer.state, param_groups=optimizer.param_groups
                )
                optimizer.load_state_dict(optimizer_state)
                _match_strides(optimizer)
            undo.pop_all()
    except Exception as error:  # the model's and the optimizer's own loading code can raise anything
        raise CheckpointError(f"the model or the optimizer did not accept it: {error}") from error
    for tensor, _ in resize_plan.tensors:
        tensor.grad = None
        if optimizer is not None and optimizer_state is None:
            optimizer.state.pop(tensor, None)
    _keep_masks(target, conversion, optimizer)
    _refresh_computed_weights(target.model)


def laid_out_like(value: Any, live: Any) -> Any:
    """A whole tensor cut to this rank's shard, if the live one is sharded. Nothing is communicated."""
    if not (isinstance(value, torch.Tensor) and is_sharded(live) and value.shape == live.shape):
        return value
    from torch.distributed.tensor import distribute_tensor  # slow to import, and loaded if there is a DTensor

    return distribute_tensor(value, live.device_mesh, live.placements, src_data_rank=None)


@torch.no_grad()
def _match_strides(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer walks memory, so moments in another layout would meet the wrong weights."""
    for parameter, slots in optimizer.state.items():
        for name, value in slots.items():
            if (
                isinstance(value, torch.Tensor)
                and value.layout is parameter.layout is torch.strided
                and value.shape == parameter.shape
                and local(value).stride() != local(parameter).stride()
            ):
                slots[name] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _copy(value: Any) -> Any:
    if nn.parameter.is_lazy(value):
        return value
    if is_wrapper(value):
        return with_inner(value, lambda _, inner: _copy(inner))
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if is_sharded(value) else value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def _load(target: LiveModel, values: Mapping[str, Any]) -> None:
    state = empty_state_like(target.model.state_dict())
    for key, value in values.items():
        if is_wrapper(value):
            value = flatten(value)
        elif not (isinstance(value, torch.Tensor) and is_sharded(value)):
            value = laid_out_like(value, target.state[key])
        state[target.real_keys[key]] = value
    load_state(target.model, state, may_lack=len(values) < len(target.state))


def _restore(target: LiveModel, before: Mapping[str, Any]) -> None:
    with torch.no_grad():
        for key, saved in before.items():  # first by hand, in case the model's loader always raises
            live = target.state[key]
            if isinstance(live, torch.Tensor) and live is not saved and live.shape == saved.shape:
                copy_into(live, flatten(saved))
    with contextlib.suppress(Exception):
        _load(target, before)


def _resize(resize_plan: ResizePlan, undo: contextlib.ExitStack) -> None:
    for module, name, value in resize_plan.attributes():
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)
    for tensor, shape in resize_plan.tensors:
        undo.callback(_swap_data, tensor, tensor.data)
        resized = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
        _swap_data(tensor, resized.zero_())


def _swap_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Keeps the Parameter, which the optimizer holds."""
    # Autograd remembers the old shape for as long as an old graph lives, unless the dtype changes.
    tensor.data = data.new_empty(0, dtype=torch.float32 if data.dtype is torch.float64 else torch.float64)
    tensor.data = data


def _keep_masks(target: LiveModel, conversion: Conversion, optimizer: torch.optim.Optimizer | None) -> None:
    kept = {id(target.state[key]) for key in conversion.kept}
    for parameter in target.model.parameters():
        if id(parameter) not in kept:
            masks.release(parameter)
    for key, mask in conversion.masks.items():
        live = target.state[key]
        masks.hold_at_zero(live, laid_out_like(~mask, live).to(live.device))
    if conversion.masks and optimizer is not None:
        masks.reapply_after_steps(optimizer)
    for key, mask in conversion.hooked_masks.items():
        owner, name = target.owner(key), key.rpartition(".")[2]
        # A module that is used twice comes twice, and is pruned by then.
        if owner is not None and isinstance(getattr(owner, name), nn.Parameter):
            prune.custom_from_mask(owner, name, mask.to(target.state[key].device))


def _refresh_computed_weights(model: nn.Module) -> None:
    """These hooks would leave `.weight` stale until the next forward pass."""
    for module in model.modules():
        for hook in forward_pre_hooks(module):
            if isinstance(hook, prune.BasePruningMethod):
                hook(module, None)
        for hook in forward_pre_hooks(module):
            if isinstance(hook, WeightNorm):
                hook(module, None)
            elif isinstance(hook, SpectralNorm):
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
