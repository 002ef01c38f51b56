"""Rules for a script whose steps cannot be run again, so that the steps after a fault are the experiment."""

from guard.policy import remedies
from guard.policy.case import Case, Plan
from guard.policy.step_rules import SKIPS_BEFORE_A_CURE
from guard.records import Action, Kind, Settings, Update

_MOST_SKIPS_IN_A_ROW = 5
_FRUITLESS_CUTS = 2


def for_failed_step(case: Case) -> Plan:
    evidence = case.evidence
    if evidence.update is Update.APPLIED:
        return Plan("kept the update, whose gradients were finite, and the buffers as they last were finite")
    if evidence.update is Update.HARMFUL:
        is_first = not (case.episode or evidence.unstable)
        plan = remedies.roll_back(case, Plan(keeps_skips=True)) if is_first else _lower_lr(case)
        return plan or remedies.halt(case, "its updates keep making the weights non-finite", case.step - 1)
    skipped = case.recent_skips
    # A stretch of bad data ends by itself, so only the budget limits its skips.
    is_bad_data = evidence.cause == "bad_input"
    is_lasting = set(range(case.step - _MOST_SKIPS_IN_A_ROW, case.step)) <= set(skipped) and not is_bad_data
    is_blow_up = evidence.unstable and len(skipped) >= SKIPS_BEFORE_A_CURE and not is_bad_data
    may_skip = case.may_skip and not (is_lasting or is_blow_up or case.incident.kind is Kind.SCALE_COLLAPSE)
    if may_skip:
        return Plan("skipped the update", (Action.SKIP,))
    if plan := _lower_lr(case):
        return plan
    tried = ", and a lower learning rate did not cure it" if case.tried(Action.LOWER_LR) else ""
    return remedies.halt(case, f"{'every step fails' if is_lasting else 'too many steps fail'}{tried}")


def for_new_start(case: Case) -> Plan:
    """The script does its own resuming, so the checkpoints of an earlier start are not this one's past."""
    if case.step > 0 or case.settings == Settings():
        factor = case.settings.lr_factor
        kept = f"the learning rate stays at {factor:.3g} of yours" if factor != 1 else ""
        return Plan(kept, abandons=True)
    defaults = {name: value for name, value in Settings() if value != getattr(case.settings, name)}
    return Plan("dropped the remedies of the earlier start", changes=defaults, abandons=True)


def _lower_lr(case: Case) -> Plan | None:
    """None where the rate cannot be the cause, or has been shown not to be."""
    has_trained = (
        case.step > len([step for step in case.overrides.skipped if step < case.step]) or case.episode
    )
    needs_code_change = case.cause is not None and case.cause.needs_code_change and not case.evidence.unstable
    fruitless = [
        cut for cut in case.tried(Action.LOWER_LR) if case.step <= cut.seen_at + 2 * _MOST_SKIPS_IN_A_ROW + 2
    ]
    if not has_trained or needs_code_change or len(fruitless) >= _FRUITLESS_CUTS:
        return None
    return remedies.lower_lr(case)
