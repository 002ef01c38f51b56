"""The further experiments on a rise or a collapse that a step which can be run again allows."""

import math
from functools import partial

from guard.config import GuardConfig
from guard.policy.requests import wants_comparison
from guard.records import Comparison, Fault, Kind
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.comparison import compare
from guard_agents.diagnosis.examiner import Examiner, HeldAlarm
from guard_agents.diagnosis.input_scale import with_input_scale
from guard_agents.diagnosis.metric_comparison import MetricComparison, as_loss
from guard_agents.diagnosis.obstacles import Inconclusive, Interrupted
from guard_agents.diagnosis.race import Race
from guard_agents.diagnosis.replayed_losses import LatestSteps, PastStep, ReplayedLosses
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.undo import Undo

_STEPS_COMPARED = 5
_ROUNDING = 0.02


class ReplayingExaminer(Examiner):
    """Runs the latest steps again where a recording cannot tell, and has other settings raced."""

    def __init__(
        self,
        config: GuardConfig,
        held_alarm: HeldAlarm,
        replayer: Replayer,
        race: Race,
        latest: LatestSteps,
        undo: Undo,
        points: RestorePoints,
        detectors: Detectors,
        topology: Topology,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        super().__init__(config, held_alarm, points, detectors, topology, progress, watched, ranks)
        self._replayer = replayer
        self._undo = undo
        self._race = race
        self._latest = latest

    def note_step(self, batch: Batch) -> None:
        set_generators = partial(self._undo.rng.restore, self._watched.device)
        index = self._progress.index
        for loss in self._detectors.losses(index, index + 1):
            self._latest.add(PastStep(index, loss, batch, set_generators))

    def examine(self, fault: Fault) -> Fault:
        if fault.incident.kind is Kind.METRIC_COLLAPSE:
            return self._by_metric(fault)
        if not self._detectors.judges_loss:
            return fault
        fault = super().examine(fault)
        is_a_blow_up = fault.incident.kind is Kind.DIVERGENCE or fault.evidence.unstable
        if is_a_blow_up and (steps := self._latest.on_all(self._ranks)):
            fault = with_input_scale(fault, steps[-1].batch, self._ranks)
        return self._race.after_proven_fault(fault)

    def _by_metric(self, fault: Fault) -> Fault:
        config, overrides = self._config, self._progress.overrides
        if (
            config.monitor is None
            or config.mode == "observe"
            or not wants_comparison(fault, overrides, config)
        ):
            return fault
        steps = self._latest.on_all(self._ranks)
        comparison = MetricComparison(config.monitor, steps, self._replayer)
        fault = comparison.add_to(fault, lambda: self.weights_before(fault.evidence.onset)[0])
        return self._race.after_proven_fault(fault, partial(as_loss, config.monitor))

    def _compare(self, onset: int, rise: float) -> Comparison:
        weights, credit = self.weights_before(onset)
        may_repeat = self._replayer.may_repeat and self._config.mode != "observe"
        is_partial = self._ranks.any(not self._recordings_are_whole())
        if not (is_partial and may_repeat):
            try:
                return self._compare_recordings(weights, credit, rise)
            except Inconclusive as obstacle:
                if isinstance(obstacle, Interrupted) or not may_repeat:
                    raise
        steps = self._latest.on_all(self._ranks)[-_STEPS_COMPARED:]
        with self._replayer.sandbox() as sandbox:
            losses = ReplayedLosses(steps, weights, sandbox, self._replayer, self._watched, self._ranks)
            return compare(losses, rise, credit)

    def _recordings_are_whole(self) -> bool:
        """Not if the step returns another loss than the one that it calls `backward` on, scaling aside."""
        factors = [step.factor for step in self._steps]
        is_same_loss = all(math.isclose(factor, factors[0], rel_tol=_ROUNDING) for factor in factors)
        return is_same_loss and not any(step.recording.is_partial for step in self._steps)
