"""A cheap digest of a tensor's bits, computed where the tensor lives and equal on every device."""

import functools
import hashlib
import itertools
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
    small: dict[torch.device, dict[int, torch.Tensor]] = {}
    large: dict[int, torch.Tensor] = {}
    for place, tensor in enumerate(tensors):
        parts = [leaf.detach() for leaf in leaves(tensor)]
        if (
            len(parts) == 1
            and 0 < parts[0].numel() <= _COLUMNS
            and len(words := _words(parts[0])) <= _COLUMNS
        ):
            small.setdefault(words.device, {})[place] = words
        else:
            large[place] = functools.reduce(_chain, (_digest(part, scratch) for part in parts))
    places = [*large, *(place for group in small.values() for place in group)]
    digests = [each.reshape(1) for each in large.values()]
    digests += [_digests_of_small(list(group.values())) for group in small.values()]
    values = torch.cat([each.to(digests[0].device) for each in digests]).tolist() if digests else []
    return [value for _, value in sorted(zip(places, values, strict=True))]


def _digests_of_small(words: list[torch.Tensor]) -> torch.Tensor:
    """As `_digest` gives them, in a few kernels for all. Sums wrap around, so their differences are exact."""
    weights, ends = _weights(words[0].device), list(itertools.accumulate(map(len, words)))
    terms = torch.cat(words).long() * torch.cat([weights[: len(each)] for each in words])
    running = terms.cumsum(0)[torch.tensor(ends, device="cpu").to(terms.device) - 1]
    return running.diff(prepend=running.new_zeros(1))


def _words(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    return flat.view(_WORD[min(flat.element_size(), 4)])


def _chain(total: torch.Tensor, digest: torch.Tensor) -> torch.Tensor:
    return total * 1_000_003 + digest.to(total.device)


def _digest(tensor: torch.Tensor, scratch: dict[torch.device, torch.Tensor]) -> torch.Tensor:
    """Weighted sums of rows and of columns, so that a flipped bit and a moved value both show."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if tensor.numel() == 0:
        return total
    for chunk in _words(tensor).split(_COLUMNS * _ROWS_AT_ONCE):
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
