"""The loss of the latest batches on other weights, measured by running their steps again."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.comparison import Reading
from guard_agents.diagnosis.detour import Detour
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.model.state_tree import Tree
from guard_agents.restore.host_copy import size_of

_MOST_BATCHES = 10
_MOST_BYTES = 64 * 2**20
_MEASURE_EVERY = 50


class PastStep(NamedTuple):
    position: int
    loss: float
    batch: Batch
    set_generators: Callable[[], None]
    """As they were when the step began."""


def mean_loss(steps: Sequence[PastStep]) -> float:
    return fmean(step.loss for step in steps)


class LatestSteps:
    """A few small batches or one large one, since a device may have no room for more."""

    def __init__(self) -> None:
        self._steps: deque[PastStep] = deque(maxlen=_MOST_BATCHES)

    def add(self, step: PastStep) -> None:
        if self._steps and step.position <= self._steps[-1].position:  # after a rollback
            self._steps.clear()
        if not self._steps or step.position % _MEASURE_EVERY == 0:
            fitting = _MOST_BYTES // max(size_of({"batch": step.batch.pristine}), 1)
            self._steps = deque(self._steps, maxlen=min(max(fitting, 1), _MOST_BATCHES))
        self._steps.append(step)

    @collective
    def on_all(self, ranks: Collectives) -> list[PastStep]:
        return list(self._steps)[-min(ranks.gather(len(self._steps))) :]


class ReplayedLosses:
    """The `Losses` of a step that can be run again, inside `Detour.coming_back`.

    Each step runs at its own position with its own random numbers, and with the present schedules and state.
    """

    def __init__(
        self,
        steps: Sequence[PastStep],
        weights: EarlierWeights,
        present: Tree,
        detour: Detour,
        ranks: Collectives,
    ) -> None:
        self.step, self.logged = weights.step, mean_loss(steps)
        self._steps = steps
        self._weights = weights
        self._present = present
        self._detour = detour
        self._ranks = ranks

    @collective
    def present(self) -> float:
        return self._mean_loss(lambda: None)

    @collective
    def earlier(self, share: float = 0.0) -> Reading:
        with self._weights.noting_slopes() as slopes:
            loss = self._mean_loss(partial(self._weights.put_in, share))
        slope = self._ranks.sum([sum(slopes)])[0] / len(self._steps)
        return Reading(loss, slope if math.isfinite(slope) else math.inf)

    @collective
    def all_earlier(self) -> float:
        return self._mean_loss(self._weights.put_in_all)

    def _mean_loss(self, change_weights: Callable[[], None]) -> float:
        losses = []
        for index, _, batch, set_generators in self._steps:
            self._detour.reset_to(self._present)
            self._detour.attempt(change_weights)
            set_generators()
            loss = self._detour.evaluate(batch, index).verdict.loss
            losses.append(loss if math.isfinite(loss) else math.inf)
        return fmean(losses)
