"""A cheap checksum of a batch, which is the same in every process."""

import array
import contextlib
import zlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

_SPOTS = 64
_MOST_ITEMS = 16
_DEEPEST = 5


def digest(value: Any, running: int = 0, *, reads_devices: bool = False) -> int:
    """Return `running`, carried on over a few elements of each part of the value.

    Of a tensor on an accelerator only the shape counts, unless `reads_devices`, which makes the host wait.
    """
    parts: list[bytes] = []
    _collect(value, parts, _DEEPEST, reads_devices)
    return zlib.crc32(b"|".join(parts), running)


def _collect(value: Any, parts: list[bytes], depth: int, reads_devices: bool) -> None:
    if isinstance(value, torch.Tensor):
        parts.append(_of_tensor(value, reads_devices))
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        parts.append(_of_array(np.asarray(value)))
    elif isinstance(value, bytes):
        parts.append(value)
    elif isinstance(value, str | int | float):
        parts.append(ascii(value).encode())
    elif (integers := _of_integers(value)) is not None:
        parts.append(integers)
    elif depth:
        for item in islice(_items_of(value), _MOST_ITEMS):
            _collect(item, parts, depth - 1, reads_devices)


def _items_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return getattr(value, "__dict__", {}).values()


def _of_integers(value: Any) -> bytes | None:
    """A list of indices or of tokens counts whole."""
    if isinstance(value, list) and value and type(value[0]) is int:
        with contextlib.suppress(TypeError, OverflowError):
            return array.array("q", value).tobytes()
    return None


def _of_tensor(tensor: torch.Tensor, reads_devices: bool) -> bytes:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return b""
    if tensor.is_cpu or reads_devices:
        values = tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor
        with contextlib.suppress(TypeError, NotImplementedError):  # NumPy lacks its type, or it has no data
            return _of_array(values.numpy(force=True))
    return repr(tuple(tensor.shape)).encode()


def _of_array(values: "np.ndarray[Any, Any]") -> bytes:
    return values.flat[:: values.size // _SPOTS | 1].tobytes()
