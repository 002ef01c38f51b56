"""Feeds the series detectors with what the ranks agreed on."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from statistics import median
from typing import Any

from guard.detectors import Alarm, GradientBaseline, Sample, SeriesMonitor
from guard.records import Action, Kind
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.step.metrics import MonitoredMetrics
from guard_agents.step.new_rate import NewRate
from guard_agents.step.optimizer_use import OptimizerUse
from guard_agents.step.range_test import RangeTest
from guard_agents.step.rate_jumps import RateJumps
from guard_agents.step.verdict import Verdict

_ROUGH_RISE = 2.0
_LOSSES_KEPT = 1500
_NEAR_STEPS = 5
_SHARE_STILL_FLAT = 1 / 4
_LEAST_DEPTH = 0.4
_VALLEY_LEVELS = 6
"""An unstable run dips between its bursts too, but not for this many times `_NEAR_STEPS`."""
_FLAT_LOSS = 1.0
"""What the detectors get for a loss that means little, so that they judge only the rest."""


class Detectors:
    """The run's detectors. Every rank has the same, since all are fed the same numbers."""

    def __init__(self, watched: Watched, metrics: MonitoredMetrics, *, owns_loop: bool) -> None:
        """`owns_loop` is false for an unedited loop, the one that may be a linear range test."""
        self._monitor, self._metrics = SeriesMonitor(), metrics
        self._baselines = [GradientBaseline() for _ in watched.optimizers]
        self._use = OptimizerUse(watched)
        self._range_test = RangeTest(may_be_linear=not owns_loop)
        self._losses: dict[int, float] = {}
        self._rates: dict[int, float | None] = {}
        self._rate = RateJumps()
        self._new_rate = NewRate()
        self._first_and_peak: list[float] = []
        self._rate_at_write: float | None = None
        """The script's rate when it wrote to the weights amid a blow-up, until the baselines start again."""

    def attached(self) -> AbstractContextManager[None]:
        return self._use.attached()

    @property
    def is_adversarial(self) -> bool:
        """Whether the optimizers serve different losses, on this rank."""
        return self._use.is_adversarial

    def inert_actions(self) -> list[Action]:
        return self._use.inert_actions()

    @property
    def judges_loss(self) -> bool:
        """Not where a metric is monitored, nor under a trainer for reinforcement learning."""
        return not self._metrics.replace_loss

    @property
    def may_be_a_range_test(self) -> bool:
        """Whether the script has been multiplying its rate by a constant, as if to find the highest one."""
        return self._range_test.has_begun

    @property
    def is_on_a_ramp(self) -> bool:
        """Whether alarms are held, since the script may be raising its rate until the loss diverges."""
        return self._range_test.is_running

    @property
    def holds_an_alarm(self) -> bool:
        """Whether an alarm waits for the end of such a ramp."""
        return self._range_test.held_since is not None

    @property
    def limits(self) -> list[float]:
        return [baseline.limit for baseline in self._baselines]

    @property
    def settled_before(self) -> int:
        """No later alarm is expected to put its onset before this step."""
        settled = self._metrics.settled_before(self._monitor.settled_before)
        held_since = self._range_test.held_since
        return settled if held_since is None else min(settled, held_since)

    @property
    def rising_since(self) -> int | None:
        """The step since which the loss or the gradient norm has been climbing abnormally, if it has.

        A clear fall of the monitored metric counts as well.
        """
        return _earliest(self._monitor.rising_since, self._metrics.falling_since, self._range_test.held_since)

    @property
    def high_since(self) -> int | None:
        """The onset of a clear rise of the loss that has had no verdict yet."""
        return _earliest(self._monitor.high_since, self._range_test.held_since)

    @property
    def usual_grad_norm(self) -> float | None:
        return max((baseline.typical for baseline in self._baselines if baseline.typical), default=None)

    @property
    def rough_start(self) -> str | None:
        """In words, if the loss has ever been far above the first one."""
        first, peak = self._first_and_peak or (0.0, 0.0)
        is_rough = peak - first > _ROUGH_RISE * abs(first)
        return f"the loss still rose from {first:.3g} to {peak:.3g} at the start" if is_rough else None

    def observe(self, step: int, verdict: Verdict) -> Alarm | None:
        self._use.end_step(verdict)
        if self._rate_at_write and (self.high_since is None or (verdict.lr or 0) < self._rate_at_write / 2):
            self.expect_change()
        judged_loss = self.judges_loss
        self._metrics.observe(step, verdict.metrics, verdict.lr)
        if judged_loss != self.judges_loss:
            self.accept_rise()
        if not self.judges_loss and math.isfinite(verdict.loss):
            verdict = verdict._replace(loss=_FLAT_LOSS)
        self._losses.pop(step - _LOSSES_KEPT, None)
        if math.isfinite(verdict.loss):
            self._losses[step] = verdict.loss
            first, peak = self._first_and_peak or (verdict.loss, verdict.loss)
            self._first_and_peak = [first, max(peak, verdict.loss)]
        for baseline, norm in zip(self._baselines, verdict.grad_norms, strict=True):
            if norm is not None:
                baseline.observe(norm)
        self._rates.pop(step - _LOSSES_KEPT, None)
        self._rates[step] = verdict.lr
        self._rate.observe(step, verdict.lr)
        has_new_weights = verdict.signals.edited and verdict.signals.expects_change
        self._new_rate.observe(verdict.lr, has_new_weights=has_new_weights)
        norm = None if verdict.overflowed else verdict.grad_norm
        sample = Sample(
            step, verdict.loss, norm, verdict.lr, verdict.scale, verdict.overflowed, verdict.sparsity
        )
        alarm = self._monitor.observe(sample) or self._metrics.take_alarm()
        self._range_test.observe(verdict.lr, starts_anew=has_new_weights)
        return self._range_test.screen(step, alarm)

    def note_metrics(self, metrics: Mapping[str, float]) -> None:
        """From between two steps, on any rank."""
        self._metrics.log(metrics)

    def last_warning(self, ranks: Collectives) -> tuple[Kind, str] | None:
        """On a monitored metric, when the run ends."""
        return self._metrics.last_warning(is_logged=ranks.any(self._metrics.is_logged))

    def schedule_as_cause(self, onset: int) -> str | None:
        if (self._rate.lr or 0) < 0:
            return "negative_lr"
        if self._rate.jumped_near(onset):
            return "lr_jump"
        return "lr_rise" if self._metrics.rate_has_risen else None

    def rate_known_to_work(self, onset: int) -> float | None:
        """Return it as a share of the script's present rate, if that jumped at about this onset."""
        return self._rate.share_known_to_work(onset)

    @property
    def jumps(self) -> RateJumps:
        """What the script's own learning rate has done."""
        return self._rate

    def expect_new_rate(self) -> None:
        """Take note that the script has resumed with another rate. Every rank calls this."""
        self._new_rate.expect()

    def take_new_rate(self) -> float | None:
        """Return the rate with which the script has just started anew, once."""
        return self._new_rate.take()

    def rate_at(self, onset: int) -> float | None:
        """Return it as a share of the script's present rate, if that has risen since."""
        then = self._rates.get(onset)
        now = self._rate.lr
        return then / now if then and now and 0 < then < now else None

    def losses(self, start: int, end: int) -> list[float]:
        """Of those of these steps that this process has trained lately."""
        return [self._losses[step] for step in range(start, end) if step in self._losses]

    def loss_near(self, step: int) -> float | None:
        """What the weights from before this step were worth at the time."""
        near = self.losses(step - _NEAR_STEPS + 1, step + 1)
        return median(near) if near else None

    def recall_losses(self, losses: Mapping[int, float]) -> None:
        """Take these for the losses of steps that an earlier start of the run has trained."""
        self._losses.update(losses)

    def second_onset(self, onset: int, step: int) -> int | None:
        """Return where the loss began to rise anew, if it has been up and down again since `onset`.

        The detectors date such a rise by the first, which may have been a harmless change of the data.
        """
        steps = range(max(onset, step - _LOSSES_KEPT), step + 1, _NEAR_STEPS)
        levels = {each: level for each in steps if (level := self.loss_near(each)) is not None}
        place = _end_of_last_valley(list(levels.values()))
        return None if place is None else list(levels)[place] - _NEAR_STEPS

    def accept_rise(self) -> None:
        """The rise was no fault, so a true one must not pass for more of the same."""
        self._monitor.expect_change()
        self._first_and_peak = []

    def note_new_weights(self) -> None:
        """Start the baselines again, since the script has written to the weights.

        A blow-up that a jump of the rate began earlier is not the write's doing, and the write may not end
        it. So the baselines stay until that rise has had its verdict, or the script has lowered its rate.
        """
        since = self._monitor.high_since
        if since is None or self.rate_known_to_work(since) is None:
            self.expect_change()
        else:
            self._rate_at_write = self._rate.lr

    def expect_change(self) -> None:
        self._rate_at_write = None
        self._metrics.expect_change()
        self._monitor.expect_change()
        self._first_and_peak = []
        for baseline in self._baselines:
            baseline.expect_change()

    def state_dict(self) -> dict[str, Any]:
        return {
            "monitor": self._monitor.state_dict(),
            "baselines": [baseline.state_dict() for baseline in self._baselines],
            **asdict(self._rate),
            "first_and_peak": self._first_and_peak,
            "rate_at_write": self._rate_at_write,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._monitor.load_state_dict(state["monitor"])
        for baseline, saved in zip(self._baselines, state["baselines"], strict=True):
            baseline.load_state_dict(saved)
        self._rate = RateJumps(**{key: state[key] for key in asdict(self._rate) if key in state})
        self._new_rate = NewRate()
        self._range_test.drop_alarm()
        self._first_and_peak = state["first_and_peak"]
        self._rate_at_write = state.get("rate_at_write")


def _earliest(*onsets: int | None) -> int | None:
    return min((step for step in onsets if step is not None), default=None)


def _end_of_last_valley(levels: list[float]) -> int | None:
    """Return the place at which the levels were last well below both an earlier peak and their end."""
    for end in range(len(levels) - 1, _VALLEY_LEVELS, -1):
        valley = levels[end - _VALLEY_LEVELS : end]
        floor = min(valley)
        depth = min(max(levels[: end - _VALLEY_LEVELS]), levels[-1]) - floor
        is_flat = max(valley) - floor <= _SHARE_STILL_FLAT * depth
        if is_flat and depth > _LEAST_DEPTH * abs(floor):
            return end - 1
    return None
