"""Tells weights that have got worse from a task that has got harder, by the monitored metric."""

from collections.abc import Callable, Sequence
from statistics import fmean

from guard.config.schema import MonitorConfig
from guard.policy.metric_rules import blames_the_weights
from guard.records import Comparison, Evidence, Fault
from guard_agents.diagnosis.comparison import not_compared
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.obstacles import Inconclusive
from guard_agents.diagnosis.replayed_losses import PastStep, run_again
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.diagnosis.sandbox import StepSandbox
from guard_agents.step.verdict import Verdict

_OVER_CHANCE = 10


def as_loss(monitor: MonitorConfig, verdict: Verdict) -> float | None:
    """The step's value of the metric, with the sign that makes lower better."""
    value = verdict.metrics[0]
    return None if value is None else monitor.as_loss(value)


class MetricComparison:
    """Runs the latest steps again, on the present weights and on those from before the fall."""

    def __init__(self, monitor: MonitorConfig, steps: Sequence[PastStep], replayer: Replayer) -> None:
        self._monitor = monitor
        self._steps = steps
        self._replayer = replayer

    def add_to(self, fault: Fault, earlier_weights: Callable[[], EarlierWeights]) -> Fault:
        """Every rank calls this, after a step that stands."""
        try:
            with self._replayer.sandbox() as sandbox:
                found = self._compare(sandbox, earlier_weights(), fault.evidence)
        except Inconclusive as obstacle:
            return not_compared(fault, obstacle)
        return fault.replace(evidence=fault.evidence.replace(comparison=found))

    def _compare(self, sandbox: StepSandbox, weights: EarlierWeights, evidence: Evidence) -> Comparison:
        now = self._measure(sandbox)
        then = self._measure(sandbox, weights.put_in)
        found = Comparison(step=weights.step, logged=now, present=now, earlier=then)
        if blames_the_weights(found, evidence.level or 0.0):
            return found
        if 2 * weights.step < evidence.onset:
            raise Inconclusive(f"the weights of step {weights.step} were too little trained to compare with")
        # A reward that comes with the batch, or from an environment that moves on, would clear any weights.
        if abs(found.earlier - now) <= _OVER_CHANCE * abs(self._measure(sandbox) - now):
            raise Inconclusive("the metric depends on more than the weights and the batch")
        return found

    def _measure(self, sandbox: StepSandbox, change_weights: Callable[[], None] = lambda: None) -> float:
        verdicts = [run_again(step, change_weights, sandbox, self._replayer) for step in self._steps]
        values = [as_loss(self._monitor, verdict) for verdict in verdicts]
        if not (known := [value for value in values if value is not None]):
            raise Inconclusive("the latest steps do not compute the metric")
        return fmean(known)
