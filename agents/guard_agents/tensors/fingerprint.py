"""A cheap digest of a tensor's bits, computed where the tensor lives and equal on every device."""

from collections.abc import Iterable

import torch

from guard_agents.tensors.shards import local

_COLUMNS = 1021
_ROWS_AT_ONCE = 1024
_WORD = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def fingerprints(tensors: Iterable[torch.Tensor]) -> list[int]:
    """One integer per tensor, with one host read. It catches accidents, not forgery."""
    digests = [_digest(local(tensor).detach()) for tensor in tensors]
    if not digests:
        return []
    return torch.stack([digest.to(digests[0].device) for digest in digests]).tolist()


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    """Weighted sums of rows and of columns, so that a flipped bit and a moved value both show."""
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    total = torch.zeros((), dtype=torch.int64, device=dense.device)
    if dense.numel() == 0:
        return total
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    words = flat.view(_WORD[min(flat.element_size(), 4)])
    for chunk in words.split(_COLUMNS * _ROWS_AT_ONCE):
        wide = chunk.long()
        if len(wide) > _COLUMNS:
            grid = torch.nn.functional.pad(wide, (0, -len(wide) % _COLUMNS)).view(-1, _COLUMNS)
            wide = torch.cat([grid.sum(0), grid.sum(1)])
        places = torch.arange(1, len(wide) + 1, device=wide.device)
        total = total * 1_000_003 + (wide * (places * places * 2_654_435_761 * 2 + 1)).sum()
    return total
