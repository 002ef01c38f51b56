"""Seeing each operation, and the autograd node that it belongs to."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["BACKWARD_ENTRY", "GRADIENT_SINK", "Node", "TorchDispatchMode"]

BACKWARD_ENTRY = "_engine_run_backward"
"""The function whose frame separates a backward pass from what called it."""
GRADIENT_SINK = "torch::autograd::AccumulateGrad"


class Node(NamedTuple):
    name: str
    number: int


def running_node() -> Node | None:
    """The node whose derivative is being computed, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else Node(node.name(), node._sequence_nr())


def newest_node_number() -> int:
    return int(torch.autograd._get_sequence_nr()) - 1  # type: ignore[attr-defined]


def kernel_name(operator: Any) -> str | None:
    """None for a higher-order operator, such as `flex_attention`."""
    is_plain = isinstance(operator, torch._ops.OpOverload)
    return operator._schema.name.partition("::")[2] if is_plain else None


def writes_in_place(operator: Any) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator._schema.is_mutable
