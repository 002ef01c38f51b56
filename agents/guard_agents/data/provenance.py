"""Proves that the rows of a batch are its samples, in the order in which the sampler drew them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch


class Provenance(NamedTuple):
    """Where a batch came from."""

    indices: Sequence[Any] = ()
    is_stacked: bool = False
    """By torch's own collate function, which keeps the order and puts the samples first."""
    samples: Sequence[Any] | None = None
    """What another collate function was given."""

    def indices_of_rows(self, batch: Any) -> Sequence[Any]:
        """Return the dataset index of each row, or none if that is unproven. It reads the whole batch."""
        if self.is_stacked:
            return self.indices
        if self.samples is None or len(self.samples) != len(self.indices):
            return ()
        wanted = _columns(self.samples)
        found = [column for rows in _row_sets(batch, len(self.samples)) for column in _columns(rows)]
        is_proven = bool(wanted) and all(any(_holds(rows, each) for rows in found) for each in wanted)
        return self.indices if is_proven else ()


UNKNOWN = Provenance()


def _columns(items: Sequence[Any]) -> list[tuple[torch.Tensor, ...]]:
    """Return each numeric field across the items."""
    leaves = [list(_numbers_in(item)) for item in items]
    if len(set(map(len, leaves))) != 1:
        return []
    return list(zip(*leaves, strict=True))


def _numbers_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if _is_dense(value):
            yield value.detach().cpu()
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield torch.from_numpy(value.astype(np.float64))
    elif isinstance(value, Real) or (isinstance(value, list) and all(isinstance(x, Real) for x in value)):
        yield torch.from_numpy(np.array(value, np.float64))
    else:
        for part in _parts_of(value):
            yield from _numbers_in(part)


def _row_sets(value: Any, count: int) -> Iterator[Sequence[Any]]:
    """Yield each part of a batch that has one item for each sample."""
    if isinstance(value, torch.Tensor):
        if _is_dense(value) and value.dim() and len(value) == count:
            yield value.unbind()
        return
    has_items = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if has_items and len(value) == count:
        yield list(value)
    for part in _parts_of(value):
        yield from _row_sets(part, count)


def _parts_of(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return ()


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _holds(rows: Sequence[torch.Tensor], samples: Sequence[torch.Tensor]) -> bool:
    return all(map(_is_padded, rows, samples))


def _is_padded(row: torch.Tensor, sample: torch.Tensor) -> bool:
    """Return whether the row is the sample, perhaps with padding after it or before it."""
    if row.dim() != sample.dim():
        return row.numel() == sample.numel() and _are_equal(row.flatten(), sample.flatten())
    if any(room < size for room, size in zip(row.shape, sample.shape, strict=True)):
        return False
    start = tuple(slice(size) for size in sample.shape)
    end = tuple(slice(room - size, room) for room, size in zip(row.shape, sample.shape, strict=True))
    return _are_equal(row[start], sample) or _are_equal(row[end], sample)


def _are_equal(row: torch.Tensor, sample: torch.Tensor) -> bool:
    cast = sample.to(row.dtype)
    return bool(((row == cast) | (row.isnan() & cast.isnan())).all())
