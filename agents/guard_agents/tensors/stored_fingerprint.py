"""The digest of a tensor that checkpoints and reproductions store. Its values must never change."""

import functools

import torch

from guard_agents.tensors.fingerprint import CHAIN_FACTOR, chain, odd_weights, words_of
from guard_agents.tensors.subclasses import leaves

_COLUMNS = 1021
_ROWS_AT_ONCE = 1024


def stored_fingerprint(tensor: torch.Tensor) -> int:
    """Return a signed 64-bit integer. It is computed where the tensor lives, a few megabytes at a time."""
    return functools.reduce(chain, (_digest(words_of(leaf.detach())) for leaf in leaves(tensor)), 0)


def _digest(words: torch.Tensor) -> int:
    """Return weighted sums of rows and of columns, so that a flipped bit and a moved value both show."""
    total = words.new_zeros((), dtype=torch.int64)
    # Words are widened in reused memory, since mapping fresh pages would take longer than the sums.
    scratch = words.new_empty(min(_whole_rows(len(words)), _COLUMNS * _ROWS_AT_ONCE), dtype=torch.int64)
    for chunk in words.split(_COLUMNS * _ROWS_AT_ONCE):
        sums = chunk.long() if len(chunk) <= _COLUMNS else _column_and_row_sums(chunk, scratch)
        total = total * CHAIN_FACTOR + (sums * _weights(words.device)[: len(sums)]).sum()
    return int(total)


def _column_and_row_sums(words: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
    padded = scratch[: _whole_rows(len(words))]
    padded[: len(words)] = words
    padded[len(words) :] = 0
    grid = padded.view(-1, _COLUMNS)
    return torch.cat([grid.sum(0), grid.sum(1)])


def _whole_rows(count: int) -> int:
    return count + -count % _COLUMNS


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return odd_weights(_COLUMNS + _ROWS_AT_ONCE, device)
