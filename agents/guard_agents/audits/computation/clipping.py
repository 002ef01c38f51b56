"""The rule for gradients that are clipped at a time when that cannot reach an update."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from guard.records import Kind
from guard_agents.audits.computation.graph import Mistake
from guard_agents.audits.finding import calling_line
from guard_agents.model.watched import parameters_of
from guard_agents.tensors.spot_samples import spot_sample

_WEIGHTS_SAMPLED = 8
_ONLY_TO_MEASURE = 1e3
"""A limit this high is a way to get the norm for a log."""


class ClippingOrder:
    """Follows one step's calls. A clip counts if it comes after a `backward`, and before the weights change.

    That may be after the update has begun: some optimizers and trainers clip in there.
    """

    def __init__(self) -> None:
        self._has_gradients = False
        self._clipped: dict[int, str | None] = {}
        """For each parameter, the line that clipped it."""
        self._updated: list[torch.Tensor] = []
        self._before_update: torch.Tensor | None = None
        self._was_in_time = False

    def note_backward(self) -> None:
        self._has_gradients = True
        self._before_update = None

    def note_update(self, optimizer: Optimizer) -> None:
        if self._has_gradients and not self._was_in_time:
            self._updated = parameters_of(optimizer)
            self._before_update = self._sample()

    def note_clip(self, parameters: Any, limit: float) -> None:
        if limit >= _ONLY_TO_MEASURE or self._was_in_time:
            return
        clipped = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        self._clipped |= dict.fromkeys(map(id, clipped), calling_line())
        before = self._before_update
        is_for_another = not any(id(weight) in self._clipped for weight in self._updated)
        is_ahead_of_update = before is None or is_for_another or torch.equal(before, self._sample())
        self._was_in_time = self._has_gradients and is_ahead_of_update

    def judge(self) -> Iterator[Mistake]:
        """Call this at the step's end. Where any clip was in time, the others are taken as meant."""
        lines = [self._clipped[id(weight)] for weight in self._updated if id(weight) in self._clipped]
        if lines and not self._was_in_time:
            text = "the gradients are clipped before `backward` or after `step`, where clipping has no effect"
            advice = "Call `clip_grad_norm_` between `backward()` and `optimizer.step()`"
            yield Mistake(Kind.IDLE_CLIPPING, text, advice, line=lines[0])

    def _sample(self) -> torch.Tensor:
        return spot_sample(self._updated[-_WEIGHTS_SAMPLED:])
