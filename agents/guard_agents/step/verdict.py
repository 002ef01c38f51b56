"""What each rank puts into the small collective that ends a step, and what all know after it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from guard_agents.step.context import Forecast, Gradients, Share, StepContext
from guard_agents.step.edits import Writes
from guard_agents.tensors.terms import Term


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

    def with_writes(self, writes: Writes) -> "Signals":
        """Return these signals, and what the script has written."""
        if not any(writes):
            return self
        return self._replace(
            expects_change=self.expects_change or writes.is_new_start,
            edited=writes.is_edit,
            wrote_in_body=writes.in_body,
        )


_NO_SIGNALS = Signals()
_NO_SHARE = Share(0.0, is_sharded=False, has_stepped=False)
_FLAGS = 8
_FAILED = 0
_LEAVES_OUT = 1
_FIRST_SHARE = _FLAGS + len(_NO_SIGNALS)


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


@dataclass(slots=True)
class Ballot:
    """One rank's terms. An update and a step's end have one layout, so ranks at different ones meet."""

    failed: Term
    leaves_out: bool
    raised: bool
    landed: bool
    overflowed: bool
    signals: Signals
    shares: list[Share]
    """For each optimizer."""
    means: Sequence[Term | None]
    """The loss, the rate, the scale, the sparsity and the monitored metrics, where this rank has them."""
    waits: bool = False
    """The rank is at an update, and will vote again at the step's end."""
    doubt: Term = 0.0
    """Zero, unless numbers that the host has yet to read make the other terms wrong."""
    can_use_device: bool = False

    @classmethod
    def of(
        cls,
        context: StepContext,
        gradients: Mapping[int, Gradients],
        optimizers: int,
        sparsity: float | None = None,
        signals: Signals = _NO_SIGNALS,
    ) -> Self:
        """Return what the host knows of the step by now."""
        shares = [_NO_SHARE] * optimizers
        for place, reading in gradients.items():
            shares[place] = Share(reading.share, reading.sharded, has_stepped=True)
        loss = context.loss if context.has_loss else None
        return cls(
            failed=context.symptom is not None or context.vetoed,
            leaves_out=context.veto_all,
            raised=context.error is not None,
            landed=context.landed,
            overflowed=context.overflowed,
            signals=signals,
            shares=shares,
            means=(loss, context.lr, context.scale, sparsity, *context.monitored),
        )

    def foresee(self, forecast: Forecast, sparsity: float | None) -> None:
        """Put in the numbers that are still on the device."""
        for place, share in forecast.shares.items():
            self.shares[place] = share
        self.means = (forecast.loss, forecast.lr, forecast.scale, sparsity, *forecast.monitored)
        self.doubt = sum(forecast.doubts)

    def terms(self) -> list[Any]:
        """Return the vector that is summed. All are plain numbers, unless the ballot has foreseen some."""
        terms: list[Term] = [
            self.failed,
            self.leaves_out,
            self.raised,
            self.landed,
            self.overflowed,
            self.waits,
            self.doubt,
            self.can_use_device,
            *self.signals,
        ]
        for share in self.shares:
            terms += share
        for value in self.means:
            terms += (0.0, False) if value is None else (value, True)
        return terms


class Tally(NamedTuple):
    """The sum of all ballots."""

    verdict: Verdict
    some_wait: bool
    is_in_doubt: bool
    can_use_device: float
    """How many ranks can."""


def tally(sums: Sequence[float], optimizers: int, limits: Sequence[float] | None) -> Tally:
    """Read the sums of the ranks' terms."""
    failed, leaves_out, raised, landed, overflowed, waiting, doubt, can_use_device = sums[:_FLAGS]
    first_mean = _FIRST_SHARE + optimizers * len(_NO_SHARE)
    grad_norms: list[float | None] = []
    for place, start in enumerate(range(_FIRST_SHARE, first_mean, len(_NO_SHARE))):
        square, is_sharded, has_stepped = sums[start : start + len(_NO_SHARE)]
        norm = math.sqrt(square)
        grad_norms.append(norm if has_stepped else None)
        # Sharded gradients can be within the limit on every rank, and over it together.
        if is_sharded and has_stepped and limits is not None and norm > limits[place]:
            failed = True
    totals_and_counts = zip(sums[first_mean::2], sums[first_mean + 1 :: 2], strict=True)
    loss, lr, scale, sparsity, *metrics = [
        total / count if count else None for total, count in totals_and_counts
    ]
    verdict = Verdict(
        failed=bool(failed),
        raised=bool(raised),
        landed=bool(landed),
        overflowed=bool(overflowed),
        loss=loss or 0.0,
        lr=lr,
        scale=scale,
        sparsity=sparsity,
        grad_norms=grad_norms,
        signals=Signals._make(map(bool, sums[_FLAGS:_FIRST_SHARE])),
        metrics=metrics,
        leaves_out=bool(leaves_out),
    )
    return Tally(verdict, bool(waiting), bool(doubt), can_use_device)


def forbids_update(sums: torch.Tensor, limit: float) -> torch.Tensor:
    """Return on the device whether these sums veto the first optimizer, whose whole norm has this limit."""
    objections = sums[_FAILED] + sums[_LEAVES_OUT]
    return (objections != 0) | (sums[_FIRST_SHARE].sqrt() > limit)
