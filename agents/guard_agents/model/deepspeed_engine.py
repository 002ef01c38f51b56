"""Takes a DeepSpeed engine apart into a model, an optimizer, a scheduler and counters.

DeepSpeed is never imported here.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from guard.errors import UsageError
from guard_agents.model.heap import alive
from guard_agents.model.optimizer_adapter import OptimizerAdapter, groups_with_a_rate
from guard_agents.tensors.shards import Shard
from guard_agents.torch_internals.step_calls import Order

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "cur_hysteresis", "last_overflow_iter")


class EngineOptimizer(Optimizer):
    """The torch optimizer inside one of DeepSpeed's. It updates fp32 copies of this rank's weights.

    ZeRO steps it once for each such partition, and stage 3 keeps them out of its groups in between.
    """

    def __init__(self, engine: Any) -> None:
        self._outer, self.inner = engine.optimizer, engine.basic_optimizer
        self.defaults = self.inner.defaults
        grouped = [parameter for group in self.param_groups for parameter in group["params"]]
        self.partitions: list[torch.Tensor] = getattr(self._outer, "fp32_partitioned_groups_flat", grouped)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups  # type: ignore[no-any-return]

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

    def give_order(self, called: Optimizer, order: Order) -> None:
        super().give_order(self.optimizer.inner, order)

    def withdraw_order(self, called: Optimizer) -> bool:
        return super().withdraw_order(self.optimizer.inner)

    def rate_groups(self, part: Optimizer) -> list[dict[str, Any]]:
        return groups_with_a_rate(part)


class EngineCounters:
    """What an engine counts, and its loss scale."""

    def __init__(self, engine: Any, counters: tuple[str, ...]) -> None:
        self._engine, self._counters = engine, counters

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


def engines_among(things: Iterable[Any] | None = None) -> list[Any]:
    """By default, among all that is alive."""
    kind = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    return [] if kind is None else alive(kind, things)


def take_apart(named: dict[str, Any], *, with_schedule: bool = True) -> tuple[dict[str, Any], list[Any]]:
    """The objects with each engine's parts in its place, and the engines.

    A script may as well watch the model and the optimizer that it gave to `deepspeed.initialize`.
    Without `with_schedule`, no restore takes back an engine's scheduler or its counts of steps.
    """
    engines = []
    for engine in engines_among():
        model = vars(engine).get("module")
        name = next((name for name, thing in named.items() if thing is engine or thing is model), None)
        if model is None or (inner := vars(engine).get("basic_optimizer")) is None:
            continue
        is_wrapped = engine.optimizer is not inner
        if name is None:
            if is_wrapped and any(thing is inner or thing is engine.optimizer for thing in named.values()):
                raise UsageError("DeepSpeed's optimizer can be guarded only with its engine: watch that")
            continue
        parts = {
            name: model,
            f"{name}.optimizer": EngineOptimizer(engine) if is_wrapped else engine.optimizer,
            f"{name}.scheduler": engine.lr_scheduler if with_schedule else None,
            f"{name}.engine": EngineCounters(engine, _COUNTERS if with_schedule else ()),
        }
        own = set(map(id, (engine, model, engine.optimizer, inner, engine.lr_scheduler)))
        named = parts | {key: thing for key, thing in named.items() if id(_unwrapped(thing)) not in own}
        engines.append(engine)
    return named, engines


def _unwrapped(thing: Any) -> Any:
    """Out of Accelerate's wrappers."""
    held = {"DeepSpeedOptimizerWrapper": "optimizer", "DeepSpeedSchedulerWrapper": "scheduler"}
    return getattr(thing, held[type(thing).__name__]) if type(thing).__name__ in held else thing


def partition_of(parameter: torch.Tensor) -> torch.Tensor:
    """Under ZeRO-3 a parameter is empty or a passing copy, and this rank's part of it is another tensor."""
    return getattr(parameter, "ds_tensor", parameter)


def flat_shard(parameter: Any) -> Shard | None:
    """That part without its padding, sharing its memory. None for any other value."""
    if (values := getattr(parameter, "ds_tensor", None)) is None:
        return None
    size = parameter.ds_numel
    start = min(size, len(values) * torch.distributed.get_rank(parameter.ds_process_group))
    return Shard(values.detach()[: size - start], (start,), (size,))


def release_gathered(engine: Any) -> None:
    """ZeRO-3 keeps whole copies of small parameters between steps, which a restore would leave stale."""
    if engine.zero_optimization_partition_weights():
        engine.optimizer.empty_partition_cache()
