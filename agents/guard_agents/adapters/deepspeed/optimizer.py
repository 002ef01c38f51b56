"""The optimizer inside a DeepSpeed engine, as the gate sees it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from guard_agents.model.optimizer_adapter import OptimizerAdapter, groups_with_a_rate


class EngineOptimizer(Optimizer):
    """The torch optimizer inside one of DeepSpeed's. It updates fp32 copies of this rank's weights.

    ZeRO steps it once for each such partition, and stage 3 keeps them out of its groups in between.
    """

    def __init__(self, engine: Any) -> None:
        self._outer = engine.optimizer
        self.inner: Optimizer = engine.basic_optimizer
        self.defaults = self.inner.defaults
        grouped = [parameter for group in self.param_groups for parameter in group["params"]]
        self.partitions: list[torch.Tensor] = getattr(self._outer, "fp32_partitioned_groups_flat", grouped)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.inner.state

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> Any:
        return self.inner.register_step_pre_hook(lambda _, *arguments: hook(self, *arguments))

    def register_step_post_hook(self, hook: Callable[..., Any]) -> Any:
        return self.inner.register_step_post_hook(lambda _, *arguments: hook(self, *arguments))

    def gradient_norm(self) -> float:
        """During an update: the whole model's, before clipping, and equal on all ranks."""
        norm = float(self._outer._global_grad_norm)
        is_scaled = type(self._outer).__name__ == "FP16_UnfusedOptimizer"
        return norm / self._outer.loss_scale_config.cur_scale if is_scaled else norm


class EngineAdapter(OptimizerAdapter):
    """Serves an `EngineOptimizer`. The engine's own part of an update, with its collectives, always runs."""

    is_known = True
    optimizer: EngineOptimizer

    @classmethod
    def serves(cls, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, EngineOptimizer)

    def parts(self) -> list[Optimizer]:
        return [self.optimizer]

    def weights(self) -> list[torch.Tensor]:
        return self.optimizer.partitions

    def hooked(self, called: Optimizer) -> Optimizer:
        return self.optimizer.inner

    def rate_groups(self, part: Optimizer) -> list[dict[str, Any]]:
        return groups_with_a_rate(part)
