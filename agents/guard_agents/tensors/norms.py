"""Fused reductions over many tensors, which stay on the device until the caller reads them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch

from guard_agents.tensors.shards import is_sharded, local
from guard_agents.tensors.subclasses import is_wrapper, leaves
from guard_agents.torch_internals.serialization import coo_parts
from guard_agents.torch_internals.tensors import PLAIN_CLASSES, foreach_norm

HALF_TYPES = (torch.float16, torch.bfloat16)
_FUSED_TYPES = (torch.float32, torch.float64, *HALF_TYPES)
_FLOAT8_TYPES = frozenset(dtype for name, dtype in vars(torch).items() if name.startswith("float8_"))
_WIDENED_AT_ONCE = 1 << 22
_kind_of = attrgetter("__class__", "layout", "dtype", "device")


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that this rank holds, as a dense real tensor. Of a wrapper, its largest float tensor."""
    if type(tensor) not in PLAIN_CLASSES:
        tensor = max(leaves(tensor), key=lambda leaf: (can_be_non_finite(leaf), leaf.numel()))
    if tensor.is_sparse:
        tensor = coo_parts(tensor)[1]
    elif tensor.layout is not torch.strided:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def can_be_non_finite(tensor: torch.Tensor) -> bool:
    dtype = tensor.dtype
    return (dtype in _FUSED_TYPES or dtype.is_complex or dtype in _FLOAT8_TYPES) and not tensor.is_meta


def _float_blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """All that could be NaN in it, in types that have arithmetic. Of quantized values, that is the scales."""
    for leaf in leaves(tensor):
        values = plain_values(leaf).detach()
        if values.dtype in _FLOAT8_TYPES and values.numel():
            yield from (block.float() for block in values.reshape(-1).split(_WIDENED_AT_ONCE))
        elif values.numel() and (leaf is tensor or can_be_non_finite(leaf)):
            yield values


def norms(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each tensor's 2-norm in fp32. A finite tensor's can overflow: confirm with `is_finite`.

    That of a quantized tensor is taken over its scales, and only tells whether it is finite.
    """
    if not tensors:
        return torch.zeros(0, device=device)
    kinds = list(map(_kind_of, tensors))
    with torch.set_grad_enabled(False):  # `no_grad` makes three times the calls, and each update comes here
        if kinds.count(kinds[0]) == len(kinds):
            return _norms_of_one_kind(tensors, device)
        return _norms_by_kind(tensors, kinds, device)


def _norms_by_kind(tensors: list[torch.Tensor], kinds: list[Any], device: torch.device) -> torch.Tensor:
    groups: dict[object, list[int]] = {}
    for place, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(place)
    results = [_norms_of_one_kind([tensors[place] for place in places], device) for places in groups.values()]
    order = [place for places in groups.values() for place in places]
    inverse = torch.tensor(sorted(range(len(order)), key=order.__getitem__), device="cpu")
    return torch.cat(results)[inverse.to(device, non_blocking=True)]


def _norms_of_one_kind(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    first = tensors[0]
    if type(first) in PLAIN_CLASSES and first.dtype is torch.float32 and first.layout is torch.strided:
        return torch.stack(tuple(foreach_norm(tensors, None))).to(device)
    # The kind of a DTensor does not say what it holds.
    held = tensors if is_sharded(first) else [first]
    if first.dtype in _FLOAT8_TYPES or any(is_wrapper(local(tensor)) for tensor in held):
        return torch.stack([_norm_by_blocks(tensor, device) for tensor in tensors])
    if plain_values(first) is not first:
        tensors = [plain_values(tensor) for tensor in tensors]
    wide = torch.float32 if tensors[0].dtype is torch.float16 else None  # bf16 has the range already
    return torch.stack(tuple(foreach_norm(tensors, wide))).to(device, torch.float32)


def _norm_by_blocks(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    total = torch.zeros((), dtype=torch.float32, device=device)
    for block in _float_blocks(tensor):
        wide = torch.float32 if block.dtype in HALF_TYPES else None
        total = torch.hypot(total, torch.linalg.vector_norm(block, dtype=wide).to(total))
    return total


def extremes(tensor: torch.Tensor) -> tuple[float, float]:
    """The least and the greatest value, both NaN if any is. It takes one pass, and cannot overflow."""
    bounds = [bound.item() for block in _float_blocks(tensor) for bound in torch.aminmax(block)] or [0.0]
    return (math.nan, math.nan) if any(map(math.isnan, bounds)) else (min(bounds), max(bounds))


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
