"""`torch.distributed.pipelining`: each rank holds some of the layers, and only the last stage has a loss."""

import sys
from itertools import chain
from typing import Any, Self

from guard.errors import UsageError
from guard_agents.comm.collectives import Collectives
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import Layout
from guard_agents.torch_internals.distributed import pipeline_stage_class


class Pipeline(Layout):
    """The stages that this rank runs. The script watches their modules, so they are looked for."""

    joins_after_error = False
    splits_gradients = True
    may_come_later = True

    def __init__(self, stages: list[Any], held_by: list[list[int]], watched: Watched, rank: int) -> None:
        self._stages = stages
        self._watched = watched
        self._is_fresh = True
        self._first_ranks = sorted({tuple(held): at for at, held in [*enumerate(held_by)][::-1]}.values())
        self.peers = tuple(other for other, held in enumerate(held_by) if held == held_by[rank])
        self.has_loss = any(stage.is_last for stage in stages)
        # A GradScaler may skip one stage's update alone, and that rank would never come to the gate.
        self.steps_together = not watched.scalers

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        stages = _stages_of(watched)
        if not ranks.any(bool(stages)):
            return None
        mine = [sorted({stage.stage_index for stage in stages}), len(watched.optimizers)]
        held_by, counts = zip(*ranks.gather(mine), strict=True)
        if [] in held_by:
            raise UsageError(f"rank {held_by.index([])} does not watch the module of its pipeline stage")
        if len(set(counts)) > 1:
            raise UsageError(
                f"each rank of a pipeline has to watch as many optimizers, not {min(counts)} to {max(counts)}"
            )
        return cls(stages, list(held_by), watched, ranks.rank)

    def end_step(self) -> None:
        self._is_fresh = False

    def needs_warm_up(self, updates: int) -> bool:
        """A schedule's first step runs the model once more to learn its shapes, which moves BatchNorm."""
        needed, self._is_fresh = self._is_fresh and updates > 0, False
        return needed

    def describe(self) -> dict[str, Any]:
        held = {id(tensor) for stage in self._stages for tensor in _tensors_of(stage)}
        tensors = {**self._watched.parameters, **self._watched.buffers()}
        keys = [key for key, tensor in tensors.items() if id(tensor) in held]
        return {"stage_ranks": self._first_ranks, "stage_keys": keys}


def _stages_of(watched: Watched) -> list[Any]:
    if "torch.distributed.pipelining" not in sys.modules:
        return []
    kind, modules = pipeline_stage_class(), set(watched.modules.values())
    return [
        stage
        for stage in alive(kind)
        if hasattr(stage, "submod")
        and (stage.submod in modules or any(id(each) in watched.key_of for each in _tensors_of(stage)))
    ]


def _tensors_of(stage: Any) -> Any:
    return chain(stage.submod.parameters(), stage.submod.buffers())
