"""Takes a DeepSpeed engine apart into a model, an optimizer, a scheduler and counters."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from guard.errors import UsageError
from guard_agents.adapters.deepspeed.optimizer import EngineOptimizer
from guard_agents.model.engines import Engine
from guard_agents.model.heap import alive
from guard_agents.tensors.names import Wrapper
from guard_agents.tensors.shards import Shard

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "cur_hysteresis", "last_overflow_iter")
_HELD_BY_ACCELERATE = {"DeepSpeedOptimizerWrapper": "optimizer", "DeepSpeedSchedulerWrapper": "scheduler"}
_UNSUPPORTED: dict[str, Callable[[Any], Any]] = {
    "offloading": lambda engine: (
        engine.zero_cpu_offload()
        or engine.zero_nvme_offload_optimizer()
        or getattr(engine.zero_offload_param(), "device", "none") != "none"
    ),
    "pipeline or tensor parallelism": lambda engine: engine.pipeline_parallelism or engine.mpu is not None,
    "mixture of experts": lambda engine: engine.has_moe_layers,
    "ZeRO++": lambda engine: (
        engine.zero_hpz_partition_size() > 1
        or engine.zero_quantized_weights()
        or engine.zero_quantized_nontrainable_weights()
    ),
    "torch_autocast in fp16": lambda engine: (
        engine.torch_autocast_enabled() and engine.torch_autocast_dtype() is torch.float16
    ),
    "compute_grad_norm turned off": lambda engine: not engine.zero_compute_grad_norm(),
    "Muon": lambda engine: "Muon" in type(engine.basic_optimizer).__name__,
}


class DeepSpeedWrapper(Wrapper):
    """The engine's name for the model is no part of a weight's name."""

    @staticmethod
    def child_of(module: nn.Module) -> str | None:
        return "module" if _engines([module]) else None


class DeepSpeedEngine(Engine):
    """What `deepspeed.initialize` has returned, if it was given an optimizer."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.model = wrapper.module
        self.optimizer = wrapper.basic_optimizer
        self.scheduler = wrapper.lr_scheduler

    @classmethod
    def among(cls, things: Iterable[Any] | None) -> list[Self]:
        # A reference model's engine has no optimizer.
        return [cls(engine) for engine in _engines(things) if vars(engine).get("basic_optimizer") is not None]

    @staticmethod
    def partition_of(parameter: Any) -> torch.Tensor | None:
        return getattr(parameter, "ds_tensor", None)

    @staticmethod
    def flat_shard(parameter: Any) -> Shard | None:
        values = getattr(parameter, "ds_tensor", None)
        if values is None:
            return None
        size = parameter.ds_numel
        start = min(size, len(values) * torch.distributed.get_rank(parameter.ds_process_group))
        return Shard(values.detach()[: size - start], (start,), (size,))

    def parts(self, name: str, *, with_schedule: bool) -> dict[str, Any]:
        engine = self.wrapper
        return {
            name: self.model,
            f"{name}.optimizer": EngineOptimizer(engine) if self._wraps_optimizer else self.optimizer,
            f"{name}.scheduler": engine.lr_scheduler if with_schedule else None,
            f"{name}.engine": EngineCounters(engine, _COUNTERS if with_schedule else ()),
        }

    def machinery(self) -> list[Any]:
        return [self.wrapper, self.wrapper.optimizer, self.optimizer]

    def holds(self, thing: Any) -> bool:
        if attribute := _HELD_BY_ACCELERATE.get(type(thing).__name__):
            thing = getattr(thing, attribute)
        return any(thing is part for part in (*self.machinery(), self.model, self.wrapper.lr_scheduler))

    def refuse_without_engine(self, things: Iterable[Any]) -> None:
        optimizers = {id(self.optimizer), id(self.wrapper.optimizer)}
        if self._wraps_optimizer and not optimizers.isdisjoint(map(id, things)):
            raise UsageError("DeepSpeed's optimizer can be guarded only with its engine: watch that")

    def unsupported(self) -> list[str]:
        try:
            used = [name for name, is_used in _UNSUPPORTED.items() if is_used(self.wrapper)]
        except AttributeError as error:
            raise UsageError(
                f"the guard needs DeepSpeed 0.20, and cannot read this engine: {error}"
            ) from None
        return [f"DeepSpeed's {name}: it supports ZeRO stages 0 to 3 without that" for name in used]

    def describe(self) -> str:
        return f"DeepSpeed's ZeRO stage {self.wrapper.zero_optimization_stage():d}"

    def trained_weights(self) -> int:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        return sum(getattr(weight, "ds_numel", weight.numel()) for weight in trained)

    def updates_so_far(self) -> int:
        return int(self.wrapper.global_steps)

    @property
    def partitions_weights(self) -> bool:
        return bool(self.wrapper.zero_optimization_partition_weights())

    def release_gathered(self) -> None:
        if self.partitions_weights:
            self.wrapper.optimizer.empty_partition_cache()

    @property
    def _wraps_optimizer(self) -> bool:
        return self.wrapper.optimizer is not self.optimizer


class EngineCounters:
    """What an engine counts, and its loss scale."""

    def __init__(self, engine: Any, counters: tuple[str, ...]) -> None:
        self._engine = engine
        self._counters = counters

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(owner, name) for name, owner in self._owners().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, owner in self._owners().items():
            setattr(owner, name, state.get(name, getattr(owner, name)))
        if hasattr(self._engine.optimizer, "_hp_optimizer_states_linked"):  # the moments may be new tensors
            self._engine.optimizer._hp_optimizer_states_linked = False

    def _owners(self) -> dict[str, Any]:
        scaler = scaler_of(self._engine)
        scaled = {name: scaler for name in _SCALER_COUNTERS if hasattr(scaler, name)}
        return dict.fromkeys(self._counters, self._engine) | scaled


def scaler_of(engine: Any) -> Any:
    outer = engine.optimizer
    return getattr(outer, "loss_scale_config", None) or getattr(outer, "loss_scaler", None)


def _engines(things: Iterable[Any] | None) -> list[Any]:
    kind = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    return [] if kind is None else alive(kind, things)
