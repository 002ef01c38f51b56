"""Tells weights that have got worse from a task that has got harder, by the monitored metric."""

from collections.abc import Callable, Sequence
from statistics import fmean

from guard.config.schema import MonitorConfig
from guard.policy.metric_rules import blames_the_weights
from guard.records import Comparison, Fault
from guard_agents.comm.collective import collective
from guard_agents.diagnosis.detour import Detour
from guard_agents.diagnosis.earlier_weights import EarlierWeights, Inconclusive
from guard_agents.diagnosis.replayed_losses import PastStep
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.step.verdict import Verdict

_OVER_CHANCE = 10


def as_loss(monitor: MonitorConfig, verdict: Verdict) -> float | None:
    """The step's value of the metric, with the sign that makes lower better."""
    value = verdict.metrics[0]
    return None if value is None else monitor.as_loss(value)


class MetricComparison:
    """Runs the latest steps again, on the present weights and on those from before the fall."""

    def __init__(
        self, monitor: MonitorConfig, steps: Sequence[PastStep], detour: Detour, watched: Watched
    ) -> None:
        self._monitor = monitor
        self._steps = steps
        self._detour = detour
        self._watched = watched

    @collective
    def add_to(self, fault: Fault) -> Fault:
        try:
            with self._detour.coming_back() as present:
                found = self._compare(present, fault.evidence.onset, fault.evidence.level or 0.0)
        except Inconclusive as obstacle:
            text = f"{fault.incident.message}; it could not be compared with earlier weights ({obstacle})"
            return fault.replace(incident=fault.incident.replace(message=text))
        return fault.replace(evidence=fault.evidence.replace(comparison=found))

    def _compare(self, present: Tree, onset: int, fall: float) -> Comparison:
        detour, now = self._detour, self._measure(present)

        def against(earlier: Tree) -> Comparison:
            weights = EarlierWeights(self._watched, earlier, present)
            then = self._measure(present, weights.put_in)
            return Comparison(step=weights.step, logged=now, present=now, earlier=then)

        found = against(point := detour.restore_point(onset))
        if not blames_the_weights(found, fall) and found.step < onset:  # these had less training
            if not detour.can_rewind:
                raise Inconclusive(f"the data cannot be read again up to step {onset}")
            found = against(detour.state_at(onset, point))
        if blames_the_weights(found, fall):
            return found
        # A reward that comes with the batch, or from an environment that moves on, would clear any weights.
        if abs(found.earlier - now) <= _OVER_CHANCE * abs(self._measure(present) - now):
            raise Inconclusive("its value in a step does not follow from the weights alone")
        return found

    def _measure(self, present: Tree, change_weights: Callable[[], None] = lambda: None) -> float:
        values = []
        for index, _, batch, set_generators in self._steps:
            self._detour.reset_to(present)
            self._detour.attempt(change_weights)
            set_generators()
            values.append(as_loss(self._monitor, self._detour.evaluate(batch, index).verdict))
        if not (known := [value for value in values if value is not None]):
            raise Inconclusive("the latest steps do not compute it")
        return fmean(known)
