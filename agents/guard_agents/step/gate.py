"""Stands in front of each optimizer: vetoes a bad update, and applies the guard's settings to a good one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from guard.records import Settings
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.remedies.settings import Effects
from guard_agents.tensors.norms import norms, plain_values, total_norm
from guard_agents.tensors.shards import is_sharded


@dataclass(slots=True)
class Reading:
    """One optimizer's gradients on this rank, just before its update."""

    parameters: list[torch.Tensor]
    norms: list[float]
    total: float
    sharded: bool


@dataclass(slots=True)
class Passage:
    """The gate's orders for one run of the step, and what it saw."""

    settings: Settings
    limits: Sequence[float] | None
    """For each optimizer's gradient norm. With None, nothing is vetoed."""
    veto_all: bool = False
    readings: dict[int, Reading] = field(default_factory=dict)
    refused: Reading | None = None
    landed: bool = False
    """Weights or optimizer state may have changed."""


class Gate:
    def __init__(self, watched: Watched, effects: Effects, ranks: Collectives) -> None:
        self._watched = watched
        self._effects = effects
        self._ranks = ranks
        self.passage: Passage | None = None
        """While there is none, the optimizers step unhindered."""
        self._handles: list[Any] = []
        self._depth = 0
        self._afterwards: list[Callable[[], None]] = []

    def attach(self) -> None:
        before, after = torch.compiler.disable(self._before), torch.compiler.disable(self._after)
        for place, optimizer in enumerate(self._watched.optimizers.values()):
            self._handles.append(optimizer.register_step_pre_hook(partial(before, place)))
            self._handles.append(optimizer.register_step_post_hook(after))

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def close_passage(self) -> None:
        """Also tidies up after an update that raised."""
        self.passage, self._depth = None, 0
        self._tidy_up()

    def _before(self, place: int, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.passage is None:
            return None
        self._depth += 1
        if self._depth > 1:  # a subclass's `step` has called its parent's
            return None
        self._scale_learning_rate(optimizer, self.passage.settings.lr_factor)
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            if self._admit(place, optimizer) and self._effects.uses_masters(self.passage.settings):
                self._effects.masters.swap_in(optimizer, self._watched.key_of)
                self._afterwards.append(partial(self._effects.masters.swap_out, optimizer))
            return None

        def checked_closure() -> Any:
            loss = closure()
            self._admit(place, optimizer)
            return loss

        self.passage.landed |= isinstance(optimizer, LBFGS)  # it counts even the evaluations that we veto
        return args[:1], {**kwargs, "closure": checked_closure}

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.passage is None:
            return
        self._depth -= 1
        if self._depth == 0:
            self._tidy_up()
            if self.passage.landed:
                self._effects.pruner.apply()

    def _tidy_up(self) -> None:
        while self._afterwards:
            self._afterwards.pop()()

    def _admit(self, place: int, optimizer: Optimizer) -> bool:
        passage = self.passage
        assert passage is not None
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        reading = self._read(optimizer, parameters, gradients)
        if reading is not None:
            passage.readings[place] = reading
            if passage.limits is not None and passage.refused is None:
                searches = isinstance(optimizer, LBFGS)  # a line search visits wild points on purpose
                within = searches or reading.total <= passage.limits[place]
                passage.refused = None if within and math.isfinite(reading.total) else reading
            if passage.settings.clip_norm is not None:
                self._clip(gradients, reading, passage.settings.clip_norm)
        if passage.refused is None and not passage.veto_all:
            passage.landed = True
            return True
        # An optimizer passes over parameters without a gradient. The user's later code gets them back.
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None
            self._afterwards.append(partial(setattr, parameter, "grad", gradient))
        return False

    def _read(
        self, optimizer: Optimizer, parameters: list[torch.Tensor], gradients: list[Any]
    ) -> Reading | None:
        """None when a GradScaler has told a fused optimizer to skip this update."""
        device = self._watched.device
        measured = norms(gradients, device)
        found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if isinstance(found_inf, torch.Tensor):
            measured = measured if scale is None else measured / scale.to(device)
            *each, overflowed = torch.cat([measured, found_inf.to(device).reshape(1)]).tolist()
            if overflowed:
                return None
        else:
            each = measured.tolist()
        sharded = bool(parameters) and is_sharded(parameters[0])
        return Reading(parameters, each, total_norm(gradients, each), sharded)

    @torch.no_grad()
    def _clip(self, gradients: list[Any], reading: Reading, limit: float) -> None:
        total = (
            math.sqrt(self._ranks.sum([reading.total * reading.total])[0])
            if reading.sharded
            else reading.total
        )
        if limit < total < math.inf:
            torch._foreach_mul_([plain_values(gradient) for gradient in gradients], limit / total)

    def _scale_learning_rate(self, optimizer: Optimizer, factor: float) -> None:
        """Only while the update runs, so no scheduler can overwrite the factor or compound it."""
        for group in optimizer.param_groups if factor != 1 else ():
            if group.get("lr") is not None:
                self._afterwards.append(partial(group.__setitem__, "lr", group["lr"]))
                group["lr"] = group["lr"] * factor
