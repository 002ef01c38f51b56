"""The plans that rules choose from. One that cannot be carried out is None."""

from dataclasses import replace
from typing import Any

from guard.config import PruningConfig
from guard.horizons import ROLLBACK_MARGIN_STEPS
from guard.policy import rates
from guard.policy.case import Case, Plan
from guard.records import Action, Kind

_CLIP_TIMES_USUAL = 5
_MOST_SLOWDOWNS = 2
_SPARSITY_CUT = 0.1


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


def lower_lr(case: Case) -> Plan | None:
    if not (factors := rates.lower_factors(case)):
        return None
    trials = case.evidence.rate_trials
    factor = best.lr_factor if (best := rates.best_of(trials)) else factors[0]
    reason = f"lowered the learning rate to {factor:.3g} of yours{rates.describe(case)}"
    plan = Plan(reason, (Action.LOWER_LR,), {"lr_factor": factor})
    # A fault that comes back may have begun earlier than it seemed.
    rolled = roll_back(case, plan, margin=ROLLBACK_MARGIN_STEPS * 2 ** len(case.unhelpful))
    if rolled is None or rolled.rollback_to is None:
        return None
    # An overflow after the onset was a symptom, unless it has come back at a lower rate.
    widened = case.tried(Action.CHANGE_PRECISION)
    symptoms = [r for r in widened if r.from_step > rolled.rollback_to and len(widened) == 1]
    return replace(rolled, undo=tuple(symptoms))


def clip_gradients(case: Case) -> Plan | None:
    usual = case.evidence.grad_norm
    if case.settings.clip_norm is not None or not usual or Action.CLIP_GRADIENTS in case.evidence.inert:
        return None
    limit = float(f"{_CLIP_TIMES_USUAL * usual:.2g}")
    return Plan(
        f"turned on gradient clipping at norm {limit:g}", (Action.CLIP_GRADIENTS,), {"clip_norm": limit}
    )


def reset_optimizer(case: Case) -> Plan:
    names = case.evidence.parameters
    scope = f" for {_some(names)}" if names else ""
    return Plan(f"reset the optimizer's state{scope}", (Action.RESET_OPTIMIZER,), reset=names or ("*",))


def change_precision(reason: str, **changes: Any) -> Plan:
    return Plan(reason, (Action.CHANGE_PRECISION,), changes)


def keep_channels_alive() -> Plan:
    reason = "changed the masks to keep a weight in every channel, at the same sparsity"
    return Plan(reason, (Action.ADJUST_PRUNING,), {"live_channels": True})


def exempt_layers(case: Case) -> Plan:
    names = case.evidence.parameters
    dense = tuple(dict.fromkeys((*case.settings.dense, *names)))
    return Plan(f"exempted {_some(names)} from pruning", (Action.ADJUST_PRUNING,), {"dense": dense})


def ease_pruning(case: Case) -> Plan | None:
    """Prune later and more slowly; only when that has failed, prune less."""
    schedule, pruned_at = case.pruning, case.evidence.pruned_at
    if schedule is None or pruned_at is None:
        return None
    eased_before = sum("pruning" in case.replaced_by(remedy) for remedy in case.episode)
    # A sparser model may bear a lower rate than a dense one, and that costs less than giving up sparsity.
    may_be_the_rate = case.incident.kind is Kind.DIVERGENCE and not case.tried(Action.LOWER_LR)
    if eased_before >= _MOST_SLOWDOWNS and may_be_the_rate and (lower := lower_lr(case)):
        return lower
    if eased_before < _MOST_SLOWDOWNS:
        eased = _slower(schedule, pruned_at, less_often=eased_before > 0)
        reason = (
            f"slowed pruning down: from step {eased.begin_step}, every {eased.frequency} steps, "
            f"to reach {eased.final_sparsity:.0%} at step {eased.end_step}"
        )
    elif (final := round(schedule.final_sparsity - _SPARSITY_CUT, 6)) > 0:
        changes = {"final_sparsity": final, "initial_sparsity": min(schedule.initial_sparsity, final)}
        eased = schedule.model_copy(update=changes)
        reason = (
            f"lowered the final sparsity from {schedule.final_sparsity:.0%} to {final:.0%}, as a last resort"
        )
    else:
        return None
    fruitless = tuple(remedy for remedy in case.unhelpful if Action.LOWER_LR in remedy.actions)
    plan = Plan(reason, (Action.ADJUST_PRUNING,), {"pruning": eased}, undo=fruitless)
    if pruned_at == case.step and case.incident.kind is not Kind.DIVERGENCE:
        return plan
    return roll_back(case, plan, min(pruned_at, case.evidence.onset))


def _slower(schedule: PruningConfig, pruned_at: int, less_often: bool) -> PruningConfig:
    frequency = schedule.frequency * (2 if less_often else 1)
    at_the_start = pruned_at <= schedule.begin_step
    begin = schedule.begin_step + (frequency if at_the_start else 0)
    span = 2 * max(schedule.end_step - schedule.begin_step, frequency)
    initial = 0.0 if at_the_start else schedule.initial_sparsity
    changes = {
        "begin_step": begin,
        "end_step": begin + span,
        "frequency": frequency,
        "initial_sparsity": initial,
    }
    return schedule.model_copy(update=changes)


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
