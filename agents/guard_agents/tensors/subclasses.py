"""Takes apart, and puts together again, the tensor subclasses that keep their values in other tensors.

Quantized weights and moments are such wrappers, and have few of a tensor's operations. Restore points hold
each as a plain dict of its inner tensors, so nothing that copies, digests or stores them meets the class.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import torch

from guard.errors import CheckpointError
from guard_agents.tensors.shards import Shard, is_sharded, local
from guard_agents.torch_internals.tensors import PLAIN_CLASSES

Flattened = dict[str, Any]
CLASS = "tensor_subclass"
"""The key that marks a flattened tensor. Checkpoints store it."""


def is_wrapper(value: Any) -> bool:
    """DTensors and the results of pending collectives wrap a tensor too, but have all operations."""
    return (
        hasattr(value, "__tensor_flatten__")
        and value.layout is torch.strided
        and not type(value).__module__.startswith("torch.distributed")
    )


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether its bits are codes, whatever its dtype says: 4-bit weights may be packed into bfloat16."""
    return getattr(tensor, "quant_state", None) is not None


def is_flattened(value: Any) -> TypeGuard[Flattened]:
    return type(value) is dict and CLASS in value


def class_name(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__module__}.{type(tensor).__qualname__}"


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def leaves(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors that hold this rank's part of it."""
    tensor = local(tensor)
    if not is_wrapper(tensor):
        yield tensor
        return
    for inner in inner_tensors(tensor).values():
        yield from leaves(inner)


def with_inner(wrapper: Any, make: Callable[[str, torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A wrapper like this one, around what `make` gives for the name and the value of each inner tensor."""
    inner = {name: make(name, tensor) for name, tensor in inner_tensors(wrapper).items()}
    context = wrapper.__tensor_flatten__()[1]
    twin: torch.Tensor = type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
    return twin


def flatten(tensor: torch.Tensor | Shard) -> Any:
    """A wrapper, or a DTensor of one, as a dict that shares its memory. Anything else as it is."""
    if type(tensor) in PLAIN_CLASSES or isinstance(tensor, Shard) or not is_wrapper(local(tensor)):
        return tensor
    wrapper: Any = local(tensor)
    return {
        CLASS: class_name(wrapper),
        "dtype": wrapper.dtype,
        "shape": tuple(wrapper.shape),
        "stride": wrapper.stride(),
        "offset": Shard.of(tensor).offset if is_sharded(tensor) else None,
        "context": wrapper.__tensor_flatten__()[1],
        "tensors": {name: flatten(inner) for name, inner in inner_tensors(wrapper).items()},
    }


def unflatten_all(tree: Any, like: Any) -> Any:
    """Rebuilds the wrappers in a tree, changing its dicts. `like` is the live tree, or a parameter."""
    if is_flattened(tree):
        return _unflatten(tree, like)
    if isinstance(tree, dict):
        for key, item in tree.items():
            rebuilt = unflatten_all(item, like.get(key) if isinstance(like, Mapping) else like)
            if rebuilt is not item:
                tree[key] = rebuilt
    elif type(tree) in (list, tuple):
        likes = like if isinstance(like, list | tuple) and len(like) == len(tree) else [like] * len(tree)
        return type(tree)(map(unflatten_all, tree, likes))
    return tree


def _unflatten(flat: Flattened, like: Any) -> Any:
    inner = {name: local(unflatten_all(each, None)) for name, each in flat["tensors"].items()}
    wrapper = _imported_class(flat[CLASS]).__tensor_unflatten__(
        inner, flat["context"], torch.Size(flat["shape"]), flat["stride"]
    )
    if flat["offset"] is None or not is_sharded(like):
        return wrapper
    return type(like.detach()).from_local(
        wrapper, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def _imported_class(name: str) -> Any:
    """Only a wrapper class that the program has imported itself: a checkpoint must not choose what runs."""
    kinds: list[type] = [torch.Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in reversed(kinds):
        if f"{kind.__module__}.{kind.__qualname__}" == name and hasattr(kind, "__tensor_unflatten__"):
            return kind
    raise CheckpointError(f"it holds a {name}, a tensor class that this program has not imported")


def require_same_form(key: str, saved: Any, live: Any) -> None:
    """Raise unless a flattened tensor can be copied into `live`, which has been through `flatten`."""
    if not is_flattened(saved):
        return
    now = live[CLASS] if is_flattened(live) else "plain tensor"
    if saved[CLASS] != now:
        raise CheckpointError(f"`{key}` was saved as a {saved[CLASS]} and is now a {now}")
    _require_same_region(key, saved, live["shape"], live["offset"])
    for name in saved["tensors"].keys() & live["tensors"].keys():
        then, present = saved["tensors"][name], live["tensors"][name]
        require_same_form(f"{key}.{name}", then, present)
        if isinstance(then, torch.Tensor) and not is_flattened(present) and _form(then) != _form(present):
            raise CheckpointError(
                f"`{key}` is quantized differently: its `{name}` was {_form(then)}, and is {_form(present)}"
            )


def require_rebuildable(key: str, state: Mapping[str, Any], parameter: torch.Tensor) -> None:
    """Raise unless the wrappers in a parameter's optimizer state can be made again for it."""
    for name, saved in state.items():
        if is_flattened(saved):
            _imported_class(saved[CLASS])
            if saved["offset"] or is_sharded(parameter):
                offset = Shard.of(parameter).offset if is_sharded(parameter) else None
                _require_same_region(f"{key}.{name}", saved, local(parameter).shape, offset)


def _require_same_region(key: str, saved: Flattened, shape: Any, offset: Any) -> None:
    if (saved["shape"], saved["offset"]) == (tuple(shape), offset):
        return
    if offset or saved["offset"]:
        raise CheckpointError(
            f"`{key}` is a {saved[CLASS]}, which cannot be sharded anew: resume on as many workers as before"
        )
    raise CheckpointError(f"`{key}` was saved with shape {saved['shape']} and now has {tuple(shape)}")


def _form(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


@torch.no_grad()
def copy_into(live: torch.Tensor, saved: Any) -> None:
    """Bit for bit. A wrapper's own `copy_` may be missing, leave parts out, or quantize again."""
    if not is_flattened(saved):
        live.copy_(saved.values if isinstance(saved, Shard) else saved)
        return
    wrapper = local(live)
    present = inner_tensors(wrapper)
    for name in present.keys() | saved["tensors"].keys():
        if name in present and name in saved["tensors"]:
            copy_into(present[name], saved["tensors"][name])
        else:  # optional, such as a scale that is computed after each step
            value = saved["tensors"].get(name)
            setattr(wrapper, name, None if value is None else value.to(wrapper.device, copy=True))
