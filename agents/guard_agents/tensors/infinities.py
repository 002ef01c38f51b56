"""The one rule for when an infinity is meant, and no fault."""

import math

import torch

from guard_agents.tensors.norms import extremes


def worst_value(tensor: torch.Tensor) -> str:
    """Of a tensor that is not finite: NaN before inf, and inf before -inf."""
    greatest = extremes(tensor)[1]
    return "NaN" if math.isnan(greatest) else "inf" if greatest == math.inf else "-inf"


def is_meant(worst: str, *, given: bool) -> bool:
    """-inf is how a mask looks. +inf is meant only where the script has `given` it, and NaN never is."""
    return worst == "-inf" or (given and worst == "inf")
