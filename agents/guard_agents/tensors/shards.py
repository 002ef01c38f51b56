"""Treats a sharded tensor as the part of it that this rank holds."""

from dataclasses import dataclass
from typing import Any

import torch

from guard_agents.torch_internals.tensors import is_sharded, local, shard_offset

__all__ = ["Shard", "as_shard", "as_terms", "is_sharded", "local", "pending_reductions"]


@dataclass(frozen=True)
class Shard:
    """This rank's part of a DTensor, as a plain tensor that needs no device mesh."""

    values: torch.Tensor
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Shard":
        return cls(local(tensor), shard_offset(tensor), tuple(tensor.shape))


def as_shard(leaf: torch.Tensor | Shard) -> torch.Tensor | Shard:
    """A DTensor's part on this rank; anything else as it is."""
    return Shard.of(leaf) if isinstance(leaf, torch.Tensor) and is_sharded(leaf) else leaf


def pending_reductions(value: Any) -> list[list[Any]]:
    """The mesh dimensions along which a DTensor's parts are terms of it, each with its operation."""
    placements = value.placements if isinstance(value, torch.Tensor) and is_sharded(value) else ()  # type: ignore[attr-defined]
    return [[dim, each.reduce_op] for dim, each in enumerate(placements) if each.is_partial()]


def as_terms(tensor: Any, reductions: list[list[Any]]) -> Any:
    """The same local values, as a DTensor that has these reductions pending."""
    from torch.distributed.tensor import Partial

    placements = list(tensor.placements)
    for dim, operation in reductions:
        placements[dim] = Partial(operation)
    mesh = tensor.device_mesh
    return type(tensor).from_local(
        local(tensor), mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


def address_of(tensor: torch.Tensor) -> int:
    """Return where this rank's values lie in memory."""
    try:
        return local(tensor).data_ptr()
    except RuntimeError:  # it has no memory of its own, as a sparse one or a compiler's
        return 0
