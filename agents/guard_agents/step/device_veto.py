"""Vetoes a fused optimizer on the device, so that the host need not wait before the update."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from guard_agents.parallel.topology import Topology
from guard_agents.step.agreement import Agreement
from guard_agents.step.context import Gradients, Share, StepContext
from guard_agents.step.foresight import Foresight
from guard_agents.step.update_bound import LARGEST
from guard_agents.tensors.norms import norms, total_norm
from guard_agents.tensors.shards import local


def takes_device_veto(optimizer: Optimizer, parameters: list[torch.Tensor]) -> bool:
    """Not at its first update, which makes its state whatever it is told."""
    is_fused = type(optimizer) in (Adam, AdamW, SGD) and all(
        each.get("fused") for each in optimizer.param_groups
    )
    return is_fused and bool(parameters) and keeps_its_state(optimizer, parameters)


def keeps_its_state(optimizer: Optimizer, parameters: list[torch.Tensor]) -> bool:
    """In an update that it is told to skip."""
    is_stateless = isinstance(optimizer, SGD) and not any(
        group["momentum"] for group in optimizer.param_groups
    )
    return is_stateless or all(map(optimizer.state.get, parameters))


class _Judgement(NamedTuple):
    """What one rank's device makes of an optimizer's gradients."""

    norms: torch.Tensor
    """Of each gradient, unscaled."""
    overflowed: torch.Tensor
    """A GradScaler has told the optimizer to skip, so the norms mean nothing."""
    is_refused: torch.Tensor
    """They have not overflowed, and their norm is over the limit or not finite."""


class DeviceVeto:
    """Makes the gate's decision in flags on the device. The step's read then fills in the context."""

    def __init__(
        self, topology: Topology, agreement: Agreement, foresight: Foresight, device: torch.device
    ) -> None:
        self._topology = topology
        self._agreement = agreement
        self._foresight = foresight
        self._device = device

    def arm(
        self,
        context: StepContext,
        optimizer: Optimizer,
        place: int,
        parameters: list[torch.Tensor],
        later: Mapping[int, list[torch.Tensor]],
        *,
        must_agree: bool,
    ) -> Callable[[], None]:
        """Have the optimizer skip if this update is to be vetoed. Returns a clean-up for after the update.

        `later` holds the parameters of the optimizers that are yet to step.
        """
        assert context.limits is not None
        gradients = self._topology.gradients_of(parameters)
        if context.has_judged_gradients:
            self._foresight.learn(place, parameters)
        judged = _judge(optimizer, norms(gradients, self._device), context.limits[place])
        is_vetoed = judged.is_refused
        for objection in self._objections(context, later):
            is_vetoed = is_vetoed | objection
        if context.forecast is not None:
            square = self._topology.share_on_device(parameters, judged.norms.double())
            square.masked_fill_(judged.overflowed, 0)
            share = Share(square, self._topology.splits_gradients, has_stepped=~judged.overflowed)
            context.forecast.shares[place] = share
            if must_agree:
                is_vetoed = self._agreement.on_update_unread(context, is_vetoed, share)
        is_skipped = is_vetoed | judged.overflowed
        if context.forecast is not None:
            context.forecast.doubts.append(is_skipped)

        # The gate counts this update as landed until the read. What it knew before is the truth.
        had_landed = None if context.unread_updates else context.landed
        on_read = partial(self._on_read, context, place, parameters, gradients, had_landed)
        flags = torch.stack([judged.overflowed, judged.is_refused, is_vetoed])
        context.reads.later(on_read, [judged.norms], [flags])
        context.unread_updates.add(place)
        context.unread_veto = is_vetoed
        return _skip_if(optimizer, is_skipped)

    def _objections(
        self, context: StepContext, later: Mapping[int, list[torch.Tensor]]
    ) -> list[torch.Tensor]:
        """Return the flags by which an earlier update, or the gradients of a later one, veto this one."""
        assert context.limits is not None
        flags = [] if context.unread_veto is None else [context.unread_veto]
        for place, parameters in later.items():
            self._foresight.glimpse(place, parameters)
            if parameters and self._foresight.is_worth_reading(place):
                measured = norms(self._topology.gradients_of(parameters), self._device)
                will_fail = ~_is_within(measured, self._foresight.limit_for(place, context.limits[place]))
                context.reads.later(partial(self._on_foreseen, place), [will_fail])
                flags.append(will_fail)
        return flags

    def _on_foreseen(self, place: int, will_fail: list[float]) -> None:
        if any(will_fail):
            self._foresight.expect_to_fail(place)

    def _on_read(
        self,
        context: StepContext,
        place: int,
        parameters: list[torch.Tensor],
        gradients: list[torch.Tensor],
        had_landed: bool | None,
        each: list[float],
        flags: list[float],
    ) -> None:
        overflowed, is_refused, is_vetoed = flags
        context.unread_updates.discard(place)
        context.unread_veto = None
        if context.forecast is not None:
            del context.forecast.shares[place]
        if had_landed is not None:
            context.landed = had_landed
        context.landed |= not (overflowed or is_vetoed)
        context.vetoed |= bool(is_vetoed)
        if overflowed:
            return
        # A norm that overflowed is taken again, but by now the script may have zeroed its gradient.
        total = total_norm(gradients, each)
        total = total if total >= LARGEST else math.hypot(*each)
        share = self._topology.share_of_square(parameters, each, total)
        reading = Gradients(parameters, each, total, share, self._topology.splits_gradients)
        context.gradients[place] = reading
        if is_refused:
            context.refused = context.refused or reading
        else:
            self._foresight.note_sound(place)


def _judge(optimizer: Optimizer, measured: torch.Tensor, limit: float) -> _Judgement:
    scale = getattr(optimizer, "grad_scale", None)
    if scale is not None:
        measured = measured / local(scale).to(measured.device)
    is_sound = _is_within(measured, limit)
    found_inf = getattr(optimizer, "found_inf", None)
    if found_inf is None:
        return _Judgement(measured, torch.zeros_like(is_sound), ~is_sound)
    overflowed = local(found_inf).to(measured.device).reshape(()) != 0
    return _Judgement(measured, overflowed, ~(is_sound | overflowed))


def _is_within(measured: torch.Tensor, limit: float) -> torch.Tensor:
    """NaN and inf are within no limit."""
    is_within: torch.Tensor = torch.linalg.vector_norm(measured) <= min(
        limit, torch.finfo(measured.dtype).max
    )
    return is_within


def _skip_if(optimizer: Optimizer, flag: torch.Tensor) -> Callable[[], None]:
    """Set the flag by which a GradScaler skips an update. Returns a function that takes it off again."""
    theirs = getattr(optimizer, "found_inf", None)
    vars(optimizer)["found_inf"] = flag.float()
    if theirs is None:
        return partial(delattr, optimizer, "found_inf")
    return partial(setattr, optimizer, "found_inf", theirs)
