"""Shows by the optimizer's own arithmetic that an update has left the weights finite, with no read."""

import math
from itertools import repeat
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from guard_agents.model.watched import Watched
from guard_agents.step.context import StepContext
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.tensors.norms import norms
from guard_agents.tensors.shards import local
from guard_agents.tensors.subclasses import is_wrapper
from guard_agents.torch_internals.tensors import versions

LARGEST = 1e12
"""For the norm of any weight, moment or gradient."""
_STEPS = 256
_LEAST_EPSILON, _MOST_MOMENTUM, _MOST_RATE, _MOST_DECAY = 1e-15, 0.9999, 10.0, 0.01


class UpdateBound:
    """Adam moves a weight by at most `lr * LARGEST / (1 - beta1) / eps`, or 1e32 here. SGD does less.

    So `_STEPS` of them stay within fp32, from weights and moments that were measured. That says nothing of
    the script's own writes, so a script that is seen to make any has its weights read on every step.
    """

    def __init__(self, watched: Watched, finiteness: FinitenessCheck) -> None:
        self._watched = watched
        self._finiteness = finiteness
        self._may_hold = all(type(each) in (Adam, AdamW, SGD) for each in watched.optimizers.values())
        self._measured: object = None
        self._steps_left = self._versions = self._usual_writes = 0
        self._is_wanted = self._is_tame = False
        self._after_update: torch.Tensor | None = None

    def begin_step(self, *, is_wanted: bool) -> None:
        self._is_wanted, self._is_tame, self._after_update = is_wanted and self._may_hold, True, None
        self._steps_left = self._steps_left - 1 if self._is_wanted else 0
        if self._is_wanted and self._steps_left <= 0:
            self._versions = sum(versions(self._finiteness.trained))

    def after_update(self, optimizer: Optimizer) -> None:
        """While its groups still have the rate that it used."""
        if self._is_wanted:
            self._is_tame &= all(map(_is_tame, optimizer.param_groups))
            if self._steps_left <= 0:
                self._after_update = norms(self._finiteness.trained, self._watched.device)

    def holds(self, context: StepContext) -> bool:
        """After the step."""
        if not self._is_wanted:
            return False
        trained, before = self._finiteness.trained, self._versions
        self._versions = sum(versions(trained))
        is_usual = self._versions - before == self._usual_writes and trained is self._measured
        is_small = all(each.total < LARGEST for each in context.gradients.values())
        if self._after_update is not None:
            self._usual_writes = self._versions - before
            self._measure(context, trained, self._after_update)
            return False
        if not (self._is_tame and is_small):
            self._steps_left = 0
        return self._steps_left > 0 and is_usual and context.landed

    def _measure(self, context: StepContext, trained: list[torch.Tensor], after_update: torch.Tensor) -> None:
        device = self._watched.device
        is_plain = all(each.dtype is torch.float32 and not is_wrapper(local(each)) for each in trained)

        def on_read(updated: list[float], weights: list[float], moments: list[float]) -> None:
            self._may_hold = is_plain and self._is_tame and weights == updated
            if all(norm < LARGEST for norm in weights + moments):
                self._steps_left = _STEPS
                self._measured = trained

        moments = [each for _, each in self._finiteness.moments()]
        context.reads.later(on_read, [after_update], [norms(trained, device)], [norms(moments, device)])


def _is_tame(group: dict[str, Any]) -> bool:
    rate, decay, epsilon = group["lr"], group["weight_decay"], group.get("eps", 1.0)
    momenta = group.get("betas") or (group["momentum"], group["dampening"])
    numbers = (rate, decay, epsilon, *momenta)
    if any(map(isinstance, numbers, repeat(torch.Tensor))) or math.isnan(sum(numbers)):
        return False
    is_damped = min(momenta) >= 0 and max(momenta) <= _MOST_MOMENTUM and 0 <= decay <= 1
    return bool(
        is_damped and 0 <= rate <= _MOST_RATE and rate * decay <= _MOST_DECAY and epsilon >= _LEAST_EPSILON
    )
