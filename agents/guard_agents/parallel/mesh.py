"""Parameters that are DTensors: FSDP2, hybrid sharding, tensor parallelism, and their combinations."""

import math
from typing import Any, Self

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import Layout, Placement
from guard_agents.tensors.shards import is_sharded


class Mesh(Layout):
    """Reads from each parameter's device mesh which ranks hold the same part of it."""

    joins_after_error = False
    splits_gradients = True

    def __init__(self, watched: Watched) -> None:
        self._watched = watched

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        return cls(watched) if any(map(is_sharded, watched.parameters.values())) else None

    def placements(self) -> dict[str, Placement]:
        spread: dict[str, Any] = {key: p for key, p in self._watched.parameters.items() if is_sharded(p)}
        widest = max((each.device_mesh for each in spread.values()), key=lambda m: m.size(), default=None)
        under_fsdp = {id(p) for module in self._watched.sharded_modules() for p in module.parameters()}
        kinds = {key: (p.device_mesh, tuple(p.placements), id(p) in under_fsdp) for key, p in spread.items()}
        places = {kind: _placement(*kind, widest) for kind in set(kinds.values())}
        return {key: place for key, kind in kinds.items() if (place := places[kind]) is not None}


def summed(gradient: Any, parameter: Any) -> torch.Tensor:
    """Sequence parallelism leaves each rank a term of the gradient, which the optimizer adds up later."""
    if is_sharded(gradient) and any(each.is_partial() for each in gradient.placements):
        gradient = gradient.redistribute(placements=parameter.placements)
    return gradient  # type: ignore[no-any-return]


def _placement(mesh: Any, spread: tuple[Any, ...], under_fsdp: bool, widest: Any) -> Placement | None:
    """What FSDP2 shards and tensor parallelism does not is on a slice of the mesh, and equal beyond it."""
    if mesh.get_coordinate() is None:
        return None
    split = [dim for dim, each in enumerate(spread) if not each.is_replicate()]
    shards = math.prod(mesh.size(dim) for dim in split)
    replicas = _ranks_along(mesh, set(range(mesh.ndim)) - set(split))
    if widest.get_coordinate() is not None:
        lines = {_ranks_along(widest, {dim}): dim for dim in range(widest.ndim)}
        same = [lines.get(_ranks_along(mesh, {dim})) for dim in split]
        if None not in same:
            replicas = _ranks_along(widest, set(range(widest.ndim)) - set(same))
    is_averaged = under_fsdp and spread[0].is_replicate() and replicas == _ranks_along(mesh, {0})
    return Placement(replicas, shards, is_averaged)


def _ranks_along(mesh: Any, dims: set[int]) -> tuple[int, ...]:
    """Those whose coordinates differ from this rank's only in these dimensions."""
    index = tuple(slice(None) if dim in dims else at for dim, at in enumerate(mesh.get_coordinate()))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))
