"""The plans that change no setting: a halt, and a rollback that carries another plan."""

from dataclasses import replace

from guard.policy.case import Case, Plan
from guard.records import Action


def halt(case: Case, reason: str, onset: int | None = None) -> Plan:
    """Stop, in the last healthy state."""
    onset = case.evidence.onset if onset is None else min(onset, case.evidence.onset)
    target = case.reachable(onset) if onset < case.step else None
    actions = (Action.HALT,) if target is None else (Action.ROLLBACK, Action.HALT)
    undone = ", and undid the remedies that had not helped" if case.unhelpful else ""
    return Plan(f"halted because {reason}{undone}", actions, undo=case.unhelpful, rollback_to=target)


def roll_back(case: Case, plan: Plan, onset: int | None = None, margin: int = 0) -> Plan | None:
    """The same plan, applied from before the fault began."""
    target = case.reachable(case.evidence.onset if onset is None else onset, margin)
    if target is None:
        return None
    reason = "rolled back" + (f" and {plan.reason}" if plan.reason else "")
    return replace(plan, reason=reason, actions=(Action.ROLLBACK, *plan.actions), rollback_to=target)


def give_back_skips(case: Case, plan: Plan) -> Plan:
    """The same plan, applied from the first recent skip or the fault's onset, so that no batch is lost."""
    starts = [*case.recent_skips, case.evidence.onset]
    start = min((step for step in starts if case.reachable(step) is not None), default=case.step)
    return (roll_back(case, plan, start) if start < case.step else None) or plan
