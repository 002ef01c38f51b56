"""The rule for a run whose monitored metric, such as a reward, has collapsed."""

from dataclasses import replace

from guard.policy import remedies
from guard.policy.case import Case, Plan
from guard.records import Action, Comparison

_TRIES_BEFORE_BLAMING_THE_TASK = 2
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
        return _repair(case)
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
    cuts = tuple(each for each in case.episode if case.began_like(each) and Action.LOWER_LR in each.actions)
    # Under a rate that keeps climbing, each cut puts the collapse off by only a few steps.
    may_be_the_task = evidence.comparison is None and evidence.cause not in ("lr_jump", "lr_rise")
    if may_be_the_task and len(cuts) >= _TRIES_BEFORE_BLAMING_THE_TASK:
        reason = "undid the remedies, since a lower learning rate did not move it"
        plan = Plan(reason, undo=cuts, tolerates=True)
        return remedies.roll_back(case, plan, min(each.from_step for each in cuts)) or plan
    return remedies.lower_lr(case) or remedies.halt(case, "the learning rate cannot be lowered any further")
