"""Stands in front of each optimizer: vetoes a bad update, and applies the guard's settings to a good one."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.optim import LBFGS, Optimizer

from guard_agents.comm.barrier import SUPERVISION, Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.model.optimizer_adapter import OptimizerAdapter
from guard_agents.model.optimizer_adapters import has_line_search
from guard_agents.model.stand_in import BackwardStandIn
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.parallel.topology import Topology
from guard_agents.remedies.rate_cut import RateCut
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.agreement import Agreement
from guard_agents.step.context import ANY_FINITE, Gradients, StepContext
from guard_agents.step.device_veto import DeviceVeto, keeps_its_state, takes_device_veto
from guard_agents.step.foresight import Foresight
from guard_agents.step.update_bound import LARGEST, UpdateBound
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.tensors.norms import norms, total_norm
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.torch_internals.optimizers import takes_hooks
from guard_agents.torch_internals.step_calls import (
    CutShort,
    Listener,
    Order,
    count_step_hooks,
    is_nested_step,
    listen,
)

T = TypeVar("T")

VETO = Part(
    "check of updates",
    "Every update is applied, also one with NaN or inf, and at the script's own learning rate",
)

_OWN_HOOKS = 2

Closure = Callable[[], Any]
BeforeUpdate = Callable[[Optimizer, Closure | None], Closure | None]


class _Admission(Enum):
    """What the gate makes of one set of gradients."""

    ADMITTED = auto()
    VETOED = auto()
    IDLE = auto()
    """A GradScaler has told the optimizer to skip, so the call goes through and changes nothing."""


@dataclass(slots=True)
class _Update:
    """The outermost call of `step` that is running."""

    adapter: OptimizerAdapter
    called: Optimizer
    """The watched optimizer, or one inside it that the script steps by itself."""
    rate: RateCut
    has_closure: bool
    loss: Any = None
    """What the closure last returned."""
    is_told_apart: bool = False
    """The script has step hooks, and what they write is not taken for a part of the update."""
    was_admitted: bool = False
    was_vetoed: bool = False
    weights_before: torch.Tensor | None = None
    """Samples, for the check that a veto has moved nothing."""


class Gate:
    """While it is closed, the optimizers step unhindered."""

    def __init__(
        self,
        barrier: Barrier,
        watched: Watched,
        applier: SettingsApplier,
        topology: Topology,
        bound: UpdateBound,
        ranks: Collectives,
    ) -> None:
        self._barrier = barrier
        self._bound = bound
        self._watched, self.device = watched, watched.device
        self._applier = applier
        self._topology = topology
        self._ranks = ranks
        adapters = list(enumerate(watched.adapters))
        self._places = {id(part): place for place, adapter in adapters for part in adapter.parts()}
        self._places |= {id(adapter.optimizer): place for place, adapter in adapters}
        self._are_all_known = all(adapter.is_known for adapter in watched.adapters)
        self._updates_in_backward = any(
            isinstance(one.optimizer, BackwardStandIn) for one in watched.adapters
        )
        self._foresight = Foresight()
        self.agreement = Agreement(ranks, len(adapters))
        self._device_veto = DeviceVeto(topology, self.agreement, self._foresight, self.device)
        self._context: StepContext | None = None
        self._update: _Update | None = None
        self.before_landing: Callable[[], None] = lambda: None
        """Called just before weights or optimizer state change."""
        self.after_landing: Callable[[], None] = lambda: None
        """Called once they have changed, and the masks are applied."""
        self.on_suspicion: Callable[[], None] = lambda: None
        """Called where an update is left out for gradients that are finite, so that it may yet be made."""
        self._afterwards: list[Callable[[], None]] = []
        self._listener = Listener(
            torch.compiler.disable(partial(self._behind_barrier, self._after_pre_hooks)),
            torch.compiler.disable(partial(self._behind_barrier, self._before_post_hooks)),
        )

    @property
    def optimizer_count(self) -> int:
        return len(self._watched.adapters)

    @contextmanager
    def hooked(self, before_update: BeforeUpdate) -> Iterator[None]:
        def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            return as_step_hook(before_update, optimizer, args, kwargs)

        def after(*_: Any) -> None:
            self.after_update()

        with ExitStack() as hooks:
            for optimizer in filter(takes_hooks, self._watched.optimizers_and_parts()):
                hooks.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(before)))
                hooks.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(after)))
            yield

    def open(self, context: StepContext) -> None:
        self._context = context
        self._foresight.begin_step()

    def close(self) -> None:
        """Also tidies up after an update that raised."""
        self._context = None
        self._tidy_up()

    def before_update(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """Judge the call of `step` that begins, and leave it out if it is vetoed.

        A closure's gradients do not exist yet, so this returns another one, which judges them.
        """
        return self._behind_barrier(partial(self._begin_update, optimizer, closure))

    def after_update(self) -> None:
        """End the innermost call of `step`, and after the outermost check what it did."""
        self._behind_barrier(self._end_update)

    def _behind_barrier(self, work: Callable[[], T]) -> T | None:
        """The gate runs inside the script's own call, and is tried once more when supervision has ended."""
        return self._barrier.essential(SUPERVISION, work, partial(self._barrier.alone, VETO, work))

    def _begin_update(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        context = self._context
        if context is None or is_capturing():  # the graph's replays are then like updates by hand
            return None
        if self._update is not None:
            if is_nested_step():  # a container steps an optimizer inside it, or a subclass its parent
                self._update.rate.enter(optimizer)
                return None
            self._tidy_up()  # the last call raised, and the script has caught that
        adapter = self._watched.adapters[self._places[id(optimizer)]]
        rate = RateCut(adapter, context.settings.lr_factor)
        update = self._update = _Update(adapter, optimizer, rate, has_closure=closure is not None)
        rate.enter(optimizer)
        # `OptimizerUse` has one more on each of several optimizers.
        own_hooks = _OWN_HOOKS + (self.optimizer_count > 1 and optimizer is adapter.optimizer)
        if count_step_hooks(optimizer) > own_hooks and not self._writes_after_update(context):
            update.is_told_apart = listen(optimizer, self._listener)
        if closure is not None:
            return self._checked(context, update, closure)
        admission = self._admit(context, update)
        if admission is _Admission.VETOED:
            update.weights_before = spot_sample(adapter.weights())
            adapter.give_order(optimizer, Order.LEAVE_OUT)
        elif admission is _Admission.ADMITTED:
            self._applier.on_admission(context.settings, adapter)
        return None

    def _writes_after_update(self, context: StepContext) -> bool:
        """Tell whether the guard's own masks or master weights complete the update, after all hooks."""
        return self._applier.sparsity is not None or self._applier.uses_masters(context.settings)

    def _after_pre_hooks(self) -> None:
        if self._update is not None and self._update.was_admitted and self._barrier.is_on(SUPERVISION):
            self.before_landing()

    def _before_post_hooks(self) -> None:
        if self._update is not None and self._update.was_admitted and self._barrier.is_on(SUPERVISION):
            self.after_landing()

    def _end_update(self) -> None:
        context, update = self._context, self._update
        if context is None or update is None:
            return
        if update.rate.is_nested and is_nested_step():
            update.rate.leave()
            return
        if isinstance(update.called, BackwardStandIn) and update.called.gradient_norms:
            self._read_afterwards(context, update.called)
        self._bound.after_update(update.adapter.optimizer)
        update.rate.leave_all()
        was_called = update.adapter.withdraw_order(update.called) or update.has_closure
        if update.was_vetoed:
            if was_called and _has_moved(update):
                context.landed = context.veto_failed = True
        elif update.was_admitted and not update.adapter.is_known:
            self._measure_remedies(context, update)
        self._tidy_up()
        if context.landed:
            self._applier.apply_masks()
            if self._barrier.is_on(SUPERVISION) and not (update.is_told_apart and update.was_admitted):
                self.after_landing()

    def note_own_scaling(self, context: StepContext) -> None:
        """Call this after the step. An engine leaves out a non-finite update before it gets here."""
        if (scaling := self._topology.own_scaling()) is None:
            return
        context.scale = scaling.scale
        if scaling.skipped and scaling.scale is not None:
            context.overflowed = True
        elif scaling.skipped:
            context.refused = context.gradients[0] = self._as_a_whole([], math.inf)

    def _tidy_up(self) -> None:
        if self._update is not None:
            self._update.adapter.withdraw_order(self._update.called)
            self._update.rate.leave_all()
            self._update = None
            self._applier.end_update()
        while self._afterwards:
            self._afterwards.pop()()

    def _checked(self, context: StepContext, update: _Update, closure: Closure) -> Closure:
        if not update.adapter.is_known:  # it may move its weights before it calls the closure
            update.weights_before = spot_sample(update.adapter.weights())
        update.adapter.give_order(update.called, Order.MAY_BE_CUT_SHORT)

        def judge_closure(loss: Any) -> None:
            if update.was_admitted and has_line_search(update.called):
                return
            update.loss = loss
            if self._behind_barrier(partial(self._admit, context, update)) is _Admission.VETOED:
                raise CutShort(loss)

        admit = torch.compiler.disable(judge_closure)

        def checked_closure() -> Any:
            loss = closure()
            admit(loss)
            return loss

        return checked_closure

    def _measure_remedies(self, context: StepContext, update: _Update) -> None:
        if self._barrier.is_on(SUPERVISION) and (self._ranks.size == 1 or self._agrees_before_update):
            closure = (lambda: update.loss) if update.has_closure else None
            self._applier.measure_effects(update.adapter, update.rate.entered, context.settings, closure)

    @property
    def _agrees_before_update(self) -> bool:
        """All ranks or none leave out a `step` that may hold collectives, or that the loss decides on."""
        may_differ = self._updates_in_backward or not self._are_all_known
        must_agree = may_differ and self._ranks.size > 1 and self._topology.steps_together
        return self._topology.agrees_before_update or must_agree

    def _admit(self, context: StepContext, update: _Update) -> _Admission:
        admission = self._judge_gradients(context, update)
        if admission is _Admission.VETOED:
            update.was_vetoed = True
            is_finite = context.refused is not None and math.isfinite(context.refused.total)
            if is_finite and self._barrier.is_on(SUPERVISION):
                self.on_suspicion()
        elif admission is _Admission.ADMITTED:
            update.was_admitted = context.landed = True
            awaits_pre_hooks = update.is_told_apart and not update.has_closure
            if self._barrier.is_on(SUPERVISION) and not awaits_pre_hooks:
                self.before_landing()
        elif self._barrier.is_on(SUPERVISION):
            # A fused optimizer that is told to skip counts its steps up and down again, which is no edit.
            self.before_landing()
            self._afterwards.append(self.after_landing)
        return admission

    def _judge_gradients(self, context: StepContext, update: _Update) -> _Admission:
        optimizer = update.adapter.optimizer
        if isinstance(optimizer, BackwardStandIn):
            return self._judge_loss(context, optimizer)
        place, parameters = self._places[id(optimizer)], _fed(update.adapter)
        if self._may_leave_it_to_the_device(context, place) and takes_device_veto(optimizer, parameters):
            later = self._yet_to_step(context, optimizer)
            disarm = self._device_veto.arm(
                context, optimizer, place, parameters, later, must_agree=self._agrees_before_update
            )
            self._afterwards.append(disarm)
            return _Admission.ADMITTED
        context.reads.finish()
        later = self._yet_to_step(context, optimizer)
        telling = {at: fed for at, fed in later.items() if self._foresight.is_worth_reading(at)}
        known = self._topology.known_norm(optimizer)
        read, *ahead = self._read(update.called, [[] if known else parameters, *telling.values()])
        if known is not None:
            read = self._as_a_whole(parameters_of(optimizer), known.total)
        foreseen = {at: each for at, each in zip(telling, ahead, strict=True) if each is not None}
        if read is not None:
            self._judge(context, optimizer, read, parameters)
        self._look_ahead(context, later, foreseen)
        norm = self._agreed_norm(context, place, foreseen)
        self._applier.on_gradients(context.settings, update.adapter, known.clipped if known else norm)
        if context.vetoed or context.veto_all:
            return _Admission.VETOED
        is_idle = read is None and keeps_its_state(optimizer, parameters)
        return _Admission.IDLE if is_idle else _Admission.ADMITTED

    def _judge_loss(self, context: StepContext, stand_in: BackwardStandIn) -> _Admission:
        """Updates during the backward pass begin before the gradients are known, so the loss decides."""
        context.reads.finish()
        if not stand_in.has_finite_loss and context.limits is not None:
            context.refused = context.refused or self._as_a_whole([], math.inf)
            context.vetoed = True
        self._agreed_norm(context, self._places[id(stand_in)], {})
        return _Admission.VETOED if context.vetoed or context.veto_all else _Admission.ADMITTED

    def _read_afterwards(self, context: StepContext, stand_in: BackwardStandIn) -> None:
        """The norms were taken one by one, before the script freed each gradient."""
        parameters = [weight for weights, _ in stand_in.gradient_norms for weight in weights]
        each = self._to_host(torch.cat([measured.to(self.device) for _, measured in stand_in.gradient_norms]))
        total = math.hypot(*each)
        share = self._topology.share_of_square(parameters, each, total)
        context.gradients[self._places[id(stand_in)]] = Gradients(parameters, each, total, share, False)

    def _may_leave_it_to_the_device(self, context: StepContext, place: int) -> bool:
        """On a CPU there is no wait to save. Whatever else happens at an update has to know the verdict."""
        if self.device.type == "cpu" or context.limits is None or context.vetoed or context.veto_all:
            return False
        if place in context.gradients or place in context.unread_updates:
            return False
        can_agree_on_device = context.forecast is not None and self.optimizer_count == 1
        if self._agrees_before_update and self._ranks.size > 1 and not can_agree_on_device:
            return False
        if self._applier.acts_on_updates(context.settings) or self._topology.owns_weights:
            return False
        return context.limits[place] < LARGEST or context.limits[place] == ANY_FINITE

    def _judge(
        self, context: StepContext, optimizer: Optimizer, read: Gradients, parameters: list[torch.Tensor]
    ) -> None:
        place = self._places[id(optimizer)]
        is_first, context.gradients[place] = not context.gradients, read
        if context.limits is None:
            return
        searches = isinstance(optimizer, LBFGS)  # it sizes its own steps, whatever the gradient's norm
        is_sound = math.isfinite(read.total) and (searches or read.total <= context.limits[place])
        read.sharded &= not searches
        if not is_first:
            self._foresight.learn(place, parameters)
        if is_sound:
            self._foresight.note_sound(place)
        else:
            context.refused, context.vetoed = context.refused or read, True

    def _yet_to_step(self, context: StepContext, optimizer: Optimizer) -> dict[int, list[torch.Tensor]]:
        """At a step's first update, what the other optimizers have gradients for.

        Under a GradScaler those may overflow by themselves, and the first update is then meant to land.
        """
        if context.has_judged_gradients or context.limits is None or self._watched.scalers:
            return {}
        if self.optimizer_count == 1:
            return {}
        return {
            at: _fed(other)
            for at, other in enumerate(self._watched.adapters)
            if not (other.optimizer is optimizer or isinstance(other.optimizer, LBFGS))
        }

    def _look_ahead(
        self, context: StepContext, later: dict[int, list[torch.Tensor]], foreseen: dict[int, Gradients]
    ) -> None:
        for place, parameters in later.items():
            assert context.limits is not None
            self._foresight.glimpse(place, parameters)
            total = foreseen[place].total if place in foreseen else 0.0
            if not math.isfinite(total) or total > self._foresight.limit_for(place, context.limits[place]):
                self._foresight.expect_to_fail(place)
                context.vetoed = True

    def _agreed_norm(self, context: StepContext, place: int, foreseen: dict[int, Gradients]) -> float | None:
        """Of this optimizer's gradients. Where ranks hold different ones, a veto of any is a veto of all."""
        read = context.gradients.get(place)
        if not self._agrees_before_update or context.limits is None:
            return None if read is None else read.total
        final = {at: each for at, each in foreseen.items() if self._foresight.has_final_size(at)}
        verdict = self.agreement.on_update(context, final | context.gradients)
        context.vetoed |= verdict.failed
        context.veto_all |= verdict.leaves_out
        return None if read is None else verdict.grad_norms[place]

    def _read(self, optimizer: Optimizer, groups: list[list[torch.Tensor]]) -> list[Gradients | None]:
        """In one read from the device. None when a GradScaler has told a fused optimizer to skip."""
        device, topology = self._watched.device, self._topology
        gradients = topology.gradients_of([parameter for group in groups for parameter in group])
        measured = norms(gradients, device)
        found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if isinstance(found_inf, torch.Tensor):
            measured = measured if scale is None else measured / scale.to(device)
            *values, overflowed = self._to_host(torch.cat([measured, found_inf.to(device).reshape(1)]))
            if overflowed:
                return [None] * len(groups)
        else:
            values = self._to_host(measured)
        readings: list[Gradients | None] = []
        tensors, sizes = iter(gradients), iter(values)
        for group in groups:
            each = list(islice(sizes, len(group)))
            total = total_norm(list(islice(tensors, len(group))), each)
            share = topology.share_of_square(group, each, total)
            readings.append(Gradients(group, each, total, share, topology.splits_gradients))
        return readings

    def _to_host(self, vector: torch.Tensor) -> list[float]:
        return self._ranks.waiter.fetch(vector).result().tolist()

    def _as_a_whole(self, parameters: list[torch.Tensor], total: float) -> Gradients:
        """Where only the total is known, and every rank knows it."""
        return Gradients(parameters, [0.0] * len(parameters), total, total * total / self._ranks.size, False)


def as_step_hook(before_update: BeforeUpdate, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Takes and gives the arguments of `optimizer.step` as a pre-hook does."""
    closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
    checked = before_update(optimizer, closure if callable(closure) else None)
    return checked and (args[:1], {**kwargs, "closure": checked})


def _has_moved(update: _Update) -> bool:
    """Tell whether a vetoed call has changed the weights, as one that evaluates its closure twice may."""
    if update.weights_before is None:
        return update.was_admitted
    now = spot_sample(update.adapter.weights())
    return not torch.allclose(now, update.weights_before, rtol=0, atol=0, equal_nan=True)


def _fed(adapter: OptimizerAdapter) -> list[torch.Tensor]:
    return [parameter for parameter in adapter.weights() if parameter.grad is not None]
