"""The rule for a run whose monitored metric, such as a reward, has collapsed."""

from dataclasses import replace

from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies import lower_rate
from guard.records import Comparison

_SHARE_OF_THE_FALL = 1 / 3


def blames_the_weights(found: Comparison, fall: float) -> bool:
    """`found` holds the metric as a loss."""
    return found.present - found.earlier > _SHARE_OF_THE_FALL * fall


def for_metric_collapse(case: Case) -> Plan:
    monitor, found, fall = case.config.monitor, case.evidence.comparison, case.evidence.level
    if monitor is None:
        return Plan("set `monitor: {metric: reward, goal: max}` to have such a fall rolled back")
    if fall is None:
        return Plan("it began too early to be told from exploration, so training goes on")
    if found is None:
        is_evident = case.evidence.unstable or case.evidence.cause in ("lr_jump", "lr_rise")
        return _repair(case) if is_evident else Plan("nothing shows a fault, so training goes on untouched")
    numbers = f"({monitor.as_loss(found.earlier):.3g} against {monitor.as_loss(found.present):.3g})"
    weights = f"the weights of step {found.step}"
    if blames_the_weights(found, fall):
        return replace(_repair(case), finding=f"{weights} do better on the latest batches {numbers}")
    finding = f"{weights} do little or no better on the latest batches {numbers}, so the task has changed"
    return Plan("training goes on untouched", finding=finding)


def _repair(case: Case) -> Plan:
    evidence = case.evidence
    if case.reachable(evidence.onset) is None:
        return Plan("no restore point is older than that, so training goes on")
    return lower_rate.plan(case) or plans.halt(case, "the learning rate cannot be lowered any further")
