"""Reads a few elements of each tensor, which shows writes that no version counter sees."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import torch

from guard_agents.tensors.norms import plain_values

SPOTS = 128
"""How many elements are read of each tensor. A smaller tensor is read whole."""

_MOST_BYTES_HELD = 2**26
"""Kept views delay the freeing of a tensor that the script replaces, until the next sample."""
_PLAIN_CLASSES = frozenset({torch.Tensor, torch.nn.Parameter})
_kind_of = attrgetter("__class__", "layout", "dtype", "device")
_place_of = itemgetter(2, 3)
_shape_of = attrgetter("shape")

_Spacing = tuple[tuple[int], tuple[int]]


class _Spacings(NamedTuple):
    """Of the views of several tensors."""

    shapes: list[tuple[int]]
    strides: list[tuple[int]]
    sizes: list[int]


class _Views(NamedTuple):
    """The spots of several tensors."""

    runs: list[list[torch.Tensor]]
    """Neighbours that have one type and device are gathered by one kernel."""
    sizes: list[int]


class _Whereabouts(NamedTuple):
    """Where several tensors lie."""

    addresses: list[int]
    shapes: list[torch.Size]


def spot_sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return evenly spaced elements of all the tensors, as one fp32 vector on the first one's device.

    The same elements are read on every call, and the host does not wait for the device. No view outlives the
    call, since it would keep memory alive that the script may want to free.
    """
    if not tensors:
        return torch.zeros(0, device="cpu")
    return _gather(_views_of(tensors))


class SpotReader:
    """Samples the same tensors again and again, and keeps its views of them where that costs little memory.

    Making the views takes as long as reading them. On an accelerator the host has that time to spare.
    """

    def __init__(self) -> None:
        self._whereabouts: _Whereabouts | None = None
        self._kept: _Views | None = None
        self._is_too_large = False

    def read(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
        """Return their `spot_sample`, and how many of its elements come from each tensor."""
        if not tensors:
            return spot_sample(tensors), []
        whereabouts = _whereabouts_of(tensors)
        if whereabouts is None or whereabouts != self._whereabouts:
            self._whereabouts = whereabouts
            self._kept = None
            self._is_too_large = False
        elif self._kept is None and not self._is_too_large:
            held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
            self._is_too_large = held > _MOST_BYTES_HELD
            if not self._is_too_large:
                # A view of a parameter itself would keep `torch.utils.swap_tensors` from taking it.
                self._kept = _views_of([tensor.detach() for tensor in tensors])
        # The script may have freed the memory under the views, and a new tensor have got its address.
        if self._kept and whereabouts and _addresses_of(chain(*self._kept.runs)) != whereabouts.addresses:
            self._kept = None
        views = self._kept or _views_of(tensors)
        return _gather(views), views.sizes


def _whereabouts_of(tensors: Sequence[torch.Tensor]) -> _Whereabouts | None:
    """Return what changes when a view of them goes stale, or None unless they are plain ones on a CPU."""
    if not (tensors[0].is_cpu and _PLAIN_CLASSES.issuperset(map(type, tensors))):
        return None
    try:
        return _Whereabouts(_addresses_of(tensors), list(map(_shape_of, tensors)))
    except RuntimeError:  # a sparse one has no address
        return None


def _addresses_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


def _views_of(tensors: Sequence[torch.Tensor]) -> _Views:
    # This may run twice for every update, so all that can be is left to `map` and to the cache.
    with torch.no_grad():
        kinds = list(map(_kind_of, tensors))
        if not all(map(_is_plain, set(kinds))):
            tensors = list(map(plain_values, tensors))
            kinds = list(map(_kind_of, tensors))
        is_contiguous = all(map(torch.Tensor.is_contiguous, tensors))
        strides = None if is_contiguous else tuple(map(torch.Tensor.stride, tensors))
        spacings = _spacings(tuple(map(_shape_of, tensors)), strides)
        # Short vectors go through `as_strided` too, since it refuses freed memory, which `cat` would read.
        views = list(map(torch.Tensor.as_strided, tensors, spacings.shapes, spacings.strides))
    places = list(map(_place_of, kinds))
    if places.count(places[0]) == len(places):
        return _Views([views], spacings.sizes)
    runs = groupby(zip(places, views, strict=True), key=itemgetter(0))
    return _Views([[view for _, view in run] for _, run in runs], spacings.sizes)


def _gather(views: _Views) -> torch.Tensor:
    with torch.no_grad():
        parts = [torch.cat(run).float() for run in views.runs]
    if len(parts) == 1:
        return parts[0]
    # Offloaded state goes to the device, which needs no wait.
    return torch.cat([part.to(parts[0].device, non_blocking=part.is_cpu) for part in parts])


def _is_plain(kind: tuple[type, torch.layout, torch.dtype, torch.device]) -> bool:
    python_class, layout, dtype, _ = kind
    return python_class in _PLAIN_CLASSES and layout is torch.strided and not dtype.is_complex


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
