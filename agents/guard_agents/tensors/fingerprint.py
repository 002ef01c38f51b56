"""A cheap digest of a tensor's bits, computed where the tensor lives and equal on every device.

A tensor is read twice and never copied, in at most six kernels up to a terabyte. Files hold another digest,
`stored_fingerprint`, which shares the public parts of this module and so fixes their values.
"""

import functools
import hashlib
import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from guard_agents.tensors.subclasses import leaves

CHAIN_FACTOR = 1_000_003

_COLUMNS = 1021
"""A prime, so that the columns do not line up with those of the tensor."""
_WORD = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def fingerprints(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return a signed 64-bit integer for each tensor, with one read from each device.

    It catches accidents, not forgery.
    """
    summaries = [
        [summary for leaf in leaves(tensor) for summary in _summaries(words_of(leaf.detach()))]
        for tensor in tensors
    ]
    digests = iter(_digests(list(itertools.chain.from_iterable(summaries))))
    return [functools.reduce(chain, itertools.islice(digests, len(own)), 0) for own in summaries]


def device_digests(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few integers that change when any bit of a tensor with elements does, with no wait."""
    return _weighted_sums(list(_summaries(words_of(tensor))))


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's bits as a flat tensor of integers, with no copy if it is contiguous."""
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    return flat.view(_WORD[min(flat.element_size(), 4)])


def chain(total: int, digest: int) -> int:
    """Add one more digest to a total, so that their order matters. It wraps around as an int64 does."""
    return (total * CHAIN_FACTOR + digest + 2**63) % 2**64 - 2**63


def odd_weights(count: int, device: torch.device) -> torch.Tensor:
    """Return fixed random numbers. They are odd, so that no single change cancels in a weighted sum."""
    stream = hashlib.shake_128(b"training-guard fingerprint 1").digest(8 * count)
    weights = [number | 1 for (number,) in struct.iter_unpack("<q", stream)]
    return torch.tensor(weights, device=device)


def _summaries(words: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield short vectors in which a flipped bit and a moved value both show: sums of columns and of rows."""
    while len(words) > _COLUMNS:
        rows, left_over = divmod(len(words), _COLUMNS)
        grid = words[: rows * _COLUMNS].view(rows, _COLUMNS)
        if left_over:
            yield words[-left_over:]
        # The sums wrap around in the words' own type. For a wider one, torch would first copy the tensor.
        yield grid.sum(0, dtype=words.dtype)
        words = grid.sum(1, dtype=words.dtype)
    if len(words):
        yield words


def _digests(summaries: list[torch.Tensor]) -> list[int]:
    """Return a weighted sum of each, in a few kernels for all that have one device and type."""
    places: dict[torch.device, dict[torch.dtype, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, summary in enumerate(summaries):
        places[summary.device][summary.dtype].append(place)
    digests: dict[int, int] = {}
    for by_type in places.values():
        sums = [_weighted_sums([summaries[place] for place in group]) for group in by_type.values()]
        in_order = itertools.chain.from_iterable(by_type.values())
        digests.update(zip(in_order, torch.cat(sums).tolist(), strict=True))
    return [digests[place] for place in range(len(summaries))]


def _weighted_sums(summaries: list[torch.Tensor]) -> torch.Tensor:
    """Running sums wrap around, so their differences are exact."""
    device = summaries[0].device
    lengths = [len(summary) for summary in summaries]
    terms = torch.cat([_weights(device)[:length] for length in lengths])
    running = terms.mul_(torch.cat(summaries)).cumsum_(0)
    last_places = torch.tensor([end - 1 for end in itertools.accumulate(lengths)], device="cpu")
    totals = running[last_places.to(device, non_blocking=device.type == "cuda")]
    return totals.diff(prepend=totals.new_zeros(1))


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return odd_weights(_COLUMNS, device)
