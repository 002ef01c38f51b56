"""Fused reductions over many tensors, which stay on the device until the caller reads them."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

import torch

from guard_agents.tensors.shards import local
from guard_agents.torch_internals.serialization import coo_parts
from guard_agents.torch_internals.tensors import foreach_norm

HALF_TYPES = (torch.float16, torch.bfloat16)
_FUSED_TYPES = (torch.float32, torch.float64, *HALF_TYPES)
_kind_of = attrgetter("__class__", "layout", "dtype", "device")


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that this rank holds, as a dense real tensor."""
    tensor = local(tensor)
    if tensor.is_sparse:
        tensor = coo_parts(tensor)[1]
    elif tensor.layout is not torch.strided:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def can_be_non_finite(tensor: torch.Tensor) -> bool:
    return (tensor.dtype in _FUSED_TYPES or tensor.is_complex()) and not tensor.is_meta


@torch.no_grad()
def norms(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each tensor's 2-norm in fp32. A finite tensor's can overflow: confirm with `is_finite`."""
    if not tensors:
        return torch.zeros(0, device=device)
    kinds = list(map(_kind_of, tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return _norms_of_one_kind(tensors, device)
    groups: dict[object, list[int]] = {}
    for place, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(place)
    results = [_norms_of_one_kind([tensors[place] for place in places], device) for places in groups.values()]
    order = [place for places in groups.values() for place in places]
    inverse = torch.tensor(sorted(range(len(order)), key=order.__getitem__), device="cpu")
    return torch.cat(results)[inverse.to(device, non_blocking=True)]


def _norms_of_one_kind(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    first = tensors[0]
    if plain_values(first) is not first:
        tensors = [plain_values(tensor) for tensor in tensors]
    wide = torch.float32 if tensors[0].dtype in HALF_TYPES else None
    return torch.stack(tuple(foreach_norm(tensors, wide))).to(device, torch.float32)


def extremes(tensor: torch.Tensor) -> tuple[float, float]:
    """The least and the greatest value, both NaN if any is. It takes one pass, and cannot overflow."""
    values = plain_values(tensor).detach()
    if not values.numel():
        return 0.0, 0.0
    least, greatest = torch.aminmax(values)
    return least.item(), greatest.item()


def is_finite(tensor: torch.Tensor) -> bool:
    return not can_be_non_finite(tensor) or all(map(math.isfinite, extremes(tensor)))


def total_norm(tensors: Iterable[torch.Tensor], each: Sequence[float]) -> float:
    """Of all the tensors together, given each one's norm. Finite if their values are."""
    total = math.hypot(*each)
    if not math.isinf(total):
        return total
    return math.hypot(
        *(
            norm if math.isfinite(norm) else float(plain_values(tensor).detach().cpu().double().norm())
            for tensor, norm in zip(tensors, each, strict=True)
        )
    )
