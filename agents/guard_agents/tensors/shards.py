"""Treats a sharded tensor as the part of it that this rank holds."""

from dataclasses import dataclass
from typing import Any

import torch

from guard_agents.torch_internals.tensors import is_sharded, local, shard_offset

__all__ = ["Shard", "as_shard", "is_sharded", "local"]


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
