"""ZeRO as a layout. The engine reduces the gradients, and makes the update itself."""

import math
from typing import Any, Self

from torch.optim import Optimizer

from guard.errors import UsageError
from guard_agents.adapters.deepspeed.engine import DeepSpeedEngine, scaler_of
from guard_agents.adapters.deepspeed.optimizer import EngineOptimizer
from guard_agents.comm.collectives import Collectives
from guard_agents.model.engines import flat_shard
from guard_agents.model.state_tree import model_state
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import KnownNorm, Layout, OwnScaling, Placement


class DeepSpeed(Layout):
    """The engines that `Watched` took apart."""

    joins_after_error = False

    def __init__(self, watched: Watched, ranks: Collectives) -> None:
        self._watched = watched
        self._engines = _engines_of(watched)
        self._everyone = Placement(tuple(range(ranks.size)))
        self._alone = Placement((ranks.rank,), ranks.size)
        self.owns_weights = any(isinstance(each, EngineOptimizer) for each in watched.optimizers.values())
        self._skipped_before: list[int] = []
        self._has_stepped = False

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        return cls(watched, ranks) if _engines_of(watched) else None

    def placements(self) -> dict[str, Placement]:
        key_of = self._watched.key_of
        return {
            key_of[id(parameter)]: self._everyone
            for engine in self._engines
            for parameter in engine.module.parameters()
            if id(parameter) in key_of
        } | {
            key: self._alone
            for key, tensor in self._watched.parameters.items()
            if hasattr(tensor, "ds_numel") or (self.owns_weights and not self._watched.in_a_model(key))
        }

    def describe(self) -> dict[str, Any]:
        shapes = {
            f"{name}/{key}": list(value.ds_shape)
            for name, model in self._watched.models.items()
            for key, value in model_state(model)
            if flat_shard(value)
        }
        return {"flattened": shapes}

    def begin_step(self) -> None:
        self._skipped_before = [engine.skipped_steps for engine in self._engines]

    def end_step(self) -> None:
        for engine in self._engines if not self._has_stepped else ():
            count = engine.gradient_accumulation_steps()
            if engine.micro_steps % count and not engine.global_steps:
                raise UsageError(
                    f"the step made no update, and the guard cannot save the gradients that DeepSpeed holds: "
                    f"pass accumulate={count} to run.train, and go through its batches in the step"
                )
        self._has_stepped = True

    def known_norm(self, optimizer: Optimizer) -> KnownNorm | None:
        if not isinstance(optimizer, EngineOptimizer):
            return None
        engine = next(each for each in self._engines if each.basic_optimizer.state is optimizer.state)
        norm = optimizer.gradient_norm()
        norm = math.inf if norm < 0 else norm  # its sign for one that is not finite
        return KnownNorm(norm, min(norm, engine.gradient_clipping() or norm))

    def own_scaling(self) -> OwnScaling | None:
        scales = [scaler_of(engine).cur_scale for engine in self._engines if engine.fp16_enabled()]
        skipped = [engine.skipped_steps for engine in self._engines] != self._skipped_before
        return OwnScaling(min(scales, default=None), skipped)


def _engines_of(watched: Watched) -> list[Any]:
    return [engine.wrapper for engine in watched.engines if isinstance(engine, DeepSpeedEngine)]
