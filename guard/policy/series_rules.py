"""Rules for a run whose steps all pass, but whose loss has gone wrong."""

from dataclasses import replace

from guard.detectors.horizons import NO_BASELINE_STEPS, PROGRESS_STEPS, PRUNING_LAG_STEPS
from guard.policy import blame, plans
from guard.policy.case import Case, Plan
from guard.policy.remedies import clipping, gentler_pruning, lower_rate, optimizer_reset
from guard.records import Action, Kind, Remedy

_TRIES_BEFORE_BLAMING_DATA = 2
_SAME_LEVEL_RATIO = 2.0
_MOST_CUTS_FOR_MARGIN = 2
_ROUNDING = 1e-6


def for_divergence(case: Case) -> Plan:
    if _only_warns(case):
        return Plan()
    if (found := case.evidence.comparison) is None:
        is_evident = case.evidence.unstable or case.evidence.cause == "negative_lr"
        return _repair(case) if is_evident else Plan("none, since nothing shows that the weights got worse")
    verdict = blame.blame_for(found, case.evidence.level or 0.0)
    plan = _repair(case) if verdict is blame.Blame.WEIGHTS else Plan("none, training goes on")
    return replace(plan, finding=blame.describe(found, verdict))


def _repair(case: Case) -> Plan:
    if case.evidence.cause == "negative_lr":
        return plans.halt(case, "the guard cannot fix a negative learning rate")
    failed = _same_rise_before(case)
    remedy = gentler_pruning.plan(case) if _follows_pruning(case) else _calm_the_optimizer(case)
    enough_tries = len(failed) >= _TRIES_BEFORE_BLAMING_DATA or len(case.episode) >= case.config.max_remedies
    if failed and (enough_tries or remedy is None):
        return _blame_the_data(case)
    if case.reachable(case.evidence.onset) is None:
        return plans.halt(case, "no snapshot or checkpoint is older than the rise")
    if remedy is None and Action.LOWER_LR in case.evidence.inert:
        return plans.halt(case, "no watched optimizer has a learning rate that can be lowered")
    return remedy or plans.halt(case, "the learning rate is at its minimum (`min_lr_factor`)")


def for_loss_spike(case: Case) -> Plan:
    """Only a warning, unless it shows that a cut at the start of the run was too small.

    The first rate that does not explode is often at the edge of stability, where a model thrashes or loses
    its units. The detectors cannot tell, as they never see it train well.
    """
    if case.evidence.cause != "rough_start" or not case.episode or case.config.mode != "repair":
        return Plan()
    last, margins = case.episode[-1], sum(remedy.kind is Kind.LOSS_SPIKE for remedy in case.episode)
    is_on_trial = Action.LOWER_LR in last.actions and last.from_step == 0 and case.step <= PROGRESS_STEPS
    is_on_trial &= any(remedy.kind is not Kind.DAMAGE for remedy in case.episode)  # it did explode
    has_room = margins < _MOST_CUTS_FOR_MARGIN and len(case.episode) < case.config.max_remedies
    return (lower_rate.plan(case) if is_on_trial and has_room and not _only_warns(case) else None) or Plan()


def for_dead_run(case: Case) -> Plan:
    plan = lower_rate.plan(case) if case.evidence.onset > 0 and len(case.unhelpful) < 2 else None
    return plan or plans.halt(case, "the model is not learning")


def for_quiet_stretch(case: Case) -> Plan:
    """Raise a lowered rate to one that is known to work, or else by one notch."""
    factor = case.evidence.rate_known_to_work or 0.0
    if factor <= case.settings.lr_factor:
        factor = case.settings.lr_factor / case.config.lr_factor
    if factor >= 1 - _ROUNDING:
        return Plan("ended the cut, so the script's own learning rate is used", changes={"lr_factor": 1.0})
    return Plan(
        f"raised the learning rate to {factor:.3g} times the script's value", changes={"lr_factor": factor}
    )


def _only_warns(case: Case) -> bool:
    return (case.config.on_loss_rise or ("warn" if case.evidence.adversarial else "repair")) == "warn"


def _follows_pruning(case: Case) -> bool:
    pruned_at = case.evidence.pruned_at
    return pruned_at is not None and pruned_at >= case.evidence.onset - PRUNING_LAG_STEPS


def _calm_the_optimizer(case: Case) -> Plan | None:
    """Lower the rate. Add clipping if that alone changed nothing, and at the floor try fresh moments."""
    lower = lower_rate.plan(case)
    if case.evidence.onset < NO_BASELINE_STEPS:  # there is no usual gradient yet, and the moments are fresh
        return lower
    clip = clipping.plan(case) if case.unhelpful or lower is None else None
    if lower and clip:
        return replace(
            lower,
            reason=f"{lower.reason}, and {clip.reason}",
            actions=(*lower.actions, *clip.actions),
            changes={**lower.changes, **clip.changes},
        )
    if lower is None and not any(remedy.reset for remedy in case.episode):
        has_moments = Action.RESET_OPTIMIZER not in case.evidence.inert
        last = clip or (optimizer_reset.plan(case) if has_moments else None)
        return last and plans.roll_back(case, last)
    return lower


def _same_rise_before(case: Case) -> list[Remedy]:
    """The remedies that neither moved this rise nor changed its height."""
    level = case.evidence.level
    if not level or case.evidence.onset < NO_BASELINE_STEPS or case.evidence.cause == "lr_jump":
        return []
    if _follows_pruning(case):
        return []
    return [
        remedy
        for remedy in case.episode
        if case.began_like(remedy)
        and not remedy.tolerates
        and remedy.level
        and 1 / _SAME_LEVEL_RATIO <= remedy.level / level <= _SAME_LEVEL_RATIO
    ]


def _blame_the_data(case: Case) -> Plan:
    undo = tuple(remedy for remedy in case.episode if case.began_like(remedy))
    reason = "undid the earlier remedies, since the loss rose again at the same steps"
    reason += ", which points to the data" if case.evidence.comparison is None else ""
    plan = Plan(reason, undo=undo, tolerates=True, advice="look at the data around this step")
    start = max(min(remedy.from_step for remedy in undo), case.evidence.earliest_restore or 0)
    rolled = plans.roll_back(case, plan, start) if start <= case.evidence.onset else None
    return rolled or plan
