"""Builds any region of a tensor from the chunks in which it was stored."""

import math
from collections.abc import Callable, Collection

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.manifest import Region


def assemble(
    key: str,
    wanted: Region,
    dtype: torch.dtype,
    stored: Collection[Region],
    load: Callable[[Region], torch.Tensor],
) -> torch.Tensor:
    if wanted in stored:
        return load(wanted)
    overlaps = require_complete(key, wanted, stored)
    result = torch.zeros(wanted.shape, dtype=dtype, device="cpu")
    for chunk, common in overlaps.items():
        result[_within(common, wanted)] = load(chunk)[_within(common, chunk)]
    return result


def require_complete(key: str, wanted: Region, stored: Collection[Region]) -> dict[Region, Region]:
    """The part of `wanted` that each chunk supplies."""
    overlaps = {chunk: common for chunk in stored if (common := _overlap(chunk, wanted)) is not None}
    if sum(math.prod(common.shape) for common in overlaps.values()) != math.prod(wanted.shape):
        raise CheckpointError(f"{key} is incomplete: its shards do not add up to the tensor")
    return overlaps


def _overlap(a: Region, b: Region) -> Region | None:
    starts = tuple(map(max, a.offset, b.offset))
    ends = map(min, _ends(a), _ends(b))
    shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return Region(offset=starts, shape=shape) if all(size > 0 for size in shape) else None


def _ends(region: Region) -> list[int]:
    return [start + size for start, size in zip(region.offset, region.shape, strict=True)]


def _within(part: Region, whole: Region) -> tuple[slice, ...]:
    spans = zip(part.offset, _ends(part), whole.offset, strict=True)
    return tuple(slice(start - origin, end - origin) for start, end, origin in spans)
