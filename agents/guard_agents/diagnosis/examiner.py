"""Makes the experiments that the policy asks for before it rolls a run back."""

from functools import partial

from guard.config import GuardConfig
from guard.policy.blame import Blame, blame_for
from guard.policy.requests import wants_comparison
from guard.records import Comparison, Fault, Kind
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.comparison import compare, with_comparison
from guard_agents.diagnosis.detour import Detour
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.metric_comparison import MetricComparison, as_loss
from guard_agents.diagnosis.rate_trials import with_rate_trials
from guard_agents.diagnosis.replayed_losses import LatestSteps, PastStep, ReplayedLosses, mean_loss
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.undo import Undo

_STEPS_COMPARED = 5
_CLEAR_SHARE_OF_THE_RISE = 1 / 6
_ORDINARY_RISE = 100


class Examiner:
    """Compares a risen loss with that of the weights before its onset, and tries lower rates."""

    def __init__(
        self,
        config: GuardConfig,
        detour: Detour,
        detectors: Detectors,
        undo: Undo,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._detour = detour
        self._detectors = detectors
        self._undo = undo
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._latest = LatestSteps()

    def note_step(self, batch: Batch) -> None:
        set_generators = partial(self._undo.rng.restore, self._watched.device)
        index = self._progress.index
        for loss in self._detectors.losses(index, index + 1):
            self._latest.add(PastStep(index, loss, batch, set_generators))

    @collective
    def examine(self, fault: Fault) -> Fault:
        overrides = self._progress.overrides
        if fault.incident.kind is Kind.METRIC_COLLAPSE:
            return self._by_metric(fault)
        if not self._detectors.judges_loss:
            return fault
        if wants_comparison(fault, overrides, self._config):
            fault = self._with_comparison(fault)
        return with_rate_trials(fault, overrides, self._config, self._detour)

    def _by_metric(self, fault: Fault) -> Fault:
        config, overrides = self._config, self._progress.overrides
        if config.monitor is None or not wants_comparison(fault, overrides, config):
            return fault
        steps = self._latest.on_all(self._ranks)
        fault = MetricComparison(config.monitor, steps, self._detour, self._watched).add_to(fault)
        return with_rate_trials(fault, overrides, config, self._detour, partial(as_loss, config.monitor))

    def _with_comparison(self, fault: Fault) -> Fault:
        steps = self._telling_steps(fault.evidence.level or 0.0)

        def measure(_: float, onset: int, rise: float) -> Comparison:
            with self._detour.coming_back() as present:
                return self._compare(steps, present, onset, rise)

        return with_comparison(fault, [step.loss for step in steps], self._detectors, measure)

    def _telling_steps(self, rise: float) -> list[PastStep]:
        """The last few, or those before them if the loss is in a dip between two bursts."""
        steps = self._latest.on_all(self._ranks)
        before, last = steps[:-_STEPS_COMPARED], steps[-_STEPS_COMPARED:]
        return before if before and mean_loss(before) - mean_loss(last) > rise / 2 else last

    def _compare(self, steps: list[PastStep], present: Tree, onset: int, rise: float) -> Comparison:
        detour = self._detour

        def against(earlier: Tree) -> Comparison:
            weights = detour.attempt(partial(EarlierWeights, self._watched, earlier, present))
            return compare(ReplayedLosses(steps, weights, present, detour, self._ranks), rise)

        point = detour.restore_point(onset)
        found = against(point)
        if found.step == onset or not detour.can_rewind or self._clears_the_run(found, onset, rise):
            return found
        at_onset = detour.state_at(onset, point)
        detour.reset_to(present)
        return against(at_onset)

    def _clears_the_run(self, found: Comparison, onset: int, rise: float) -> bool:
        """Whether older weights show beyond doubt that those of the onset would do no better.

        That spares most healthy runs a rewind of their data. The older weights are credited with twice what
        the run went on to learn.
        """
        then, before = self._detectors.loss_near(found.step), self._detectors.loss_near(onset)
        if then is None or before is None or found.logged - before > _ORDINARY_RISE * abs(before):
            return False
        credit = 2 * max(then - before, 0) + _CLEAR_SHARE_OF_THE_RISE * rise
        credited = found.replace(earlier=found.earlier - credit)
        return blame_for(found, rise) is blame_for(credited, rise) is Blame.OBJECTIVE
