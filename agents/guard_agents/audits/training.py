"""Parameters that are not being trained, although the loss may well be falling."""

import torch

from guard.records import Incident, Kind
from guard_agents.audits.finding import finding
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.context import StepContext
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.shards import local

_SAMPLED_ELEMENTS = 1024
_FEWEST_UPDATES = 10
_LEAST_MOVING_SHARE = 0.1


def optimizer_coverage(watched: Watched, context: StepContext, step: int) -> list[Incident]:
    held = {
        watched.key_of[id(p)] for optimizer in watched.optimizers.values() for p in parameters_of(optimizer)
    }
    fed = {id(parameter) for reading in context.gradients.values() for parameter in reading.parameters}
    stepped = [each for place, each in enumerate(watched.optimizers.values()) if place in context.gradients]
    unfed = [watched.key_of[id(p)] for each in stepped for p in parameters_of(each) if id(p) not in fed]
    strays = [key for key in unfed if not watched.in_a_model(key)]
    missing = [
        key
        for key, parameter in watched.parameters.items()
        if held and key not in held and parameter.requires_grad and (parameter.grad is not None or strays)
    ]
    if strays and missing:
        text = f"the optimizer holds {len(strays)} parameters that are not in the model, and lacks {{}}"
        advice = "The layers were replaced after it was built: build the optimizer last"
        return finding(watched, step, Kind.STALE_OPTIMIZER, missing, text, advice)
    advice = "Add them to an optimizer, or set `requires_grad=False` if they are meant to stay"
    return finding(
        watched, step, Kind.NOT_OPTIMIZED, missing, "no optimizer holds {}, despite their gradients", advice
    )


class AuditWindow:
    """What the optimizers saw over a stretch of steps."""

    def __init__(self, watched: Watched, with_masters: bool) -> None:
        self._watched = watched
        self._updates = [0] * len(watched.optimizers)
        self._trainable = {id(each) for each in watched.parameters.values() if each.requires_grad}
        self._fed: set[int] = set()
        self._moved: set[int] = set()
        self._samples = {
            key: _sample(parameter)
            for key, parameter in watched.parameters.items()
            if parameter.dtype in HALF_TYPES and parameter.requires_grad and not with_masters
        }
        self._rates: list[float] = []
        self.steps = 0

    def add(self, context: StepContext, lr: float | None) -> None:
        self.steps += 1
        self._rates.append(1.0 if lr is None else lr)
        for place, reading in context.gradients.items():
            self._updates[place] += 1
            self._fed.update(map(id, reading.parameters))
            self._moved.update(
                id(p) for p, norm in zip(reading.parameters, reading.norms, strict=True) if norm
            )

    def usage(self) -> dict[str, int]:
        """For each trained parameter: 0 if it got no gradient, 1 if only zeros, else 2."""
        return {
            self._watched.key_of[id(p)]: (id(p) in self._fed) + (id(p) in self._moved)
            for updates, optimizer in zip(self._updates, self._watched.optimizers.values(), strict=True)
            for p in parameters_of(optimizer)
            if updates >= _FEWEST_UPDATES
            and p.requires_grad
            and id(p) in self._trainable
            and self._watched.in_a_model(self._watched.key_of[id(p)])
        }

    def findings(self, usage: dict[str, int], step: int, explained: set[Kind]) -> list[Incident]:
        """`usage` is the highest of any rank's. What an earlier warning explains is not told again."""
        watched = self._watched
        span = f"in the last {self.steps} steps"
        unfed = [key for key, level in usage.items() if level == 0]
        advice = (
            "Unless they are meant to be unused, something cuts them off from the loss: a `detach`, or "
            "reentrant checkpointing of a block whose inputs need no gradient"
        )
        found = finding(watched, step, Kind.NO_GRADIENT, unfed, f"no gradient reached {{}} {span}", advice)
        if 2 in usage.values() and not explained & {Kind.EMPTY_LAYER, Kind.LEARNING_RATE}:
            # A bias alone may cancel out of the loss, as the last one of a Wasserstein critic does.
            idle = [
                key
                for key, level in usage.items()
                if level == 1 and usage.get(key.removesuffix("bias") + "weight") != 2
            ]
            advice = "Look for dead activations, a layer of zeros after them, or a loss weight of 0"
            found += finding(
                watched, step, Kind.ZERO_GRADIENT, idle, f"the gradient of {{}} was all zero {span}", advice
            )
        is_past_warm_up = bool(self._rates) and 0 < self._rates[-1] <= self._rates[0]
        if is_past_warm_up and Kind.LEARNING_RATE not in explained:
            stuck = [key for key in self._samples if usage.get(key) == 2 and self._is_stuck(key)]
            advice = "They are below half precision's spacing: keep the weights in fp32, and autocast"
            found += finding(
                watched, step, Kind.LOST_UPDATES, stuck, f"the updates of {{}} rounded away {span}", advice
            )
        return found

    def _is_stuck(self, key: str) -> bool:
        parameter, before = self._watched.parameters.get(key), self._samples[key]
        if parameter is None or parameter.dtype is not before.dtype or not len(before):
            return False
        moving = float((_sample(parameter) != before).float().mean())
        if parameter.dim() == 1:
            return moving < _LEAST_MOVING_SHARE
        return moving == 0 and not isinstance(
            self._watched.owner(key), torch.nn.Embedding
        )  # few rows are in use


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    values = local(parameter.detach()).flatten()
    return values[:: max(1, len(values) // _SAMPLED_ELEMENTS) | 1].clone()
