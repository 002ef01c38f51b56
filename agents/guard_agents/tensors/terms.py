"""Numbers that are either known to the host or still on the device, as the terms of one vector."""

from collections.abc import Sequence
from typing import Any

import torch

from guard_agents.tensors.shards import local

Term = float | torch.Tensor
"""A number, or an accelerator's tensor with no dimensions."""


def as_term(scalar: Any) -> Term:
    """Return a number, or any tensor of one element, as a term. The host does not wait."""
    if not isinstance(scalar, torch.Tensor):
        return float(scalar)
    values = local(scalar.detach())
    return float(values.item()) if values.is_cpu else values.reshape(())


def as_vector(terms: Sequence[Term], device: torch.device) -> torch.Tensor:
    """Return the terms as one fp64 vector on the device. The host does not wait."""
    known = [0.0 if isinstance(term, torch.Tensor) else term for term in terms]
    on_host = torch.tensor(known, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
    vector = on_host.to(device, non_blocking=True)
    for place, term in enumerate(terms):
        if isinstance(term, torch.Tensor):
            vector[place].copy_(term)
    return vector
