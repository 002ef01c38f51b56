"""The watched objects' state as one tree, keyed by name, and the way back from it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guard.errors import CheckpointError
from guard_agents.libraries import adapters_of
from guard_agents.model.engines import Engine, flat_shard
from guard_agents.model.optimizer_adapters import adapter_for
from guard_agents.model.quantized import load_state
from guard_agents.model.user_masks import rebuild_masked_weights
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.model.withheld_tensors import at_own_discretion
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.names import has_wrappers, join, plain_key, plain_modules, unwrap
from guard_agents.tensors.shards import Shard, as_terms, is_sharded, local, pending_reductions
from guard_agents.tensors.subclasses import (
    copy_into,
    is_flattened,
    is_wrapper,
    require_rebuildable,
    require_same_form,
    unflatten_all,
)
from guard_agents.tensors.trees import copy_tree, flatten_all, same, tensors_in
from guard_agents.torch_internals import fsdp
from guard_agents.torch_internals.modules import empty_state_like, own_buffers, own_modules, own_parameters
from guard_agents.torch_internals.optimizers import takes_hooks
from guard_agents.torch_internals.tensors import has_values

Tree = dict[str, Any]
_INNER = ".inner"


def live_tree(watched: Watched) -> Tree:
    """Its tensors are the live ones, not copies."""
    objects = {name: thing.state_dict() for name, thing in _self_saving(watched).items()}
    # A slice of the first FSDP's is not the weight whose name it has, so no reader must take it for that.
    loose = {
        key: tensor
        for key, tensor in watched.parameters.items()
        if not watched.in_a_model(key) or fsdp.is_flattened(tensor)
    }
    if loose:
        objects["/parameters"] = loose
    tree: Tree = {
        "models": {name: _saved_state(model) for name, model in watched.models.items()},
        "optimizers": {
            name: _optimizer_state(watched, optimizer) for name, optimizer in _by_name(watched).items()
        },
        "objects": objects,
    }
    return flatten_all(tree)


def add_saved_groups(watched: Watched, tree: Tree) -> None:
    """Give the optimizers the parameter groups that were added on the way, as in gradual unfreezing."""
    for name, optimizer in _by_name(watched).items():
        free = watched.parameters.keys() - {watched.key_of[id(p)] for p in parameters_of(optimizer)}
        saved = tree["optimizers"].get(name, {}).get("param_groups", [])
        for group in saved[len(optimizer.param_groups) :]:
            if free.issuperset(group["params"]):
                parameters = [watched.parameters[key] for key in group["params"]]
                names = group.get("param_names")
                optimizer.add_param_group(
                    {"params": list(zip(names, parameters, strict=True)) if names else parameters}
                )


def check_fit(watched: Watched, tree: Tree) -> None:
    """Raise unless `restore` can take this tree whole."""
    live = live_tree(watched)
    # Earlier releases did not save the optimizers inside a container.
    live["optimizers"] = {
        name: state
        for name, state in live["optimizers"].items()
        if name in tree["optimizers"] or _INNER not in name
    }
    for part in ("models", "optimizers", "objects"):
        _same_names(
            f"the watched {part}",
            set(live[part]) - set(watched.scalers),
            set(tree[part]) - set(watched.scalers),
        )
    discretionary = [key.partition("/") for key in at_own_discretion(watched)]
    for name, state in live["models"].items():
        # A module may save a tensor only once it has been used.
        optional = {key for model_name, _, key in discretionary if model_name == name}
        _same_names(f"the tensors of `{name}`", set(state) - optional, set(tree["models"][name]) - optional)
        for key, value in state.items():
            if key not in tree["models"][name]:
                continue
            saved = tree["models"][name][key]
            require_same_form(key, saved, value)
            if isinstance(value, nn.Parameter):
                shape = saved.full_shape if isinstance(saved, Shard) else tuple(saved.shape)
                if shape != tuple(value.shape):
                    raise CheckpointError(
                        f"`{key}` was saved with shape {shape} and now has {tuple(value.shape)}"
                    )
    for key, saved in tree["objects"].get("/parameters", {}).items():
        if watched.engines and key in watched.parameters and saved.shape != watched.parameters[key].shape:
            raise CheckpointError(
                "the engine's partitions were saved by another number of ranks, or split otherwise"
            )
    for name, state in live["optimizers"].items():
        groups = (state["param_groups"], tree["optimizers"][name]["param_groups"])
        now, then = (
            {f"{key} in group {n}" for n, g in enumerate(side) for key in g["params"]} for side in groups
        )
        _same_names(f"the parameters of `{name}`", now, then)
        for key, slots in tree["optimizers"][name]["state"].items():
            require_rebuildable(key, slots, watched.parameters[key])


@torch.no_grad()
def restore(watched: Watched, tree: Tree) -> None:
    """Copy a tree into the watched objects, which share no memory with it afterwards."""
    watched.reshard()
    left_alone = watched.scripts_buffers()
    for key, (module, name) in watched.buffer_slots.items():
        model_name, _, buffer_name = key.partition("/")
        saved, buffer = tree["models"][model_name].get(buffer_name), own_buffers(module).get(name)
        if buffer is None or id(buffer) in left_alone:
            continue
        if isinstance(saved, torch.Tensor) and saved.shape != buffer.shape:
            own_buffers(module)[name] = buffer.new_empty(saved.shape)
    for name, model in watched.models.items():
        _restore_model(model, tree["models"][name], left_alone)
    for key, saved in tree["objects"].get("/parameters", {}).items():
        loose = watched.parameters[key]
        copy_into(loose, saved if is_flattened(saved) else placed_like(saved, loose))
    for name, optimizer in _by_name(watched).items():
        if name in tree["optimizers"]:
            _restore_optimizer(watched, optimizer, tree["optimizers"][name])
    for name, thing in _self_saving(watched).items():
        if name in tree["objects"]:
            thing.load_state_dict(placed_as_now(tree["objects"][name], thing.state_dict()))
    with torch.enable_grad():
        rebuild_masked_weights(watched)


def first_difference(watched: Watched, tree: Tree) -> str | None:
    """The first tensor of the models and optimizers whose live bits are not the tree's."""
    parts = ("models", "optimizers")
    live = dict(tensors_in({part: state for part, state in live_tree(watched).items() if part in parts}))
    left_alone = watched.scripts_buffers()
    live = {path: tensor for path, tensor in live.items() if id(tensor) not in left_alone}
    saved = {
        path: tensor
        for path, tensor in tensors_in({part: tree[part] for part in parts})
        if path in live and live[path].dtype == tensor.dtype  # a change of precision casts on purpose
    }
    pairs = zip(saved, fingerprints(saved.values()), fingerprints(live[path] for path in saved), strict=True)
    return next((path for path, then, now in pairs if then != now), None)


def placed_like(saved: torch.Tensor | Shard, like: torch.Tensor) -> torch.Tensor:
    """A copy of a saved tensor with the device, the mesh and the memory layout of a live one.

    Fused optimizers walk memory, so a moment in another layout is paired with the wrong weights.
    """
    values, live = saved.values if isinstance(saved, Shard) else saved, local(like)
    if (
        live.layout is values.layout is torch.strided
        and live.shape == values.shape
        and not live.is_contiguous()
        and not is_wrapper(live)
    ):
        values = torch.empty_like(live, dtype=values.dtype).copy_(values)
    else:
        values = values.to(live.device, copy=True)
    if not (isinstance(saved, Shard) and is_sharded(like)):
        return values
    sharded: Any = like
    result: torch.Tensor = type(sharded.detach()).from_local(
        values, sharded.device_mesh, sharded.placements, shape=like.shape, stride=like.stride()
    )
    return result.to(live.device)  # `from_local` takes an offloaded shard to the mesh's device


def placed_as_now(saved: Any, now: Any) -> Any:
    """A copy of a saved value whose tensors are where those of the present value are."""
    present = dict(tensors_in(flatten_all(now)))
    like = {id(tensor): present.get(path, tensor) for path, tensor in tensors_in(saved)}
    placed = copy_tree(
        saved, lambda leaf: placed_like(leaf, like[id(leaf.values if isinstance(leaf, Shard) else leaf)])
    )
    return unflatten_all(placed, now)


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]


def restore_group_settings(optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, saved, strict=False):
        for key in group.keys() - settings.keys() - {"params"}:
            del group[key]
        for key, value in settings.items():
            if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                group[key].copy_(value)  # a captured or compiled step holds on to this very tensor
            elif key != "params":
                group[key] = copy_tree(value, torch.clone, same)


def _saves_itself(optimizer: Optimizer) -> bool:
    return type(optimizer).state_dict is not Optimizer.state_dict and not hasattr(optimizer, "optim")


def _self_saving(watched: Watched) -> dict[str, Any]:
    custom = {name: optimizer for name, optimizer in watched.optimizers.items() if _saves_itself(optimizer)}
    return {**custom, **watched.scalers, **watched.others}


def _by_name(watched: Watched) -> dict[str, Optimizer]:
    """The optimizers whose state is keyed by parameter name. ZeRO keeps its share in an inner one."""
    found = {
        name: optimizer for name, optimizer in watched.optimizers.items() if not _saves_itself(optimizer)
    }
    for name, outer in list(found.items()):
        for place, inner in enumerate(adapter_for(outer).parts()[1:]):
            if inner is getattr(outer, "optim", None):
                found[f"{name}.optim"] = inner
            elif (
                takes_hooks(inner)
                and inner.state is not outer.state
                and all(id(p) in watched.key_of for p in parameters_of(inner))
            ):
                found[f"{name}{_INNER}{place}"] = inner
    return found


def model_state(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if fsdp.flat_handles([model]):
        yield from _unflattened(model).items()
        return
    model = unwrap(model)
    are_keys_plain = not has_wrappers(model.modules())
    for key, value in model.state_dict(keep_vars=True).items():
        if not _is_hollow(value):
            yield key if are_keys_plain else plain_key(model, key), value


def _unflattened(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that the first FSDP leaves alone. Its `state_dict` would gather all the others."""
    return {
        join(path, name): tensor
        for path, module in plain_modules(model)
        for name, tensor in (own_parameters(module) | own_buffers(module)).items()
        if tensor is not None and not fsdp.is_flattened(tensor)
    }


def _is_hollow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not has_values(value)


def _saved_state(model: nn.Module) -> dict[str, Any]:
    state = dict(model_state(model))
    if not adapters_of(Engine):
        return state
    shards = {id(value): flat_shard(value) for value in state.values()}  # tied weights stay one object
    return {key: shards[id(value)] or value for key, value in state.items()}


def _restore_model(model: nn.Module, saved: dict[str, Any], left_alone: set[int]) -> None:
    if fsdp.flat_handles([model]):
        for key, tensor in _unflattened(model).items():
            if id(tensor) not in left_alone:
                tensor.copy_(saved[key])
        return
    model = unwrap(model)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    state = model.state_dict()
    loading = empty_state_like(state)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, now in state.items():
        if _is_hollow(now):
            continue
        is_left_alone = key in buffers and id(buffers[key]) in left_alone
        value = now if is_left_alone else saved.get(plain_key(model, key), now)
        if shard := flat_shard(parameters.get(key)):
            shard.values.copy_(value.values)
            value = now
        loading[key] = (
            value if isinstance(value, torch.Tensor) or is_flattened(value) else placed_as_now(value, now)
        )
    may_lack = len(loading) < len(state) or not parameters.keys() <= state.keys()
    for key in (parameters.keys() | buffers.keys()) - state.keys():  # its module does not save it just now
        if plain_key(model, key) in saved:
            loading[key] = saved[plain_key(model, key)]
    _load_in_place(model, loading, may_lack=may_lack)


def _load_in_place(model: nn.Module, state: dict[str, Any], *, may_lack: bool) -> None:
    """A layer may build its parts anew as it loads. The old ones stay, since the optimizer trains those."""
    slots = [
        (join(path, name), own_modules(parent), name, child)
        for path, parent in model.named_modules(remove_duplicate=False)
        for name, child in own_modules(parent).items()
        if child is not None
    ]
    entries = dict(state)
    load_state(model, state, may_lack=may_lack)
    for path, children, name, child in slots:
        now = children.get(name)
        if now is not child and type(now) is type(child) and list(child.parameters()):
            children[name] = child
            prefix = f"{path}."
            own = empty_state_like(child.state_dict())
            own.update({key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)})
            _load_in_place(child, own, may_lack=True)


def _optimizer_state(watched: Watched, optimizer: Optimizer) -> dict[str, Any]:
    key_of = watched.key_of
    state = {key_of[id(p)]: optimizer.state[p] for p in parameters_of(optimizer) if p in optimizer.state}
    # SGD's momentum begins as a copy of the gradient, which sequence parallelism leaves as partial sums.
    terms = [
        [key, name, reductions]
        for key, slots in state.items()
        for name, value in (slots.items() if is_sharded(watched.parameters[key]) else ())
        if (reductions := pending_reductions(value))
    ]
    return {
        **({"terms": terms} if terms else {}),
        "state": state,
        "param_groups": [
            {**group, "params": [key_of[id(p)] for p in group["params"] if has_values(p)]}
            for group in optimizer.param_groups
        ],
    }


def _restore_optimizer(watched: Watched, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Not through `load_state_dict`, which would cast fp32 moments to a half-precision parameter's type."""
    restore_group_settings(optimizer, saved["param_groups"])
    groups = optimizer.param_groups
    if groups and not any(group["params"] for group in groups):  # an engine has taken them out
        groups = [{**groups[0], "params": parameters_of(optimizer)}]
    for group in groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in filter(has_values, group["params"]):
            state = saved["state"].get(watched.key_of[id(parameter)])
            if state is None:
                optimizer.state.pop(parameter, None)
                continue
            live = optimizer.state[parameter]
            for name in live.keys() - state.keys():
                del live[name]
            for name, value in state.items():
                values = value.values if isinstance(value, Shard) else value
                held = live.get(name)
                if _fits_into(values, held):  # a CUDA graph holds the live tensor by its address
                    local(held).copy_(values)
                elif name == "step" and not counts_on_device:
                    live[name] = copy_tree(value, torch.clone)
                else:
                    live[name] = copy_tree(value, partial(placed_like, like=parameter))
            unflatten_all(live, parameter)
    for key, name, reductions in saved.get("terms", ()):
        slots = optimizer.state[watched.parameters[key]]
        slots[name] = as_terms(slots[name], reductions)


def _fits_into(saved: Any, live: Any) -> bool:
    """Whether a saved value can be copied into the live one, which the script or a graph may hold."""
    if not isinstance(live, torch.Tensor) or pending_reductions(live):
        return False
    live = local(live)
    if type(saved) is not torch.Tensor or type(live) is not torch.Tensor:
        return False
    is_dense = saved.layout is live.layout is torch.strided and all(live.stride())
    return is_dense and saved.shape == live.shape and saved.dtype == live.dtype and not live.is_inference()


def _same_names(what: str, now: set[str], then: set[str]) -> None:
    differences = [
        f"{side} {', '.join(sorted(names)[:3])}{' and more' if len(names) > 3 else ''}"
        for side, names in (("not saved:", now - then), ("saved but missing now:", then - now))
        if names
    ]
    if differences:
        raise CheckpointError(f"{what} differ ({'; '.join(differences)})")
