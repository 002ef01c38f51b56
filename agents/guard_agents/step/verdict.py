"""The one small collective of a step, and what all ranks know after it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.step.context import StepContext


class Signals(NamedTuple):
    """News of one rank that all must act on at the same step. After the collective: whether any had it."""

    command: bool = False
    preempted: bool = False
    snapshot_due: bool = False
    checkpoint_due: bool = False
    saving: bool = False
    expects_change: bool = False
    bad_metric: bool = False
    good_metric: bool = False


class Verdict(NamedTuple):
    """Equal on all ranks, so that the detectors that read it stay in step."""

    failed: bool
    raised: bool
    landed: bool
    overflowed: bool
    loss: float
    lr: float | None
    scale: float | None
    sparsity: float | None
    grad_norms: list[float | None]
    """For each optimizer; None for one that did not step."""
    signals: Signals

    @property
    def grad_norm(self) -> float | None:
        known = [norm for norm in self.grad_norms if norm is not None]
        return math.hypot(*known) if known else None


@collective
def agree(
    context: StepContext, ranks: Collectives, optimizers: int, sparsity: float | None, signals: Signals
) -> Verdict:
    means = (context.loss, context.lr, context.scale, sparsity)
    readings = [context.gradients.get(place) for place in range(optimizers)]
    mine: list[Sequence[float]] = [
        [context.symptom is not None, context.error is not None, context.landed, context.overflowed],
        [value or 0.0 for value in means],
        [value is not None for value in means],
        [each.total * each.total / each.copies if each else 0.0 for each in readings],
        [each is not None for each in readings],
        signals,
    ]
    sums = iter(ranks.sum([value for part in mine for value in part], ends_step=True))
    flags, totals, counts, squares, stepped, news = ([next(sums) for _ in part] for part in mine)
    failed, raised, landed, overflowed = map(bool, flags)
    loss, lr, scale, sparsity = (
        total / count if count else None for total, count in zip(totals, counts, strict=True)
    )
    grad_norms = [
        math.sqrt(square) if count else None for square, count in zip(squares, stepped, strict=True)
    ]
    # Sharded gradients can be within the limit on every rank, and over it together.
    failed |= context.limits is not None and any(
        norm is not None and each is not None and each.sharded and norm > limit
        for norm, each, limit in zip(grad_norms, readings, context.limits, strict=True)
    )
    return Verdict(
        failed,
        raised,
        landed,
        overflowed,
        loss or 0.0,
        lr,
        scale,
        sparsity,
        grad_norms,
        Signals(*map(bool, news)),
    )
