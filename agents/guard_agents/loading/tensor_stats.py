"""One pass over a tensor's values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from guard_agents.checkpoints.finiteness import NonFinite, count_non_finite
from guard_agents.loading.formats.source import LazyTensor
from guard_agents.torch_internals.serialization import coo_parts

_ELEMENTS_AT_ONCE = 1 << 20
_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class TensorStats:
    """Counts and extremes of a tensor's values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    nonzero: int = 0
    non_finite: NonFinite = NonFinite()  # noqa: RUF009
    lowest: float = math.inf
    highest: float = -math.inf
    """Both over the finite values, and only of floating-point tensors."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def sparsity(self) -> float:
        return 1 - self.nonzero / self.numel if self.numel else 0.0

    def add(self, values: torch.Tensor) -> None:
        if values.is_complex():
            self.non_finite += count_non_finite(values)
            self.nonzero += int(torch.count_nonzero(values))
        elif values.is_floating_point() and "float4" not in str(values.dtype):
            self._add_floats(values.float() if values.element_size() == 1 else values)
        else:
            self.nonzero += int(np.count_nonzero(_bits(values).numpy()))

    def _add_floats(self, values: torch.Tensor) -> None:
        # Shifting out the sign makes -0.0, which masking leaves behind, a zero. NumPy counts the quickest.
        self.nonzero += int(np.count_nonzero(_bits(values).numpy() << 1))
        lowest, highest = map(float, torch.aminmax(values))
        if not (math.isfinite(lowest) and math.isfinite(highest)):
            self.non_finite += count_non_finite(values)
            finite = values[values.isfinite()]
            if not len(finite):
                return
            lowest, highest = map(float, torch.aminmax(finite))
        self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)


def stats_of(tensor: LazyTensor) -> TensorStats:
    result = TensorStats(tensor.dtype, tensor.shape)
    for block in tensor.blocks():
        for values in _flat_parts(block):
            result.add(values)
    return result


def _flat_parts(block: torch.Tensor) -> Iterable[torch.Tensor]:
    if block.is_quantized:
        block = block.int_repr()
    elif block.layout is not torch.strided:
        block = coo_parts(block)[1] if block.is_sparse else block.values()
    return block.detach().reshape(-1).split(_ELEMENTS_AT_ONCE) if block.numel() else ()


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(_SAME_SIZE_INTEGER[values.element_size()])
