"""A digest of every bit of a model that is quick enough to take before each step."""

from collections.abc import Callable, Iterable

import torch

from guard_agents.comm.waits import Waiter
from guard_agents.tensors.fingerprint import device_digests
from guard_agents.tensors.norms import plain_values
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.tensors.subclasses import leaves
from guard_agents.torch_internals.tensors import PLAIN_CLASSES

_WORD = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@torch.no_grad()
def quick_digest(tensors: Iterable[torch.Tensor]) -> Callable[[], list[int]]:
    """Queue a digest that changes when any element does, however it was written to. Returns its reader.

    Each tensor is read where it lives. The sums of its rows show a write to any element and a move of
    rows. A few single elements show a move within the rows, as when a queue is rolled.
    """
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        for leaf in (tensor,) if type(tensor) in PLAIN_CLASSES else leaves(tensor):
            values = plain_values(leaf)
            if values.numel() and not values.is_meta:
                by_device.setdefault(values.device, []).append(values)
    fetches = []
    for group in by_device.values():
        of_bits = []
        of_numbers = []
        for values in _with_scalars_stacked(group):
            # As integers the bits never round, so no change is too small. But two flipped signs cancel there.
            of_bits.append(_row_sums(_words(values)))
            if values.is_floating_point() and values.element_size() > 1:
                of_numbers.append(_row_sums(values))  # at once, while the tensor is in the cache
        summaries = [torch.cat(sums) for sums in (of_bits, of_numbers) if sums]
        summaries.append(spot_sample([values for values in group if values.dim()] or group))
        fetches.append(Waiter().fetch(torch.cat(list(map(device_digests, summaries)))))
    return lambda: [number for fetch in fetches for number in fetch.result().tolist()]


def _with_scalars_stacked(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """An optimizer has a count for each weight. Those of one type become the rows of one tensor."""
    scalars: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        if not tensor.dim():
            scalars.setdefault(tensor.dtype, []).append(tensor)
    columns = [torch.stack(alike).unsqueeze(1) for alike in scalars.values()]
    return [tensor for tensor in tensors if tensor.dim()] + columns


def _words(values: torch.Tensor) -> torch.Tensor:
    return values.view(_WORD[values.element_size()])


def _row_sums(values: torch.Tensor) -> torch.Tensor:
    """Sum in the tensor's own type, since a wider one would take a copy of it."""
    if values.dim() < 2:
        return values.sum(dtype=values.dtype).reshape(1)
    return values.sum(tuple(range(1, values.dim())), dtype=values.dtype)
