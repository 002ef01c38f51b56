"""Runs every series detector over a run's steps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from guard.detectors.blowup import Explosion, climbing_since, review_start
from guard.detectors.detector import Detector
from guard.detectors.history import BLOCK, History
from guard.detectors.horizons import PROBATION_POINTS, SAME_EPISODE_POINTS
from guard.detectors.instability import Instability
from guard.detectors.rise import Rise
from guard.detectors.schedule import Schedule
from guard.detectors.signals import Alarm, Sample
from guard.detectors.stalls import DeadRun, NonFiniteLoss, ScaleCollapse
from guard.detectors.state import Stateful
from guard.errors import GuardError
from guard.records import Kind

STATE_VERSION = 1
DETECTORS: dict[str, type[Detector]] = {"scale": ScaleCollapse, "dead": DeadRun}
"""By the name that each is saved under. An earlier one's alarm wins, and any wins over a rise of the loss."""
_LARGEST = 1e300  # keeps sums of losses finite


class SeriesMonitor:
    """Gives at most one alarm per episode, in constant memory."""

    def __init__(self) -> None:
        self._history, self._rise, self._explosion = History(), Rise(), Explosion()
        self._instability, self._schedule, self._non_finite = Instability(), Schedule(), NonFiniteLoss()
        self._detectors = {name: kind() for name, kind in DETECTORS.items()}
        self._settled = 0
        self._last_report: int | None = None

    def observe(self, sample: Sample) -> Alarm | None:
        finite = math.isfinite(sample.loss)
        alarm = self._non_finite.observe(sample, finite)
        if not finite:
            return alarm and self._backdated(alarm)
        alarms = [detector.observe(sample, self._history) for detector in self._detectors.values()]
        return next(filter(None, [*alarms, self._follow_loss(sample)]), None)

    @property
    def rising_since(self) -> int | None:
        """The step since which the loss or the gradient norm has been climbing abnormally, if it has."""
        since = climbing_since(self._history)
        if since is None:
            return self.high_since
        return self._rise.backdate(since, self._history)

    @property
    def high_since(self) -> int | None:
        """The onset of a clear rise of the loss that has had no verdict yet."""
        return self._rise.unplanned_onset(self._history)

    @property
    def settled_before(self) -> int:
        """No later alarm is expected to put its onset before this step."""
        return self._settled

    def expect_change(self) -> None:
        """Start the baselines again, for an intended shift."""
        self._history, self._explosion = History(), Explosion()
        self._restart_baseline()
        self._detectors |= {name: kind() for name, kind in DETECTORS.items() if kind.has_baseline}
        self._last_report = None

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {"version": STATE_VERSION, "settled": self._settled, "last_report": self._last_report, **parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A detector that is newer than the state starts afresh."""
        if state.get("version") != STATE_VERSION:
            raise GuardError(f"detector state of version {state.get('version')} is not supported")
        self._settled, self._last_report = state["settled"], state["last_report"]
        for name, part in self._parts().items():
            part.load_state_dict(state.get(name, {}))

    def _parts(self) -> dict[str, Stateful]:
        own = {name[1:]: part for name, part in vars(self).items() if isinstance(part, Stateful)}
        return own | self._detectors

    def _follow_loss(self, sample: Sample) -> Alarm | None:
        history, schedule, norm = self._history, self._schedule, sample.grad_norm or 0.0
        loss = sample.loss if abs(sample.loss) < _LARGEST else math.copysign(_LARGEST, sample.loss)
        history.add(sample.step, loss, norm if norm < _LARGEST else 0.0)
        schedule.observe(sample, history.has_progressed)
        if schedule.changed and not schedule.grace and self._rise.onset is None:
            schedule.changed = False
            self._restart_baseline()
        if alarm := self._explosion.observe(history):
            alarm = dataclasses.replace(alarm, onset=self._rise.backdate(alarm.onset, history))
        if history.count % BLOCK == 0:
            history.close_block()
            alarm = alarm or self._judge_block()
            self._settle(alarm)
        return alarm and self._once(alarm)

    def _judge_block(self) -> Alarm | None:
        history, planned = self._history, self._schedule.explains_rise
        rise, unstable = self._rise.judge(history, planned), self._instability.judge(history, planned)
        if self._rise.is_planned:
            unstable = None  # that episode has longer to recover
        if rise and rise.kind is Kind.DIVERGENCE:
            return rise
        return unstable or review_start(history, self._schedule.has_changed) or rise

    def _once(self, alarm: Alarm) -> Alarm | None:
        """A loss that goes on climbing after its alarm is the same episode."""
        history = self._history
        is_repeat = self._last_report is not None and history.count - self._last_report <= SAME_EPISODE_POINTS
        if alarm.kind is Kind.LOSS_SPIKE:
            return None if is_repeat else alarm
        self._last_report = history.count
        self._restart_baseline()
        if is_repeat:
            return None
        if (self._schedule.lr or 0) < 0:
            return dataclasses.replace(alarm, message=f"{alarm.message}, and the learning rate is negative")
        return alarm

    def _restart_baseline(self) -> None:
        self._history.restart_baseline()
        self._rise, self._instability = Rise(), Instability()

    def _backdated(self, alarm: Alarm) -> Alarm:
        since = self.rising_since
        return alarm if since is None else dataclasses.replace(alarm, onset=min(since, alarm.onset))

    def _settle(self, alarm: Alarm | None) -> None:
        if self._history.count < PROBATION_POINTS:
            return
        doubts = [detector.doubtful_since for detector in self._detectors.values()]
        doubts += [self._rise.doubtful_since(self._history), alarm.onset if alarm else None]
        bounds = [self._history.step_ago(PROBATION_POINTS), *(step for step in doubts if step is not None)]
        self._settled = max(self._settled, min(bounds))
