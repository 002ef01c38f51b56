"""Puts tensors together from the flat slices into which ZeRO cuts them. Nothing is read until one is."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from guard.errors import CheckpointError
from guard_agents.loading.formats.source import LazyTensor

Shapes = Mapping[str, Sequence[int]]


class Piece(NamedTuple):
    flat: LazyTensor
    start: int
    end: int


def cut_as_one(
    partitions: list[LazyTensor], shapes: Shapes, paddings: Sequence[int]
) -> dict[str, LazyTensor]:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank one slice of the whole."""
    starts = [0, *itertools.accumulate(partition.numel for partition in partitions)]
    tensors, start = {}, 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        end = start + math.prod(shape)
        ranks = range(
            bisect.bisect_right(starts, start) - 1, min(bisect.bisect_left(starts, end), len(partitions))
        )
        pieces = [
            Piece(partitions[r], max(start, starts[r]) - starts[r], min(end, starts[r + 1]) - starts[r])
            for r in ranks
        ]
        tensors[name], start = _joined(name, shape, partitions[0].dtype, pieces), end + padding
    return tensors


def cut_each(partitions: list[LazyTensor], shapes: Shapes) -> dict[str, LazyTensor]:
    """Stage 3 gives each rank an equal, padded slice of every parameter, and lays those end to end."""
    tensors, start = {}, 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        share = -(-size // len(partitions))
        pieces = [
            Piece(flat, start, min(flat.numel, start + min(share, size - rank * share)))
            for rank, flat in enumerate(partitions)
        ]
        tensors[name], start = _joined(name, shape, partitions[0].dtype, pieces), start + share
    if wrong := [flat.numel for flat in partitions if flat.numel != start]:
        raise CheckpointError(
            f"its files are not of one checkpoint: a rank holds {wrong[0]} values, where {start} belong"
        )
    return tensors


def _joined(name: str, shape: Sequence[int], dtype: torch.dtype, pieces: list[Piece]) -> LazyTensor:
    pieces = [piece for piece in pieces if piece.end > piece.start]
    if sum(piece.end - piece.start for piece in pieces) != math.prod(shape):
        raise CheckpointError(f"its files are not of one checkpoint: values of {name} are missing from them")

    def stream() -> Iterator[torch.Tensor]:
        return (piece.flat.slice(piece.start, piece.end) for piece in pieces)

    def read() -> torch.Tensor:
        return torch.cat([torch.empty(0, dtype=dtype, device="cpu"), *stream()]).view(tuple(shape))

    return LazyTensor(dtype, tuple(shape), read, stream)
