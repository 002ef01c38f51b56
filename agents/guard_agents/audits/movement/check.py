"""Samples what should move and what should not, and hands that to the rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from guard.records import Incident, Kind, Settings
from guard_agents.audits.audit import Audit
from guard_agents.audits.movement.averages import HalfAverages, UnwatchedCopies
from guard_agents.audits.movement.order import Orders
from guard_agents.audits.movement.remembered import RememberedStates
from guard_agents.audits.movement.statistics import TeacherStatistics
from guard_agents.audits.movement.weights import TrainedWeights
from guard_agents.audits.taps import Taps, listen_for_good, may_add_operations
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.runner import StepResult
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.torch_internals.call_points import SAVE

_EARLY_STEPS = 200


class Movement(Audit):
    """Looks at tensors in a window's sampled steps, and at a state or an order when it is asked for."""

    is_continuous = True

    def __init__(self, watched: Watched, applier: SettingsApplier, tell: Callable[[Incident], Any]) -> None:
        """`tell` takes a warning that cannot wait for a window, since the script may end before the next."""
        self._watched = watched
        self._applier = applier
        self._tell = tell
        self._weights: TrainedWeights | None = None
        self._averages = HalfAverages(watched)
        self._statistics = TeacherStatistics(watched)
        self._unwatched: UnwatchedCopies | None = None
        self._remembered = RememberedStates(watched)
        self._orders = Orders()
        self._next_step: int | None = None
        self._first_step = 0
        self._is_early = True

    def compare_copies_with(self, saved_state: Callable[[], Any]) -> None:
        """Also warn of an average of the weights that is no part of this state."""
        self._unwatched = UnwatchedCopies(self._watched, saved_state)

    def open(self, step: int, settings: Settings) -> list[Incident]:
        if self._next_step is None:
            self._next_step = self._first_step = step
            listen_for_good(nn.Module, "state_dict", self._on_state_dict)
            listen_for_good(nn.Module, "load_state_dict", self._on_load)
            listen_for_good(*SAVE, self._on_save)
            listen_for_good(DataLoader, "__iter__", self._on_pass)
        with_masters = self._applier.uses_masters(settings)
        self._weights = TrainedWeights(self._watched, with_masters=with_masters, safely=self.safely)
        self._statistics = TeacherStatistics(self._watched)
        self._is_early = step - self._first_step <= _EARLY_STEPS
        self._averages.open(step - self._first_step)
        return []

    def listen(self, taps: Taps) -> None:
        if self._weights is not None:
            self._weights.begin_look()
        self._averages.look()
        if self._is_early and self._statistics.begin_look():
            listener = partial(self.safely, self._statistics.note_call)
            taps.on_function(torch, "batch_norm", listener, needs_gradient=False)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._weights is not None and not is_capturing():
            self._weights.before_update(optimizer)

    def after_step(self, result: StepResult) -> list[Incident]:
        step = result.context.index
        jump = 0 if self._next_step is None else step - self._next_step
        self._next_step = step + 1
        if self._weights is not None:
            self._weights.after_step(result)
        for incident in self._orders.after_step(step, jump):
            self._tell(incident)
        return self._unwatched.after_step(step, jump) if self._unwatched else []

    def summary(self) -> bool:
        return True

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        if self._weights is None or Kind.LEARNING_RATE in explained:
            return []
        weights = self._weights.written_back(step) + self._weights.rounded_away(step)
        return weights + self._averages.left_behind(step) + self._statistics.left_out(step)

    def close(self) -> None:
        if self._weights is not None:
            self._weights.close()
        self._weights = None

    def _on_state_dict(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: Any) -> None:
        if len(args) == 1:
            self._follow(self._remembered.note_taken, args[0], state, self._next_step)

    def _on_load(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        self._follow(self._judge_use, args[1] if len(args) > 1 else kwargs.get("state_dict"), args[0])

    def _on_save(self, args: tuple[Any, ...], *_: Any) -> None:
        self._follow(self._judge_use, args[0], None)

    def _on_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any], iterator: Any) -> None:
        self._follow(self._orders.note_pass, args[0], iterator)

    def _follow(self, work: Callable[..., object], *arguments: Any) -> None:
        if may_add_operations(self.barrier):
            self.safely(work, *arguments)

    def _judge_use(self, state: Any, loaded_into: nn.Module | None) -> None:
        if incident := self._remembered.judge_use(state, self._next_step or 0, loaded_into):
            self._tell(incident)
