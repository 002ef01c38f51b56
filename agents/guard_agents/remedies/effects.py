"""Measures whether a remedy, such as a lower rate, changes what an optimizer does."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from guard.policy import remedies
from guard.policy.remedies.contract import MeasuredRemedy
from guard.records import Action, Settings
from guard_agents.model.optimizer_adapter import OptimizerAdapter
from guard_agents.model.watched import Watched
from guard_agents.remedies.pending_update import AdaptedUpdate
from guard_agents.remedies.rate_cut import RateCut
from guard_agents.tensors.rng import preserved_rng
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.tensors.subclasses import leaves
from guard_agents.tensors.trees import tensors_in
from guard_agents.torch_internals.hooks import unseen_by_autograd
from guard_agents.torch_internals.step_calls import without_step_hooks

MOST_MEASURED_WEIGHTS = 2**26
"""The measurement takes a copy of the weights, gradients and state on the host: about 1 GB for these."""
_LEAST_CHANGE = 1e-3
"""As a share of the update. Rounding changes it by less."""

Closure = Callable[[], Any]


class _Outcome(NamedTuple):
    """Samples of what one update did."""

    update: torch.Tensor
    state: torch.Tensor


class Effects:
    """Knows which remedies this rank's optimizers ignore.

    An optimizer may keep its rate elsewhere than in its groups, or adapt it away. So when a remedy first
    applies to one that is not known, the next update is rehearsed with and without it, and taken back.
    """

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._is_ignored: dict[tuple[int, Action], bool] = {}

    def ignored(self) -> list[Action]:
        """Return the remedies that were shown to change the update of no optimizer."""
        optimizers = self._watched.optimizers.values()
        return [
            remedy.action
            for remedy in remedies.REMEDIES
            if isinstance(remedy, MeasuredRemedy)
            if optimizers and all(self._is_ignored.get((id(each), remedy.action)) for each in optimizers)
        ]

    def measure(
        self, adapter: OptimizerAdapter, stepped: list[Optimizer], settings: Settings, closure: Closure | None
    ) -> None:
        """Call this after a real update, with the rates given back. Every rank that updated has to.

        `stepped` are the optimizers that took part, outermost first. `closure` stands in for the script's,
        if that passed one, and must compute nothing.
        """
        for remedy, value in remedies.in_force(settings):
            key = (id(adapter.optimizer), remedy.action)
            if not isinstance(remedy, MeasuredRemedy) or key in self._is_ignored:
                continue
            self._is_ignored[key] = False
            arguments = [] if closure is None else [closure]
            step = partial(type(stepped[0]).step, stepped[0], *arguments)
            if _can_rehearse(adapter, step):
                parts = list(dict.fromkeys([*adapter.parts(), *stepped]))
                with self._taken_back(parts):
                    plain = _outcome_of(step, adapter, parts)
                with self._taken_back(parts), ExitStack() as undo:
                    remedy.rehearse(_Rehearsal(adapter, stepped, undo), value)
                    remedied = _outcome_of(step, adapter, parts)
                self._is_ignored[key] = _are_alike(plain, remedied)

    @contextmanager
    def _taken_back(self, parts: list[Optimizer]) -> Iterator[None]:
        with preserved_rng(self._watched.device), without_step_hooks(parts):
            image = _Image(parts)
            # Version counters that moved would pass for a write of the script's.
            with unseen_by_autograd(image.tensors):
                try:
                    yield
                finally:
                    image.restore()


class _Rehearsal(AdaptedUpdate):
    """An update that is measured and then taken back."""

    def __init__(self, adapter: OptimizerAdapter, stepped: list[Optimizer], undo: ExitStack) -> None:
        super().__init__(adapter, None, undo)
        self._stepped = stepped

    def scale_rates(self, factor: float) -> None:
        """Apply a cut as the gate does. The hooks go when the optimizers get their own back."""
        cut = RateCut(self._adapter, factor)
        for optimizer in dict.fromkeys(self._stepped):
            optimizer.register_step_pre_hook(lambda part, *_: cut.enter(part))
            optimizer.register_step_post_hook(lambda *_: cut.leave())


class _Image:
    """A copy of all that optimizers hold: weights, gradients, state, counters and schedulers of their own."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.tensors: list[torch.Tensor] = []
        self._seen: set[int] = set()
        self._restorers: list[Callable[[], object]] = []
        self._add(optimizers)

    @torch.no_grad()
    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def _add(self, thing: Any) -> None:
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        held: Any = ()
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
            values = [leaf.to("cpu", copy=True) for leaf in _memory_of(thing)]
            gradient = thing.grad if thing.is_leaf else None
            self._restorers.append(partial(_restore_tensor, thing, values, gradient))
            held = [gradient]
        elif isinstance(thing, torch.Generator):
            self._restorers.append(partial(thing.set_state, thing.get_state()))
        elif isinstance(thing, Optimizer | LRScheduler):
            held = [vars(thing)]
        elif isinstance(thing, dict):
            self._restorers += [thing.clear, partial(thing.update, dict(thing))]
            held = list(thing.values())
        elif isinstance(thing, list):
            self._restorers += [thing.clear, partial(thing.extend, list(thing))]
            held = thing
        elif isinstance(thing, tuple):
            held = thing
        for each in held:
            self._add(each)


def _memory_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    return list(leaves(tensor.detach()))


def _restore_tensor(tensor: torch.Tensor, values: list[torch.Tensor], gradient: torch.Tensor | None) -> None:
    for leaf, saved in zip(_memory_of(tensor), values, strict=True):
        leaf.copy_(saved)
    if gradient is not None:
        tensor.grad = gradient


def _can_rehearse(adapter: OptimizerAdapter, step: "partial[Any]") -> bool:
    """The answer is the same on all ranks, since an optimizer's `step` may hold collectives."""
    weights = adapter.weights()
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    try:
        inspect.signature(step.func).bind(*step.args)
    except TypeError:  # it takes arguments that only the script knows
        return False
    is_dense = bool(gradients) and all(gradient.layout is torch.strided for gradient in gradients)
    return is_dense and sum(weight.numel() for weight in weights) <= MOST_MEASURED_WEIGHTS


def _outcome_of(step: Closure, adapter: OptimizerAdapter, parts: list[Optimizer]) -> _Outcome:
    before = spot_sample(adapter.weights())
    step()
    states = [list(getattr(part, "state", {}).values()) for part in parts]
    state = spot_sample([tensor for _, tensor in tensors_in(states)])
    return _Outcome(spot_sample(adapter.weights()) - before, state)


def _are_alike(plain: _Outcome, remedied: _Outcome) -> bool:
    """A remedy may reach the weights only through the state, one update later."""
    change = (remedied.update - plain.update).norm()
    return torch.equal(plain.state, remedied.state) and bool(change < _LEAST_CHANGE * plain.update.norm())
