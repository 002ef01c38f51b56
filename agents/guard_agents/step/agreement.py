"""How the ranks come to one verdict on an update and on a step, with as few waits as their devices allow."""

import math
from collections.abc import Mapping

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.step.context import Forecast, Gradients, Share, StepContext
from guard_agents.step.verdict import Ballot, Signals, Tally, Verdict, forbids_update, tally


class Agreement:
    """Sums the ranks' ballots. Every method is a collective.

    On NCCL a ballot is summed on the device before the host has read what it rests on. It is then a forecast
    of a healthy step, with a term for doubt. If any rank has one, all vote again with what they have read.
    """

    def __init__(self, ranks: Collectives, optimizers: int) -> None:
        self._ranks = ranks
        self._on_device = ranks.on_device
        self._optimizers = optimizers
        self._owed: StepContext | None = None
        """The step at whose end the other ranks' devices wait for this one's ballot."""

    def begin_step(self, context: StepContext) -> None:
        """Call this for each run of the step that is no replay."""
        if self._on_device.is_open:
            context.forecast = Forecast()
            self._owed = context

    def on_update(self, context: StepContext, gradients: Mapping[int, Gradients]) -> Verdict:
        """Agree before an update, where only `failed`, `leaves_out` and `grad_norms` are known yet."""
        ballot = Ballot.of(context, gradients, self._optimizers)
        ballot.waits = True
        if context.forecast is None:
            return self._on_host(context, ballot).verdict
        sums = self._on_device.checked(self._read(context, self._on_device.start(ballot.terms())))
        return tally(sums, self._optimizers, context.limits).verdict

    def on_update_unread(self, context: StepContext, is_refused: torch.Tensor, share: Share) -> torch.Tensor:
        """Return on the device whether any rank vetoes the update of the only optimizer."""
        assert context.limits is not None
        ballot = Ballot.of(context, {}, self._optimizers)
        ballot.waits = True
        ballot.failed = is_refused
        ballot.shares = [share]
        sums = self._on_device.start(ballot.terms())

        def on_read(values: list[float]) -> None:
            verdict = tally(self._on_device.checked(values), self._optimizers, context.limits).verdict
            context.veto_all |= verdict.leaves_out

        context.reads.later(on_read, [sums])
        return forbids_update(sums, context.limits[0] if share.is_sharded else math.inf)

    def forecast(self, context: StepContext, sparsity: float | None, signals: Signals) -> Verdict | None:
        """Make the step's one read. Returns the verdict if the step was healthy on every rank."""
        forecast = context.forecast
        assert forecast is not None
        ballot = Ballot.of(context, context.gradients, self._optimizers, sparsity, signals)
        ballot.foresee(forecast, sparsity)
        sums = self._last_sum_of_step(context, ballot)
        counted = tally(sums, self._optimizers, context.limits)
        verdict = counted.verdict
        is_healthy = math.isfinite(sum(sums)) and not (counted.is_in_doubt or verdict.failed)
        return verdict if is_healthy else None

    def on_step(self, context: StepContext, sparsity: float | None, signals: Signals) -> Verdict:
        """Agree at the end of a step whose numbers have been read."""
        ballot = Ballot.of(context, context.gradients, self._optimizers, sparsity, signals)
        ballot.can_use_device = self._on_device.can_open
        counted = self._on_host(context, ballot)
        while counted.some_wait:  # at an update that this rank never came to
            counted = self._on_host(context, ballot)
        self._on_device.is_open |= counted.can_use_device == self._ranks.size
        return counted.verdict

    def leave(self) -> None:
        """End a step without supervision. A rank that has left tells those that still wait for its ballot."""
        context = self._owed
        if context is not None and self._on_device.is_leaving and self._on_device.is_open:
            self._last_sum_of_step(context, Ballot.of(context, {}, self._optimizers))

    def _last_sum_of_step(self, context: StepContext, ballot: Ballot) -> list[float]:
        while True:
            queued = self._on_device.start(ballot.terms())
            self._owed = None
            values = self._read(context, queued)
            sums = self._on_device.checked(values)
            if not tally(sums, self._optimizers, None).some_wait:
                self._on_device.close_if_left(values)
                return sums

    def _read(self, context: StepContext, queued: torch.Tensor) -> list[float]:
        values: list[float] = []
        context.reads.later(values.extend, [queued])
        context.reads.finish()
        return values

    def _on_host(self, context: StepContext, ballot: Ballot) -> Tally:
        sums = self._ranks.sum(ballot.terms(), ends_step=True)
        return tally(sums, self._optimizers, context.limits)
