"""Which weights have a `.grad`, which is state in a script that zeroes its gradients in place.

There a weight that a step does not use, such as an expert, still gets momentum and decay. One with no
gradient gets neither.
"""

import torch

from guard_agents.model.watched import Watched


def keys_with_gradients(watched: Watched) -> str:
    """Return one key on each line. A single string is cheap to copy into every restore point."""
    if watched.engines:  # an engine keeps the gradients in buffers of its own
        return ""
    return "\n".join(key for key, weight in watched.parameters.items() if _has_dense_gradient(weight))


def give_zero_gradients(watched: Watched, keys: str) -> None:
    """Give zeros to those of these weights that have no gradient."""
    for key in keys.split("\n"):
        weight = watched.parameters.get(key)
        if weight is not None and weight.grad is None:
            weight.grad = torch.zeros_like(weight)


def _has_dense_gradient(weight: torch.Tensor) -> bool:
    gradient = weight.grad
    if gradient is None or gradient.is_sparse or gradient.dtype is not weight.dtype:
        return False
    # The zeros that are made like a quantized weight would be quantized too.
    return type(gradient) is type(weight.data)
