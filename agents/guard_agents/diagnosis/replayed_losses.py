"""The loss of the latest batches on other weights, measured by running their steps again."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.diagnosis.sandbox import StepSandbox
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import size_of
from guard_agents.step.verdict import Verdict

_MOST_BATCHES = 10
_MOST_BYTES = 64 * 2**20
_MEASURE_EVERY = 50


class PastStep(NamedTuple):
    position: int
    loss: float
    batch: Batch
    set_generators: Callable[[], None]
    """As they were when the step began."""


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

    def on_all(self, ranks: Collectives) -> list[PastStep]:
        return list(self._steps)[-min(ranks.gather(len(self._steps))) :]


class ReplayedLosses:
    """The `Losses` of a step that is safe to run again, inside `Replayer.sandbox`.

    Each step runs at its own position with its own random numbers, and with the present schedules and state.
    """

    may_stop_gradient = True

    def __init__(
        self,
        steps: Sequence[PastStep],
        weights: EarlierWeights,
        sandbox: StepSandbox,
        replayer: Replayer,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self.step = weights.step
        self.logged = fmean(step.loss for step in steps)
        self._steps = steps
        self._weights = weights
        self._sandbox = sandbox
        self._replayer = replayer
        self._watched = watched
        self._ranks = ranks

    def present(self) -> float:
        return fmean(self._loss(step, lambda: None) for step in self._steps)

    def earlier(self, share: float = 0.0) -> float:
        return fmean(self._loss(step, partial(self._weights.put_in, share)) for step in self._steps)

    def all_earlier(self) -> float:
        return fmean(self._loss(step, partial(self._weights.put_in, everything=True)) for step in self._steps)

    def slope(self, share: float) -> float:
        present = EarlierWeights(self._watched, self._sandbox.present)
        of_weight: dict[str, float] = {}

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(key: str, weight: torch.Tensor) -> None:
            if weight.grad is not None and (value := present.value(key, weight)) is not None:
                of_weight[key] = self._weights.slope(key, weight.grad, value)

        total = 0.0
        with ExitStack() as hooks:  # the step may clear its gradients before it returns
            for key in self._weights.trained:
                if (weight := self._watched.parameters[key]).requires_grad:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(note, key)))
            for step in self._steps:
                of_weight.clear()
                self._loss(step, partial(self._weights.put_in, share))
                total += sum(of_weight[key] for key in sorted(of_weight))
        slope = self._ranks.sum([total])[0] / len(self._steps)
        return slope if math.isfinite(slope) else math.inf

    def _loss(self, step: PastStep, change_weights: Callable[[], None]) -> float:
        loss = run_again(step, change_weights, self._sandbox, self._replayer).loss
        return loss if math.isfinite(loss) else math.inf


def run_again(
    step: PastStep, change_weights: Callable[[], None], sandbox: StepSandbox, replayer: Replayer
) -> Verdict:
    """Runs a past step from the present state, with only the weights changed."""
    sandbox.clear_for_next_run()
    step.set_generators()
    return replayer.run(step.batch, step.position, change_weights).verdict
