"""Stands in front of each optimizer: vetoes a bad update, and applies the guard's settings to a good one."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.parallel.topology import Topology
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.context import Gradients, StepContext
from guard_agents.tensors.norms import norms, plain_values, total_norm
from guard_agents.tensors.shards import is_sharded
from guard_agents.torch_internals.tensors import foreach_scale

Closure = Callable[[], Any]
BeforeUpdate = Callable[[Optimizer, Closure | None], Closure | None]


class Gate:
    """While it is closed, the optimizers step unhindered."""

    def __init__(
        self, watched: Watched, applier: SettingsApplier, topology: Topology, ranks: Collectives
    ) -> None:
        self._watched = watched
        self._applier = applier
        self._topology = topology
        self._ranks = ranks
        self._places = {id(optimizer): place for place, optimizer in enumerate(watched.optimizers.values())}
        self._context: StepContext | None = None
        self._depth = 0
        self._afterwards: list[Callable[[], None]] = []

    @property
    def optimizer_count(self) -> int:
        return len(self._places)

    @contextmanager
    def hooked(self, before_update: BeforeUpdate) -> Iterator[None]:
        def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
            checked = before_update(optimizer, closure if callable(closure) else None)
            return checked and (args[:1], {**kwargs, "closure": checked})

        def after(*_: Any) -> None:
            self.after_update()

        with ExitStack() as hooks:
            for optimizer in self._watched.optimizers.values():
                hooks.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(before)))
                hooks.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(after)))
            yield

    def open(self, context: StepContext) -> None:
        self._context = context

    def close(self) -> None:
        """Also tidies up after an update that raised."""
        self._context, self._depth = None, 0
        self._tidy_up()

    @collective
    def before_update(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """Returns the closure to use in place of the user's, whose gradients do not exist yet."""
        if (context := self._context) is None:
            return None
        self._depth += 1
        if self._depth > 1:  # a subclass's `step` has called its parent's
            return None
        self._scale_learning_rate(optimizer, context.settings.lr_factor)
        if closure is None:
            if self._admit(context, optimizer) and self._applier.uses_masters(context.settings):
                self._afterwards.append(self._applier.swap_in_masters(optimizer))
            return None

        @collective
        def checked_closure() -> Any:
            loss = closure()
            self._admit(context, optimizer)
            return loss

        context.landed |= isinstance(optimizer, LBFGS)  # it counts even the evaluations that we veto
        return checked_closure

    def after_update(self) -> None:
        if self._context is None:
            return
        self._depth -= 1
        if self._depth == 0:
            self._tidy_up()
            if self._context.landed:
                self._applier.apply_masks()

    def _tidy_up(self) -> None:
        while self._afterwards:
            self._afterwards.pop()()

    def _admit(self, context: StepContext, optimizer: Optimizer) -> bool:
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        if (read := self._read(optimizer, parameters, gradients)) is not None:
            place = self._places[id(optimizer)]
            context.gradients[place] = read
            if context.limits is not None and context.refused is None:
                searches = isinstance(optimizer, LBFGS)  # a line search visits wild points on purpose
                within = searches or read.total <= context.limits[place]
                context.refused = None if within and math.isfinite(read.total) else read
            if context.settings.clip_norm is not None:
                self._clip(gradients, read, context.settings.clip_norm)
        if context.refused is None and not context.veto_all:
            context.landed = True
            return True
        # An optimizer passes over parameters without a gradient. The user's later code gets them back.
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None
            self._afterwards.append(partial(setattr, parameter, "grad", gradient))
        return False

    def _read(
        self, optimizer: Optimizer, parameters: list[torch.Tensor], gradients: list[Any]
    ) -> Gradients | None:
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
        copies = self._topology.copies(parameters[0]) if parameters else 1
        sharded = bool(parameters) and is_sharded(parameters[0])
        return Gradients(parameters, each, total_norm(gradients, each), copies, sharded)

    @torch.no_grad()
    def _clip(self, gradients: list[Any], read: Gradients, limit: float) -> None:
        total = math.sqrt(self._ranks.sum([read.total * read.total])[0]) if read.sharded else read.total
        if limit < total < math.inf:
            foreach_scale([plain_values(gradient) for gradient in gradients], limit / total)

    def _scale_learning_rate(self, optimizer: Optimizer, factor: float) -> None:
        """Only while the update runs, so no scheduler can overwrite the factor or compound it."""
        for group in optimizer.param_groups if factor != 1 else ():
            if group.get("lr") is not None:
                self._afterwards.append(partial(group.__setitem__, "lr", group["lr"]))
                group["lr"] = group["lr"] * factor
