"""The experiments that the policy wants made before it acts. Their results come back as evidence."""

from typing import NamedTuple

from guard.config import GuardConfig
from guard.policy import race_rules
from guard.policy.case import Case
from guard.policy.decisions import as_repairing, decide, overrides_after
from guard.policy.remedies import lower_rate
from guard.records import Action, Fault, Kind, Overrides

_COMPARED = (Kind.DIVERGENCE, Kind.METRIC_COLLAPSE)


class LapRequest(NamedTuple):
    """Train from before step `start` to before step `end` under these overrides."""

    entry: str
    start: int
    end: int
    overrides: Overrides
    cool_down_steps: int = 0
    """Then train this many more, while the rate runs down to 0, and judge the lap by those."""
    heeds_signs: bool = False
    """Give the lap up at a sign of damage."""


def wants_comparison(fault: Fault, overrides: Overrides, config: GuardConfig) -> bool:
    """For any rise of the loss, or collapse of a metric, that might lead to more than a warning."""
    if fault.incident.kind not in _COMPARED or fault.evidence.cause == "negative_lr":
        return False
    proven = fault.replace(evidence=fault.evidence.replace(inert=(), unstable=True))
    return bool(decide(proven, overrides, as_repairing(config)).incident.actions)


def next_lap(fault: Fault, overrides: Overrides, config: GuardConfig) -> LapRequest | None:
    """Return the lap that the fault's race needs next, or None if it is over.

    After a sign of damage the run may be healthy, and has to be put back. After any other fault the decision
    is a rollback to the laps' start, whatever they show.
    """
    case = Case(fault, overrides, config)
    return _after_a_sign(case) if fault.incident.kind is Kind.DAMAGE else _after_a_proven_fault(case)


def _after_a_sign(case: Case) -> LapRequest | None:
    entry = race_rules.standing(case)
    if not isinstance(entry, race_rules.Entry):
        return None
    cool_down_steps = race_rules.COOL_DOWN_STEPS
    if entry.contender is None:
        return LapRequest(race_rules.CONTROL, case.step, case.step, case.overrides, cool_down_steps)
    name = entry.contender.entry
    plan = entry.contender.plan
    assert plan.rollback_to is not None
    overrides = overrides_after(case, plan)
    return LapRequest(name, plan.rollback_to, case.step, overrides, cool_down_steps, entry.has_successor)


def _after_a_proven_fault(case: Case) -> LapRequest | None:
    if (factor := lower_rate.next_to_try(case)) is None:
        return None
    directive = decide(case.fault, case.overrides, case.config)
    actions, start = directive.incident.actions, directive.rollback_to
    if start is None or Action.LOWER_LR not in actions or Action.RESTART in actions:
        return None
    *earlier, cut = directive.overrides.remedies
    tried = cut.replace(settings=cut.settings.replace(lr_factor=factor))
    overrides = case.overrides.replace(remedies=(*earlier, tried))
    end = case.step + case.config.lr_trial_steps
    heeds_signs = case.incident.kind is not Kind.METRIC_COLLAPSE
    return LapRequest(lower_rate.entry_for(factor), start, end, overrides, heeds_signs=heeds_signs)
