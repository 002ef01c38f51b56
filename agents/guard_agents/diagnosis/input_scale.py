"""Points out inputs that are so large that a usual learning rate blows the model up at once."""

import torch

from guard.detectors.horizons import NO_TREND_STEPS
from guard.records import Fault
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.tensors.trees import tensors_in

_LARGE = 30.0
"""The stable rate of a linear layer falls with the square of its inputs' size, here a thousandfold."""


def with_input_scale(fault: Fault, batch: Batch, ranks: Collectives) -> Fault:
    """Return a blow-up in the first steps with a remark on the batch's largest field, if that is large."""
    if fault.evidence.onset >= NO_TREND_STEPS:
        return fault
    sizes = [
        (float(tensor.detach().float().square().mean().sqrt()), path)
        for path, tensor in tensors_in(batch.parts[0].value, "batch")
        if _may_be_features(tensor)
    ]
    own = max((entry for entry in sizes if _LARGE < entry[0] < float("inf")), default=None)
    largest = max(filter(None, ranks.gather(own)), default=None)
    if largest is None:
        return fault
    size, path = largest
    incident = fault.incident.adding(
        evidence=f"the values of `{path}` have a magnitude of about {size:.3g}",
        advice="standardise the inputs: such large ones need a far lower learning rate",
    )
    return fault.replace(incident=incident)


def _may_be_features(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() > 0
