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
        return Plan(advice="set `monitor: {metric: reward, goal: max}` to have such a fall rolled back")
    if fall is None:
        return Plan("none, since a fall this early in a run may be normal exploration")
    if found is None:
        is_evident = case.evidence.unstable or case.evidence.cause in ("lr_jump", "lr_rise")
        return _repair(case) if is_evident else Plan("none, since nothing shows that the weights got worse")
    measured = (
        f"on the same recent batches, `{monitor.metric}` is {monitor.as_loss(found.present):.3g} with the "
        f"current weights and {monitor.as_loss(found.earlier):.3g} with the weights of step {found.step}"
    )
    if blames_the_weights(found, fall):
        return replace(_repair(case), finding=f"{measured}.\nSo the weights have got worse")
    finding = f"{measured}.\nSo the weights are not to blame: the task has probably changed"
    return Plan("none, training goes on", finding=finding)


def _repair(case: Case) -> Plan:
    evidence = case.evidence
    if case.reachable(evidence.onset) is None:
        return Plan("none, since no snapshot or checkpoint is older than the fall")
    return lower_rate.plan(case) or plans.halt(case, "the learning rate cannot be lowered any further")
