"""The small collective that ends a step, and what all ranks know after it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guard_agents.comm.collectives import Collectives
from guard_agents.step.context import Gradients, StepContext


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
    holds_up_copy: bool = False
    edited: bool = False
    wrote_in_body: bool = False
    part_failed: bool = False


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
    metrics: Sequence[float | None] = ()
    """The monitored ones; None for one that no rank had."""
    leaves_out: bool = False
    """A rank has orders to make no update, as one does whose batch could not be loaded."""

    @property
    def grad_norm(self) -> float | None:
        known = [norm for norm in self.grad_norms if norm is not None]
        return math.hypot(*known) if known else None


def agree(
    context: StepContext, ranks: Collectives, optimizers: int, sparsity: float | None, signals: Signals
) -> Verdict:
    """At the end of the step. It also answers ranks that wait at an update which this one never came to."""
    while True:
        verdict, some_wait = _exchange(
            context, context.gradients, ranks, optimizers, sparsity, signals, False
        )
        if not some_wait:
            return verdict


def agree_on_update(
    context: StepContext, gradients: Mapping[int, Gradients], ranks: Collectives, optimizers: int
) -> Verdict:
    """Before an update, where only `failed`, `leaves_out` and `grad_norms` are known yet."""
    return _exchange(context, gradients, ranks, optimizers, None, Signals(), True)[0]


def _exchange(
    context: StepContext,
    gradients: Mapping[int, Gradients],
    ranks: Collectives,
    optimizers: int,
    sparsity: float | None,
    signals: Signals,
    waits: bool,
) -> tuple[Verdict, bool]:
    """One vector serves both agreements, so that ranks which come to different ones still meet."""
    means = (
        context.loss if context.has_loss else None,
        context.lr,
        context.scale,
        sparsity,
        *context.monitored,
    )
    readings = [gradients.get(place) for place in range(optimizers)]
    has_failed = context.symptom is not None or context.vetoed
    mine: list[Sequence[float]] = [
        [has_failed, context.error is not None, context.landed, context.overflowed, waits, context.veto_all],
        [value or 0.0 for value in means],
        [value is not None for value in means],
        [each.share if each else 0.0 for each in readings],
        [each is not None and each.sharded for each in readings],
        [each is not None for each in readings],
        signals,
    ]
    sums = iter(ranks.sum([value for part in mine for value in part], ends_step=True))
    flags, totals, counts, squares, sharded, stepped, news = ([next(sums) for _ in part] for part in mine)
    failed, raised, landed, overflowed, some_wait, leaves_out = map(bool, flags)
    loss, lr, scale, sparsity, *metrics = (
        total / count if count else None for total, count in zip(totals, counts, strict=True)
    )
    grad_norms = [
        math.sqrt(square) if count else None for square, count in zip(squares, stepped, strict=True)
    ]
    # Sharded gradients can be within the limit on every rank, and over it together.
    failed |= context.limits is not None and any(
        norm is not None and is_sharded and norm > limit
        for norm, is_sharded, limit in zip(grad_norms, sharded, context.limits, strict=True)
    )
    verdict = Verdict(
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
        metrics,
        leaves_out,
    )
    return verdict, some_wait
