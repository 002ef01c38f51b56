"""A cheap digest of a tensor's bits, computed where the tensor lives and equal on every device."""

import functools
import hashlib
import struct
from collections.abc import Iterable

import torch

from guard_agents.tensors.subclasses import leaves

_COLUMNS = 1021
_ROWS_AT_ONCE = 1024
_WORD = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def fingerprints(tensors: Iterable[torch.Tensor]) -> list[int]:
    """One integer per tensor, with one host read. It catches accidents, not forgery."""
    scratch: dict[torch.device, torch.Tensor] = {}
    digests = [
        functools.reduce(_chain, (_digest(leaf.detach(), scratch) for leaf in leaves(tensor)))
        for tensor in tensors
    ]
    if not digests:
        return []
    return torch.stack([digest.to(digests[0].device) for digest in digests]).tolist()


def _chain(total: torch.Tensor, digest: torch.Tensor) -> torch.Tensor:
    return total * 1_000_003 + digest.to(total.device)


def _digest(tensor: torch.Tensor, scratch: dict[torch.device, torch.Tensor]) -> torch.Tensor:
    """Weighted sums of rows and of columns, so that a flipped bit and a moved value both show."""
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    total = torch.zeros((), dtype=torch.int64, device=dense.device)
    if dense.numel() == 0:
        return total
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    words = flat.view(_WORD[min(flat.element_size(), 4)])
    for chunk in words.split(_COLUMNS * _ROWS_AT_ONCE):
        sums = chunk.long() if len(chunk) <= _COLUMNS else _column_and_row_sums(chunk, scratch)
        total = _chain(total, (sums * _weights(sums.device)[: len(sums)]).sum())
    return total


def _column_and_row_sums(words: torch.Tensor, scratch: dict[torch.device, torch.Tensor]) -> torch.Tensor:
    """Widened in reused memory: mapping fresh pages would take longer than the sums."""
    if words.device not in scratch:
        scratch[words.device] = words.new_empty(_COLUMNS * _ROWS_AT_ONCE, dtype=torch.int64)
    padded = scratch[words.device][: len(words) + -len(words) % _COLUMNS]
    padded[: len(words)], padded[len(words) :] = words, 0
    grid = padded.view(-1, _COLUMNS)
    return torch.cat([grid.sum(0), grid.sum(1)])


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Odd, so that no single change cancels. Checkpoints store fingerprints: these numbers are fixed."""
    stream = hashlib.shake_128(b"training-guard fingerprint 1").digest(8 * (_COLUMNS + _ROWS_AT_ONCE))
    weights = [number | 1 for (number,) in struct.iter_unpack("<q", stream)]
    return torch.tensor(weights, device=device)
