"""Reads a few elements of each tensor, which shows writes that no version counter sees."""

import functools
import math
from collections.abc import Sequence

import torch

from guard_agents.tensors.norms import plain_values

SPOTS = 128
"""How many elements are read of each tensor. A smaller tensor is read whole."""

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)


@torch.no_grad()
def spot_sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return evenly spaced elements of all the tensors, as one fp32 vector on the first one's device.

    The same elements are read on every call, and the host does not wait for the device. No view outlives the
    call, since it would keep memory alive that the script may want to free.
    """
    views = [_spots_of(tensor) for tensor in tensors]
    if not views:
        return torch.zeros(0, device="cpu")
    dtype, device = torch.float32, views[0].device
    alike = [
        view if view.dtype is dtype and view.device == device else view.to(device, dtype) for view in views
    ]
    return torch.cat(alike)


def spot_count(tensors: Sequence[torch.Tensor]) -> int:
    """Return how many elements of a sample come from these tensors."""
    return sum(len(_spots_of(tensor.detach())) for tensor in tensors)


def _spots_of(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in _PLAIN_CLASSES or tensor.layout is not torch.strided or tensor.is_complex():
        tensor = plain_values(tensor)
    count, stride = _spacing(tensor.shape, tensor.stride())
    return tensor.as_strided(count, stride)


@functools.lru_cache(maxsize=4096)
def _spacing(shape: torch.Size, strides: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """Return the size and the stride of the view, whose spots fall into different rows and columns."""
    elements = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride or not size)
    if elements <= SPOTS:
        return (elements,), (1,)
    stride = elements // SPOTS
    while math.gcd(stride, elements) != 1:
        stride += 1
    return ((elements - 1) // stride + 1,), (stride,)
