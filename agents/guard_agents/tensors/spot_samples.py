"""Reads a few elements of each tensor, which shows writes that no version counter sees."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from guard_agents.tensors.norms import plain_values
from guard_agents.torch_internals.tensors import PLAIN_CLASSES

SPOTS = 128
"""How many elements are read of each tensor. A smaller tensor is read whole."""

_MOST_BYTES_HELD = 2**26
"""Kept views delay the freeing of a tensor that the script replaces, until the next sample."""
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
    element_counts: list[int]


class _KeptViews:
    """Views of tensors on a CPU, which are read many times."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # A view of a parameter itself would keep `torch.utils.swap_tensors` from taking it.
        self._views = _views_of([tensor.detach() for tensor in tensors])
        self._all = [view for run in self._views.runs for view in run]
        self._addresses = _addresses_of(tensors)
        self._arrays = _as_arrays(self._all) if any(self._views.sizes) else None

    @property
    def are_in_place(self) -> bool:
        """The script may have freed the memory under them, and a new tensor have got its address."""
        return _addresses_of(self._all) == self._addresses

    def read(self) -> tuple[torch.Tensor, list[int]]:
        if self._arrays is None:
            return _gather(self._views), self._views.sizes
        # NumPy gathers short strided vectors in a third of torch's time.
        return torch.frombuffer(np.concatenate(self._arrays), dtype=torch.float32), self._views.sizes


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
        self._kept: _KeptViews | None = None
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
                self._kept = _KeptViews(tensors)
        if self._kept is not None and self._kept.are_in_place:
            return self._kept.read()
        self._kept = None
        views = _views_of(tensors)
        return _gather(views), views.sizes


def _whereabouts_of(tensors: Sequence[torch.Tensor]) -> _Whereabouts | None:
    """Return what changes when a view of them goes stale, or None unless they are plain ones on a CPU."""
    if not (tensors[0].is_cpu and PLAIN_CLASSES.issuperset(map(type, tensors))):
        return None
    try:
        return _Whereabouts(_addresses_of(tensors), list(map(torch.Tensor.numel, tensors)))
    except RuntimeError:  # a sparse one has no address
        return None


def _addresses_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


def _as_arrays(views: list[torch.Tensor]) -> list[NDArray[Any]] | None:
    """Return arrays that share the memory of these views, or None unless all are plain fp32."""
    if any(view.dtype is not torch.float32 or view.is_neg() for view in views):
        return None
    try:
        # `Tensor.numpy` would forbid the script to resize these tensors, for good.
        return [np.from_dlpack(view) for view in views]
    except (BufferError, RuntimeError, TypeError):  # a mode or a transform of the script's is in the way
        return None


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
    return python_class in PLAIN_CLASSES and layout is torch.strided and not dtype.is_complex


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
