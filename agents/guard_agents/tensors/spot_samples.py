"""Reads a few elements of each tensor, which shows writes that no version counter sees."""

import functools
import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import torch

from guard_agents.tensors.norms import plain_values

SPOTS = 128
"""How many elements are read of each tensor. A smaller tensor is read whole."""

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_kind_of = attrgetter("__class__", "layout", "dtype", "device")
_place_of = itemgetter(2, 3)
_shape_of = attrgetter("shape")

_Spacing = tuple[tuple[int], tuple[int]]


class _Spacings(NamedTuple):
    """Of the views of several tensors."""

    shapes: list[tuple[int]]
    strides: list[tuple[int]]
    sizes: list[int]


def spot_sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return evenly spaced elements of all the tensors, as one fp32 vector on the first one's device.

    The same elements are read on every call, and the host does not wait for the device. No view outlives the
    call, since it would keep memory alive that the script may want to free.
    """
    return spots_and_sizes(tensors)[0]


def spots_and_sizes(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
    """Return the `spot_sample`, and how many of its elements come from each tensor."""
    if not tensors:
        return torch.zeros(0, device="cpu"), []
    # This runs twice for every update, so all that can be is left to `map` and to the cache.
    with torch.set_grad_enabled(False):
        views = tensors
        kinds = list(map(_kind_of, views))
        if not all(map(_is_plain, set(kinds))):
            views = list(map(plain_values, tensors))
            kinds = list(map(_kind_of, views))
        is_contiguous = all(map(torch.Tensor.is_contiguous, views))
        strides = None if is_contiguous else tuple(map(torch.Tensor.stride, views))
        spacings = _spacings(tuple(map(_shape_of, views)), strides)
        # Short vectors go through `as_strided` too, since it refuses freed memory, which `cat` would read.
        views = list(map(torch.Tensor.as_strided, views, spacings.shapes, spacings.strides))
        places = list(map(_place_of, kinds))
        if places.count(places[0]) == len(places):
            return torch.cat(views).float(), spacings.sizes
        # Neighbours mostly have one type, and one kernel then gathers them.
        runs = groupby(zip(places, views, strict=True), key=itemgetter(0))
        parts = [torch.cat([view for _, view in run]) for _, run in runs]
        return torch.cat([_beside(part, views[0]) for part in parts]), spacings.sizes


def _is_plain(kind: tuple[type, torch.layout, torch.dtype, torch.device]) -> bool:
    python_class, layout, dtype, _ = kind
    return python_class in _PLAIN_CLASSES and layout is torch.strided and not dtype.is_complex


def _beside(part: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """Offloaded state goes to the device, which needs no wait."""
    return part.float().to(first.device, non_blocking=part.is_cpu)


def spot_count(tensors: Sequence[torch.Tensor]) -> int:
    """Return how many elements of a sample come from these tensors."""
    plain = [plain_values(tensor.detach()) for tensor in tensors]
    return sum(_spacing(tensor.shape, tensor.stride())[0][0] for tensor in plain)


@functools.lru_cache(maxsize=64)
def _spacings(shapes: tuple[torch.Size, ...], strides: tuple[tuple[int, ...], ...] | None) -> _Spacings:
    """With no `strides`, all the tensors are contiguous."""
    strides = strides or tuple((1,) * len(shape) for shape in shapes)
    spacings = list(map(_spacing, shapes, strides))
    view_shapes = [shape for shape, _ in spacings]
    return _Spacings(view_shapes, [stride for _, stride in spacings], [size for (size,) in view_shapes])


@functools.lru_cache(maxsize=4096)
def _spacing(shape: torch.Size, strides: tuple[int, ...]) -> _Spacing:
    """Return the size and the stride of the view, whose spots fall into different rows and columns."""
    elements = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride or not size)
    if elements <= SPOTS:
        return (elements,), (1,)
    stride = elements // SPOTS
    while math.gcd(stride, elements) != 1:
        stride += 1
    return ((elements - 1) // stride + 1,), (stride,)
