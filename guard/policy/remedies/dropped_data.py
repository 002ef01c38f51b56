"""Leaves out a stretch of bad data, in hindsight. `Overrides.skips` applies it."""

from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import RemedyType
from guard.records import Action
from guard.records.directives import DROPPED

_LEAST_STEPS_COUNTED = 500
"""So that the budget of a run that has just begun has room for one stretch."""


class DroppedData(RemedyType):
    """Its value lists the stretches, each as its first step and the first one after it."""

    action = Action.SKIP
    setting = DROPPED

    def describe(self, value: list[list[int]]) -> str:
        return "dropped the batches of steps " + ", ".join(f"{start} to {end - 1}" for start, end in value)

    def abbreviate(self, value: list[list[int]]) -> str:
        return f"{sum(end - start for start, end in value)} batches dropped"


def plan(case: Case) -> Plan:
    """Go back to before the stretch, if earlier weights have shown that it did harm."""
    start, end = case.evidence.onset, case.evidence.stretch_end
    if end is None or case.evidence.comparison is None:
        return Plan()
    if case.config.on_loss_rise == "warn" or case.config.mode != "repair":
        return Plan()
    stretches = [*(case.settings.value(DROPPED) or []), [start, end]]
    dropped = sum(last - first for first, last in stretches)
    if dropped > case.config.max_skip_share * max(case.step, _LEAST_STEPS_COUNTED):
        return Plan("none, since `max_skip_share` does not allow dropping so many batches")
    drop = Plan(f"dropped these {end - start} batches", (DroppedData.action,), {DROPPED: stretches})
    return plans.roll_back(case, drop) or Plan(
        "none, since no snapshot or checkpoint is older than these batches"
    )
