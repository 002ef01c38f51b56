"""The layouts of one job, as one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from guard_agents.comm.collectives import Collectives
from guard_agents.libraries import adapters_of
from guard_agents.model.watched import Watched
from guard_agents.parallel.ddp import Ddp
from guard_agents.parallel.first_fsdp import FirstFsdp
from guard_agents.parallel.fsdp import Fsdp
from guard_agents.parallel.layout import BackwardHooks, KnownNorm, Layout, OwnScaling, Placement
from guard_agents.parallel.mesh import Mesh, summed
from guard_agents.parallel.pipeline import Pipeline
from guard_agents.parallel.unsupported import refuse_unsupported
from guard_agents.tensors.terms import as_vector

_TORCH_LAYOUTS: tuple[type[Layout], ...] = (Mesh, Fsdp, FirstFsdp, Ddp, Pipeline)


class Topology:
    """Which ranks hold replicas of each tensor, which hold shards, and which have a loss.

    It passes each event on to all of the job's layouts, so that no other part has to know them.
    Making one is a collective, and raises a UsageError for a layout that is not supported.
    """

    def __init__(self, watched: Watched, ranks: Collectives, *, can_replay: bool = True) -> None:
        refuse_unsupported(watched, can_replay=can_replay)
        self._can_replay = can_replay
        self._watched = watched
        self._ranks = ranks
        self._layouts: list[Layout] = []
        self.backward = BackwardHooks()
        self._kinds: list[type[Layout]] = [*_TORCH_LAYOUTS, *adapters_of(Layout)]
        self._find(self._kinds)

    def _find(self, kinds: Sequence[type[Layout]]) -> None:
        layouts = self._layouts
        layouts += [found for kind in kinds if (found := kind.find(self._watched, self._ranks))]
        self.has_loss = all(layout.has_loss for layout in layouts)
        self.joins_after_error = all(layout.joins_after_error for layout in layouts)
        self.strands_peers = self._ranks.size > 1 and not self.joins_after_error
        """A rank that raises alone leaves the others in collectives that nothing can complete."""
        self.casts_inputs = any(layout.casts_inputs for layout in layouts)
        self.holds_weights = any(layout.holds_weights for layout in layouts)
        self.owns_weights = any(layout.owns_weights for layout in layouts)
        self.splits_gradients = any(layout.splits_gradients for layout in layouts)
        # A script that averages by hand may leave the ranks with different gradients, and no way back.
        is_unknown = not (layouts or self._can_replay) and self._ranks.size > 1
        may_differ = self.splits_gradients or is_unknown
        self.steps_together = all(each.steps_together for each in layouts)
        self.agrees_before_update = may_differ and self.steps_together
        """One rank's verdict on its gradients may differ from another's, so the gate has them agree."""
        self.peers = next((each.peers for each in layouts if each.peers), tuple(range(self._ranks.size)))
        """The ranks that hold the same layers as this one, itself included."""
        self._placed_for: object = None

    def placements(self) -> dict[str, Placement]:
        """By key. Nothing is known of the other parameters: the script may average them by hand, or not."""
        self._place()
        return self._placements

    def gradients_of(self, parameters: Sequence[torch.Tensor]) -> list[Any]:
        """Return their gradients as the optimizer will use them. That may take a collective."""
        if self.splits_gradients:
            return [summed(parameter.grad, parameter) for parameter in parameters]
        return [parameter.grad for parameter in parameters]

    def share_of_square(
        self, parameters: Sequence[torch.Tensor], each: Sequence[float], total: float
    ) -> float:
        """This rank's term of the square of the model's gradient norm, given the norms of what it holds."""
        if not self.splits_gradients or math.inf in each:
            return total * total / len(self.peers)
        self._place()
        shards = (self._shards.get(id(parameter), 1) for parameter in parameters)
        return sum(norm * norm * count for norm, count in zip(each, shards, strict=True)) / len(self.peers)

    def share_on_device(self, parameters: Sequence[torch.Tensor], each: torch.Tensor) -> torch.Tensor:
        """The same for norms that are still on the device."""
        squares = each.square()
        if self.splits_gradients:
            self._place()
            shards = [self._shards.get(id(parameter), 1) for parameter in parameters]
            squares *= shards[0] if len(set(shards)) == 1 else as_vector(shards, each.device)
        return squares.sum() / len(self.peers)

    def _place(self) -> None:
        parameters = self._watched.parameters
        if self._placed_for is not parameters:  # they are indexed anew when the model changes its form
            placed = {key: place for layout in self._layouts for key, place in layout.placements().items()}
            self._shards = {id(parameters[key]): place.shards for key, place in placed.items()}
            self._placements, self._placed_for = placed, parameters

    def has_trained_alone(self) -> bool:
        return any(layout.has_trained_alone() for layout in self._layouts)

    def may_skip_averaging(self) -> bool:
        return any(layout.may_skip_averaging() for layout in self._layouts)

    def describe(self) -> dict[str, Any]:
        return {name: value for layout in self._layouts for name, value in layout.describe().items()}

    @contextmanager
    def attached(self) -> Iterator[None]:
        found = set(map(type, self._layouts))
        if missing := [kind for kind in self._kinds if kind.may_come_later and kind not in found]:
            self._find(missing)
        with ExitStack() as stack:
            for layout in self._layouts:
                layout.attach(self.backward)
                stack.callback(layout.detach)
            yield

    def begin_step(self, *, reads_own_gradients: bool) -> None:
        self.backward.reads_own_gradients = reads_own_gradients or not self._can_replay
        for layout in self._layouts:
            layout.begin_step()

    def end_step(self) -> None:
        for layout in self._layouts:
            layout.end_step()

    def join_after_error(self) -> None:
        for layout in self._layouts:
            layout.join_after_error()

    def reset_after_error(self) -> None:
        for layout in self._layouts:
            layout.reset_after_error()

    def forget_gradients(self) -> None:
        for layout in self._layouts:
            layout.forget_gradients()

    def carried_state(self) -> dict[str, Any]:
        return {name: value for layout in self._layouts for name, value in layout.carried_state().items()}

    def load_carried_state(self, state: dict[str, Any]) -> None:
        for layout in self._layouts:
            layout.load_carried_state(state)

    def why_resume_is_inexact(self) -> str | None:
        return next(filter(None, (layout.why_resume_is_inexact() for layout in self._layouts)), None)

    def set_precision(self, dtype: torch.dtype | None) -> None:
        for layout in self._layouts:
            layout.set_precision(dtype)

    def weights_were_cast(self) -> None:
        for layout in self._layouts:
            layout.weights_were_cast()

    def needs_warm_up(self, updates: int) -> bool:
        return any([layout.needs_warm_up(updates) for layout in self._layouts])  # noqa: C419 (each is told)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for layout in self._layouts for name, value in layout.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for layout in self._layouts:
            layout.load_state_dict(state)

    def known_norm(self, optimizer: Optimizer) -> KnownNorm | None:
        return next(filter(None, (layout.known_norm(optimizer) for layout in self._layouts)), None)

    def own_scaling(self) -> OwnScaling | None:
        return next(filter(None, (layout.own_scaling() for layout in self._layouts)), None)

    def own_gradient_norms(self) -> list[float] | None:
        return next(filter(None, (layout.own_gradient_norms() for layout in self._layouts)), None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layout in self._layouts:
                stack.enter_context(layout.evaluating())
            yield
