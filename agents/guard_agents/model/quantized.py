"""Loads a state dict into a model with quantized layers, which do not take back all that they give out."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from guard.errors import CheckpointError
from guard_agents.tensors.subclasses import copy_into, is_flattened, is_packed
from guard_agents.torch_internals.modules import own_buffers, own_modules, own_parameters
from guard_agents.torch_internals.state_dicts import EXTRA_STATE


def load_state(model: nn.Module, state: dict[str, Any], *, may_lack: bool = False) -> None:
    """A strict `load_state_dict`, which also takes flattened wrappers and scales. It uses `state` up.

    With `may_lack`, the entries that `state` does not have stay as they are.
    """
    wrappers = {key: state.pop(key) for key in list(state) if is_flattened(state[key])}
    scales = {key: state.pop(key) for key in scale_keys(model, state)}
    if not wrappers and not scales:
        model.load_state_dict(state, strict=not may_lack)
        return
    result = model.load_state_dict(state, strict=False)
    if unmatched := {*([] if may_lack else result.missing_keys), *result.unexpected_keys} - wrappers.keys():
        raise CheckpointError(f"the model and its saved state differ in {min(unmatched)}")
    live = model.state_dict(keep_vars=True)
    for key, saved in wrappers.items():
        copy_into(live[key], saved)
    by_weight: dict[str, dict[str, Any]] = {}
    for key, saved in scales.items():
        if (weight := _packed_weight_of(key, live)) is not None:
            by_weight.setdefault(weight, {})[key.removeprefix(f"{weight}.")] = saved
        else:
            copy_into(live[key], saved)
    for weight, entries in by_weight.items():
        _set_quant_state(live[weight], entries)


def scale_keys(model: nn.Module, state: dict[str, Any]) -> list[str]:
    """The entries that a layer of integer codes adds to its state dict, beside its parameters and buffers."""
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if any(map(_holds_codes, own_parameters(module).values()))
    }
    return [key for key in state if _is_added(key, layers)] if layers else []


def _holds_codes(parameter: nn.Parameter | None) -> bool:
    if parameter is None or type(parameter) is nn.Parameter:
        return False
    return is_packed(parameter) or not (parameter.is_floating_point() or parameter.is_complex())


def _is_added(key: str, layers: dict[str, nn.Module]) -> bool:
    for owner, rest in _splits(key):
        if (layer := layers.get(owner)) is not None and rest.partition(".")[0] not in own_modules(layer):
            return rest not in {*own_parameters(layer), *own_buffers(layer), EXTRA_STATE}
    return False


def _splits(key: str) -> Iterator[tuple[str, str]]:
    parts = key.split(".")
    return ((".".join(parts[:cut]), ".".join(parts[cut:])) for cut in range(len(parts)))


def _packed_weight_of(key: str, live: dict[str, Any]) -> str | None:
    return next((owner for owner, _ in _splits(key) if owner in live and is_packed(live[owner])), None)


def _set_quant_state(weight: Any, entries: dict[str, torch.Tensor]) -> None:
    """In place, since the layer holds it too. Its entries cannot be written to: some are made on demand."""
    own = {name: tensor.clone() for name, tensor in entries.items()}
    vars(weight.quant_state).update(vars(type(weight.quant_state).from_dict(own, weight.device)))
