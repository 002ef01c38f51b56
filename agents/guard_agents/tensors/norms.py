"""Fused reductions over many tensors, which stay on the device until the caller reads them."""

import math
from collections.abc import Iterable, Sequence

import torch

from guard_agents.tensors.shards import local

HALF_TYPES = (torch.float16, torch.bfloat16)
_FUSED_TYPES = (torch.float32, torch.float64, *HALF_TYPES)


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that this rank holds, as a dense real tensor."""
    tensor = local(tensor)
    if tensor.is_sparse:
        tensor = tensor._values()
    elif tensor.layout is not torch.strided:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def can_be_non_finite(tensor: torch.Tensor) -> bool:
    return (tensor.dtype in _FUSED_TYPES or tensor.is_complex()) and not tensor.is_meta


@torch.no_grad()
def norms(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each tensor's 2-norm in fp32. A finite tensor's can overflow: confirm with `is_finite`."""
    if not tensors:
        return torch.zeros(0, device=device)
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[torch.Tensor]]] = {}
    for place, tensor in enumerate(tensors):
        if (
            type(tensor) not in _PLAIN
            or tensor.layout is not torch.strided
            or tensor.dtype not in _FUSED_TYPES
        ):
            tensor = plain_values(tensor)
        places, members = groups.setdefault((tensor.device, tensor.dtype), ([], []))
        places.append(place)
        members.append(tensor)
    results = [_stacked_norms(members).to(device, torch.float32) for _, members in groups.values()]
    if len(results) == 1:
        return results[0]
    order = [place for places, _ in groups.values() for place in places]
    inverse = torch.tensor(sorted(range(len(order)), key=order.__getitem__))
    return torch.cat(results)[inverse.to(device, non_blocking=True)]


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _stacked_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    wide = torch.float32 if tensors[0].dtype in HALF_TYPES else None
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=wide))


def is_finite(tensor: torch.Tensor) -> bool:
    return not can_be_non_finite(tensor) or bool(plain_values(tensor).isfinite().all())


def holds_only_minus_inf(tensor: torch.Tensor) -> bool:
    """Besides finite values. That is what a mask looks like."""
    values = plain_values(tensor)
    return not bool((values.isnan() | values.isposinf()).any())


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
