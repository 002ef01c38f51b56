"""What the state was at a save, in a few numbers by which a later start is recognised."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from guard_agents.model.watched import Watched
from guard_agents.tensors.norms import plain_values

Sample = dict[str, list[float]]
"""The first elements of some tensors. Rank 0 holds those, however many ranks share the tensor."""

_ELEMENTS = 8
_MOST_WEIGHTS = 128
_MOST_MOMENTS = 8


@dataclass
class Schedule:
    """Where the learning rate stands, as the script has set it."""

    rates: list[float]
    position: int | None
    """The highest `last_epoch` of the script's schedulers, if it has any."""

    @classmethod
    def of(cls, watched: Watched, schedulers: Iterable[Any]) -> "Schedule":
        parts = [(adapter, part) for adapter in watched.adapters for part in adapter.parts()]
        rates = [float(group["lr"]) for adapter, part in parts for group in adapter.rate_groups(part)]
        positions = [getattr(scheduler, "last_epoch", None) for scheduler in schedulers]
        return cls(rates, max((each for each in positions if isinstance(each, int)), default=None))


@dataclass
class State:
    """A training's state, just before the update of one step."""

    weights: Sample
    moments: Sample
    schedule: Schedule
    count: int
    """The optimizer's own count of its updates, or 0."""

    @classmethod
    def of(cls, watched: Watched, schedulers: Iterable[Any], count: int) -> "State":
        trained = [(key, weight) for key, weight in watched.parameters.items() if weight.requires_grad]
        moments = [
            (f"{number} {place} {name}", value)
            for number, optimizer in enumerate(watched.optimizers_and_parts())
            for place, weight in enumerate(
                each for group in optimizer.param_groups for each in group["params"]
            )
            for name, value in sorted(getattr(optimizer, "state", {}).get(weight, {}).items(), key=_by_name)
            if isinstance(value, torch.Tensor) and value.dim() and value.is_floating_point()
        ]
        sampled = _sample(moments, _MOST_MOMENTS)
        if count == 1 and sampled and not any(map(any, sampled.values())):
            count = 0  # an update on zeros has only allocated the state
        return cls(_sample(trained, _MOST_WEIGHTS), sampled, Schedule.of(watched, schedulers), count)


@dataclass
class Mark:
    """The record of one save."""

    step: int
    time: float
    state: State
    first: State | None
    """The state in which the run's first start began, if that is known."""
    floor: int
    """The earliest step that a rollback could go to."""
    trends: dict[str, Any] = field(default_factory=dict)
    """What the detectors had learnt."""
    is_calm: bool = False
    """Neither the loss nor the gradient norm was rising."""


def _by_name(item: tuple[Any, Any]) -> str:
    return str(item[0])


@torch.no_grad()
def _sample(tensors: Sequence[tuple[str, torch.Tensor]], most: int) -> Sample:
    """Read evenly spaced tensors, with one wait for the device."""
    heads = {}
    for key, tensor in tensors[:: -(-len(tensors) // most) or 1]:
        values = plain_values(tensor.detach())
        if values.numel() and not values.is_meta and values.untyped_storage().nbytes():
            heads[key] = values.flatten()[:_ELEMENTS].float()
    if not heads:
        return {}
    device = next(iter(heads.values())).device
    joined = torch.cat([head.to(device) for head in heads.values()]).nan_to_num(0.0, 0.0, 0.0).cpu()
    parts = joined.split([len(head) for head in heads.values()])
    return {key: part.tolist() for key, part in zip(heads, parts, strict=True)}
