"""Follows optimizers that step from gradient hooks, as recipes do that save the memory of the gradients."""

import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from guard_agents.frontends.unedited import notices
from guard_agents.frontends.unedited.losses import Losses
from guard_agents.frontends.unedited.turns import Turns
from guard_agents.model.stand_in import BackwardStandIn
from guard_agents.model.watched import parameters_of
from guard_agents.tensors.norms import is_finite, norms
from guard_agents.torch_internals import step_calls
from guard_agents.torch_internals.hooks import has_gradient_hooks

_STAND_IN = "_guard_stand_in"


class InBackward:
    """Makes one turn of each backward pass. The first pass only shows which optimizers step in it.

    On an accelerator the hooks run in a thread of their own, so one object serves all threads.
    """

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._stand_in: Callable[[], BackwardStandIn | None] = lambda: None
        """The optimizers hold it, so that it lives no longer than the script's model."""
        self._is_in_turn = False
        self._has_had_turn = False
        self._stepped: list[Optimizer] = []
        self._left_out_at_first = 0

    @property
    def is_in_use(self) -> bool:
        return self._stand_in() is not None

    def before_backward(self, losses: Losses) -> None:
        self._stepped = []
        self._is_in_turn = False
        stand_in = self._stand_in()
        if stand_in is None:
            return
        if self._has_had_turn and not self._turns.is_guarding(stand_in):
            self._stand_in = lambda: None
            return
        stand_in.has_finite_loss = losses.are_finite()
        stand_in.gradient_norms = []
        self._turns.begin_turn(stand_in)
        self._is_in_turn = self._has_had_turn = True

    def before_update(self, optimizer: Optimizer, *, may_veto: bool) -> None:
        """Call this from the pre-hook of a `step` that runs during a backward pass."""
        self._stepped.append(optimizer)
        stand_in = self._stand_in()
        if stand_in is None or not self._is_in_turn:
            if may_veto and _STAND_IN not in vars(optimizer):
                self._judge_first_update(optimizer)
            return
        if stand_in.is_left_out:
            step_calls.give_order(optimizer, step_calls.Order.LEAVE_OUT)
            return
        weights = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
        gradients: list[torch.Tensor] = [weight.grad for weight in weights if weight.grad is not None]
        if weights and vars(optimizer).get(_STAND_IN) == stand_in:
            stand_in.gradient_norms.append((weights, norms(gradients, weights[0].device)))

    def after_backward(self) -> list[Optimizer]:
        """Return the optimizers that have stepped in this pass."""
        stepped = list(dict.fromkeys(self._stepped))
        self._stepped = []
        if self._left_out_at_first:
            notices.say(
                f"left out {self._left_out_at_first} updates in the first backward pass, since their "
                "gradients were NaN or inf. Check the first batch"
            )
            self._left_out_at_first = 0
        stand_in = self._stand_in()
        if stand_in is not None and self._is_in_turn:
            self._is_in_turn = False
            self._turns.end_turn(stand_in, has_updated=bool(stepped))
        return stepped

    def follow(self, stepped: list[Optimizer], unused: list[Optimizer]) -> BackwardStandIn | None:
        """Return a new stand-in, if none of the optimizers that have stepped has one yet.

        Of the `unused` optimizers it takes in those whose weights no batch has reached so far.
        """
        if not stepped or any(_STAND_IN in vars(optimizer) for optimizer in stepped):
            return None
        waiting = [other for other in unused if other not in stepped and _awaits_its_first_hook(other)]
        stand_in = BackwardStandIn(sorted([*stepped, *waiting], key=_place_in(unused)))
        for optimizer in stand_in.inner:
            vars(optimizer)[_STAND_IN] = stand_in
        self._stand_in = weakref.ref(stand_in)
        self._has_had_turn = False
        return stand_in

    def _judge_first_update(self, optimizer: Optimizer) -> None:
        """There is no training yet whose gate could, so each optimizer's own gradients decide."""
        if not all(weight.grad is None or is_finite(weight.grad) for weight in parameters_of(optimizer)):
            step_calls.give_order(optimizer, step_calls.Order.LEAVE_OUT)
            self._left_out_at_first += 1


def _awaits_its_first_hook(optimizer: Optimizer) -> bool:
    weights = parameters_of(optimizer)
    return all(weight.grad is None for weight in weights) and any(map(has_gradient_hooks, weights))


def _place_in(optimizers: list[Optimizer]) -> Callable[[Optimizer], int]:
    """The order in which they were made is the same on all ranks, and in every start of the script."""
    places = {id(optimizer): place for place, optimizer in enumerate(optimizers)}
    return lambda optimizer: places.get(id(optimizer), len(places))
