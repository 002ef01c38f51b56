"""Judges a rise of the loss by experiment, under every front end, before the policy acts on it."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

from guard.config import GuardConfig
from guard.detectors import Alarm
from guard.detectors.horizons import NO_BASELINE_STEPS
from guard.policy.blame import Blame, blame_for
from guard.policy.requests import wants_comparison
from guard.records import Comparison, Fault, Kind
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.comparison import compare, not_compared
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.obstacles import Inconclusive, Interrupted, attempt, give_up_on
from guard_agents.diagnosis.recorded_losses import RecordedStep, recorded_losses
from guard_agents.diagnosis.recorder import Recorder
from guard_agents.diagnosis.recording import Recording
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.tensors.rng import RngState

_RECORDED_STEPS = 3
_FIRST_STEPS = 30
_LATEST_STEPS = 5
_STEPS_LOOKED_BACK = 30
_SHARE_PRUNED = 0.02
_TIMES_OF_A_WRECK = 10
_PEAK_OF_A_BLOW_UP = 5
_PEAK_OF_A_LONE_STEP = 20
"""A single loss that is lower may be that of a hard batch."""
_PEAK_OVER_THE_FIRST_LOSS = 2


@dataclasses.dataclass
class HeldAlarm:
    """An alarm that waits for its experiment. It is saved, since the detectors do not raise it twice."""

    alarm: Alarm | None = None
    revision: int = 0
    """Of the overrides at that time."""

    def state_dict(self) -> dict[str, Any]:
        if self.alarm is None:
            return {}
        return {**dataclasses.asdict(self.alarm), "kind": str(self.alarm.kind), "revision": self.revision}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.alarm = None
        if state:
            self.revision = state["revision"]
            fields = (state[name] for name in ("step", "onset", "level", "message"))
            self.alarm = Alarm(Kind(state["kind"]), *fields)


class _Finding(NamedTuple):
    """A comparison with the weights from before one onset."""

    onset: int
    rise: float
    comparison: Comparison


class Examiner:
    """Holds an alarm back while it records the next steps, and then computes them on the earlier weights.

    It neither runs a step again nor reads any data. Every rank makes the same calls.
    """

    def __init__(
        self,
        config: GuardConfig,
        held_alarm: HeldAlarm,
        points: RestorePoints,
        detectors: Detectors,
        topology: Topology,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._held_alarm = held_alarm
        self._points = points
        self._detectors = detectors
        self._topology = topology
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._recorder: Recorder | None = None
        self._running: tuple[Recording, RngState] | None = None
        self._steps: list[RecordedStep] = []
        self._steps_waited = 0
        self._rise_began: int | None = None
        """The onset of the latest alarm, which may lie before the earliest restore point."""

    @property
    def held_since(self) -> int | None:
        """The onset of the rise that awaits its experiment."""
        held = self._held_alarm
        if held.revision != self._progress.overrides.revision:  # a failed step has led to a remedy meanwhile
            held.alarm = None
        return None if held.alarm is None else held.alarm.onset

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Goes around the user's code in each real step."""
        if self.held_since is None:
            self._forget_steps()
            yield
            return
        self._recorder = self._recorder or Recorder(self._watched)
        rng = RngState.capture(self._watched.device)
        with self._recorder.recording() as recording:
            self._running = recording, rng
            yield

    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        """After each accepted step. A rise comes out of here a few steps after it went in."""
        context, held = result.context, self._held_alarm
        if held.alarm is None:
            if alarm is None or not self._is_worth_examining(alarm):
                return alarm
            self._hold(alarm)
            return None
        if self._running is not None:
            recording, rng = self._running
            recording.finish(context.loss_value)
            self._steps.append(RecordedStep(recording, context.loss, rng))
            self._running = None
        self._steps_waited += 1
        if self._steps_waited < _RECORDED_STEPS:
            return None if alarm is None or alarm.kind is Kind.DIVERGENCE else alarm
        due, held.alarm = held.alarm, None
        self._rise_began = due.onset
        return dataclasses.replace(due, step=context.index)

    def examine(self, fault: Fault) -> Fault:
        """Adds the evidence on a rise. With none, the policy only warns."""
        incident, evidence = fault.incident, fault.evidence
        if incident.kind is not Kind.DIVERGENCE or not self._detectors.judges_loss:
            return fault
        if self._has_blown_up_at_the_start(evidence.onset, incident.step):
            return fault.replace(evidence=evidence.replace(unstable=True))
        if evidence.level is None or not wants_comparison(fault, self._progress.overrides, self._config):
            return fault
        try:
            if self._ranks.any(any(step.recording.reversals.were_seen for step in self._steps)):
                self._detectors.accept_rise()
                raise Inconclusive(
                    "the model reverses a gradient, so training raises a part of this loss on purpose"
                )
            onset, rise, found = self._compare_onsets(evidence.onset, incident.step, evidence.level)
            self._require_weights_from_before_the_rise(found, rise)
        except Interrupted as obstacle:  # the next start takes it up
            self._hold(Alarm(incident.kind, incident.step, evidence.onset, evidence.level, incident.message))
            return not_compared(fault, obstacle)
        except Inconclusive as obstacle:
            return not_compared(fault, obstacle)
        finally:
            self._forget_steps()
        if blame_for(found, rise) is not Blame.WEIGHTS:
            self._detectors.accept_rise()
        if onset != evidence.onset:  # these weights are shown to be sound, so no margin is needed
            evidence = evidence.replace(onset=onset, earliest_restore=found.step)
        return fault.replace(evidence=evidence.replace(comparison=found, level=rise))

    def _compare_onsets(self, onset: int, step: int, level: float) -> _Finding:
        """Weights from between two rises are tried first, since a rollback to them loses least."""
        if (second := self._detectors.second_onset(onset, step)) is not None:
            try:
                finding = self._finding(second, step, level)
            except Interrupted:
                raise
            except Inconclusive:
                return self._finding(onset, step, level)
            if blame_for(finding.comparison, finding.rise) is Blame.WEIGHTS:
                return finding
        return self._minding_earlier_wreck(self._finding(onset, step, level), step, level)

    def _minding_earlier_wreck(self, finding: _Finding, step: int, level: float) -> _Finding:
        """Weights that beat the present ones may be spoilt too, if the rise began amid another."""
        found = finding.comparison
        before = self._detectors.losses(found.step - _STEPS_LOOKED_BACK, found.step - _LATEST_STEPS)
        if blame_for(found, finding.rise) is not Blame.WEIGHTS or not before:
            return finding
        if found.step <= self._progress.floor or not 0 < _TIMES_OF_A_WRECK * median(before) < found.earlier:
            return finding
        try:
            older = self._finding(found.step - 1, step, level)
        except Interrupted:
            raise
        except Inconclusive:
            return finding
        return older if _TIMES_OF_A_WRECK * older.comparison.earlier < found.earlier else finding

    def _finding(self, onset: int, step: int, level: float) -> _Finding:
        rise = self._present_rise(onset, step, level)
        return _Finding(onset, rise, self._compare(onset, rise))

    def _present_rise(self, onset: int, step: int, level: float) -> float:
        """Since the alarm the loss may have climbed on, or have come far down from a peak."""
        before = self._detectors.loss_near(onset)
        latest = self._detectors.losses(step + 1 - _RECORDED_STEPS, step + 1)
        if before is None or not latest:
            return level
        now = fmean(latest) - before
        if now > level:
            return now
        left = max(now, abs(before))  # so that noise does not pass for a large share of nothing
        return left if 0 < left < level / 2 else level

    def _require_weights_from_before_the_rise(self, found: Comparison, rise: float) -> None:
        """Weights from within a rise may convict the present ones, but they cannot clear them."""
        is_from_within = self._rise_began is not None and self._progress.floor > self._rise_began
        if is_from_within and blame_for(found, rise) is not Blame.WEIGHTS:
            raise Inconclusive(f"the oldest usable ones, of step {found.step}, are from within the rise")

    def _hold(self, alarm: Alarm) -> None:
        self._held_alarm.alarm = alarm
        self._held_alarm.revision = self._progress.overrides.revision
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._recorder = None
        self._running = None
        self._steps = []
        self._steps_waited = 0

    def _is_worth_examining(self, alarm: Alarm) -> bool:
        config, detectors = self._config, self._detectors
        if alarm.kind is not Kind.DIVERGENCE or config.on_loss_rise == "warn":
            return False
        if not detectors.judges_loss or self._has_blown_up_at_the_start(alarm.onset, alarm.step):
            return False
        return config.on_loss_rise is not None or not self._ranks.any(detectors.is_adversarial)

    def _has_blown_up_at_the_start(self, onset: int, step: int) -> bool:
        """The loss may be back where it began by now, and untrained weights would do no better."""
        first = self._detectors.losses(0, _FIRST_STEPS)
        latest = self._detectors.losses(step + 1 - _LATEST_STEPS, step + 1)
        if onset >= NO_BASELINE_STEPS or not (first and latest):
            return False
        # Where no rollback reaches before the peak, only a comparison shows that going back gains anything.
        if self._progress.floor > first.index(max(first)):
            return False
        level = abs(fmean(latest))
        high = [loss for loss in first if loss > _PEAK_OF_A_BLOW_UP * level]
        is_back = len(high) > 1 or max(first) > _PEAK_OF_A_LONE_STEP * level
        return is_back and max(first) > _PEAK_OVER_THE_FIRST_LOSS * abs(first[0])

    def _compare(self, onset: int, rise: float) -> Comparison:
        return self._compare_recordings(*self.weights_before(onset), rise)

    def weights_before(self, onset: int) -> tuple[EarlierWeights, float]:
        """Those of the newest restore point, and how much the loss fell between that and the onset."""
        if (point := self._points.read(onset)) is None:
            raise Inconclusive("no snapshot or checkpoint is old enough")
        self._watched.reshard()
        weights = attempt(partial(EarlierWeights, self._watched, point), self._ranks)
        # Where the weights are updated by hand, the script's pruning passes for a part of the update.
        zeroed = attempt(weights.share_zeroed_since, self._ranks) if self._config.pruning is None else 0.0
        if self._ranks.any(zeroed > _SHARE_PRUNED):
            raise Inconclusive(f"the script has set weights to zero since step {weights.step}")
        then, before = self._detectors.loss_near(weights.step), self._detectors.loss_near(onset)
        if then is None or before is None:
            return weights, 0.0
        return weights, max(then - before, 0.0)

    def _compare_recordings(self, weights: EarlierWeights, credit: float, rise: float) -> Comparison:
        steps = self._steps_recorded_on_all_ranks()
        with recorded_losses(steps, weights, self._topology, self._watched, self._ranks) as losses:
            found = compare(losses, rise, credit)
        # A kernel from outside PyTorch is not in a recording, which then gives other numbers altogether.
        is_far_off = abs(found.present - found.logged) > max(rise, abs(found.logged))
        if is_far_off and not found.present > found.logged > found.earlier:
            raise Inconclusive("a recorded step gives another loss when it is run again")
        return found

    def _steps_recorded_on_all_ranks(self) -> list[RecordedStep]:
        obstacles = [step.recording.obstacle for step in self._steps]
        is_sound = [
            not step.recording.obstacle and math.isfinite(step.recording.loss) for step in self._steps
        ]
        on_all = map(all, zip(*self._ranks.gather(is_sound), strict=False))
        steps = [step for step, is_usable in zip(self._steps, on_all, strict=False) if is_usable]
        if not steps:
            give_up_on(next(filter(None, reversed(obstacles)), None), self._ranks)
            raise Inconclusive("no step could be recorded")
        return steps
