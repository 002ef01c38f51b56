"""An optimizer's update as a remedy sees it, which itself imports no torch."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from guard_agents.model.optimizer_adapter import OptimizerAdapter
from guard_agents.tensors.norms import plain_values
from guard_agents.torch_internals.tensors import foreach_scale


class AdaptedUpdate:
    """The `PendingUpdate` of any optimizer. What is to be done afterwards goes on the `undo` stack."""

    def __init__(self, adapter: OptimizerAdapter, gradient_norm: float | None, undo: ExitStack) -> None:
        self.gradient_norm = gradient_norm
        self._adapter = adapter
        self._undo = undo

    def weights(self) -> list[torch.Tensor]:
        return [weight for weight in self._adapter.weights() if weight.grad is not None]

    def groups(self) -> list[dict[str, Any]]:
        groups = (group for part in self._adapter.parts() for group in getattr(part, "param_groups", ()))
        return list({id(group): group for group in groups}.values())  # a wrapper may share its groups

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        gradients = [weight.grad for weight in self._adapter.weights() if weight.grad is not None]
        if gradients:
            foreach_scale([plain_values(gradient) for gradient in gradients], factor)

    def afterwards(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)
