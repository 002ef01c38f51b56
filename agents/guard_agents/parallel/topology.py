"""The layouts of one job, as one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.parallel.ddp import Ddp
from guard_agents.parallel.fsdp import Fsdp
from guard_agents.parallel.layout import Layout, Placement
from guard_agents.tensors.shards import is_sharded

LAYOUTS: tuple[type[Layout], ...] = (Fsdp, Ddp)


class Topology:
    """Which ranks hold replicas of each tensor, which hold shards, and which have a loss.

    It passes each event on to all of the job's layouts, so that no other part has to know them.
    """

    def __init__(self, watched: Watched, ranks: Collectives) -> None:
        self._size = ranks.size
        self._layouts = layouts = [found for kind in LAYOUTS if (found := kind.find(watched, ranks))]
        self.has_loss = all(layout.has_loss for layout in layouts)
        self.joins_after_error = all(layout.joins_after_error for layout in layouts)
        self.casts_inputs = any(layout.casts_inputs for layout in layouts)
        self.holds_weights = any(layout.holds_weights for layout in layouts)

    def placements(self) -> dict[str, Placement]:
        """By key. Nothing is known of the other parameters: the script may average them by hand, or not."""
        return {key: place for layout in self._layouts for key, place in layout.placements().items()}

    def copies(self, parameter: torch.Tensor) -> int:
        """How many ranks hold this rank's part of a parameter's gradient."""
        return 1 if is_sharded(parameter) else self._size

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layout in self._layouts:
                layout.attach()
                stack.callback(layout.detach)
            yield

    def begin_step(self) -> None:
        for layout in self._layouts:
            layout.begin_step()

    def end_step(self) -> None:
        for layout in self._layouts:
            layout.end_step()

    @collective
    def join_after_error(self) -> None:
        for layout in self._layouts:
            layout.join_after_error()

    def reset_after_error(self) -> None:
        for layout in self._layouts:
            layout.reset_after_error()

    def set_precision(self, dtype: torch.dtype | None) -> None:
        for layout in self._layouts:
            layout.set_precision(dtype)

    def weights_were_cast(self) -> None:
        for layout in self._layouts:
            layout.weights_were_cast()

    def needs_warm_up(self, updates: int) -> bool:
        return any([layout.needs_warm_up(updates) for layout in self._layouts])  # noqa: C419 (each is told)

    def backward_done_at(self) -> float | None:
        return next(filter(None, (layout.backward_done_at() for layout in self._layouts)), None)

    def own_gradient_norm(self) -> float | None:
        norms = (layout.own_gradient_norm() for layout in self._layouts)
        return next((norm for norm in norms if norm is not None), None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layout in self._layouts:
                stack.enter_context(layout.evaluating())
            yield
