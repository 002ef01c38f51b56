"""Version counters, fused list operations, and the insides of sharded and sparse tensors."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

PLAIN_CLASSES = frozenset({torch.Tensor, torch.nn.Parameter})
"""Nearly all tensors are of these. What runs for each tensor in each step asks for them first."""
_version_of = attrgetter("_version")


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each grows when its tensor is written to in place."""
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:  # tensors made in inference mode count no versions
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def foreach_norm(tensors: list[torch.Tensor], dtype: torch.dtype | None) -> Sequence[torch.Tensor]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def foreach_scale(tensors: list[torch.Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, a class that takes a second to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds, sharing their memory."""
    return getattr(tensor, "_local_tensor", tensor)


def shard_offset(sharded: Any) -> tuple[int, ...]:
    (chunk,) = sharded.__create_chunk_list__()
    return tuple(chunk.offsets)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of."""
    return tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_values(tensor: torch.Tensor) -> bool:
    """Tell a real tensor from a lazy layer's placeholder, and from a meta or fake one."""
    if type(tensor) in PLAIN_CLASSES:
        return not tensor.is_meta
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or isinstance(local(tensor), FakeTensor))
