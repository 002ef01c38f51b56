"""Finds NaN and infinities in a tensor, at the cost of one pass when there are none."""

import math
from dataclasses import dataclass

import torch

from guard_agents.tensors.infinities import is_meant

_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class NonFinite:
    """Counts of NaN and of each infinity."""

    nan: int = 0
    positive: int = 0
    negative: int = 0

    def __add__(self, other: "NonFinite") -> "NonFinite":
        return NonFinite(self.nan + other.nan, self.positive + other.positive, self.negative + other.negative)

    def __bool__(self) -> bool:
        return bool(self.nan or self.positive or self.negative)

    def __str__(self) -> str:
        counts = {"NaN": self.nan, "+inf": self.positive, "-inf": self.negative}
        return " and ".join(f"{count} {name}" for name, count in counts.items() if count)

    @property
    def could_be_mask(self) -> bool:
        return is_meant("NaN" if self.nan else "inf" if self.positive else "-inf", given=False)


def count_non_finite(tensor: torch.Tensor) -> NonFinite:
    found = NonFinite()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.numel() == 0 or "float4" in str(tensor.dtype):
        return found
    for part in tensor.reshape(-1).split(_ELEMENTS_AT_ONCE):
        values = part.float() if part.element_size() == 1 else part  # float8 has no arithmetic
        if not math.isfinite(values.sum()):  # a sum can overflow, so the count decides
            counts = values.isnan(), values.isposinf(), values.isneginf()
            found += NonFinite(*(int(count.sum()) for count in counts))
    return found
