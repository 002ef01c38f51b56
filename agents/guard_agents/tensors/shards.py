"""Treats a sharded tensor as the part of it that this rank holds."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Shard:
    """This rank's part of a DTensor, as a plain tensor that needs no device mesh."""

    values: torch.Tensor
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Shard":
        (chunk,) = tensor.__create_chunk_list__()
        return cls(local(tensor), tuple(chunk.offsets), tuple(tensor.shape))


def as_shard(leaf: torch.Tensor | Shard) -> torch.Tensor | Shard:
    """A DTensor's part on this rank; anything else as it is."""
    return Shard.of(leaf) if isinstance(leaf, torch.Tensor) and is_sharded(leaf) else leaf


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds, sharing their memory."""
    return getattr(tensor, "_local_tensor", tensor)
