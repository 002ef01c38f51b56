"""Rules for a single step that failed, and for state that went bad."""

from dataclasses import replace

from guard.detectors.horizons import NO_TREND_STEPS
from guard.policy import plans, remedies
from guard.policy.case import Case, Plan
from guard.policy.remedies import clipping, lower_rate
from guard.records import Action, Experiment, Kind, Phase

SKIPS_BEFORE_A_CURE = 2
"""After this many recent skips, a setting that cures the fault beats skipping again."""
_FRUITLESS_CUTS = 2
_MOST_RETRIES_OF_A_STEP = 3
_MOST_RECENT_RETRIES = 20
_SKIP = Plan("skipped the batch", (Action.SKIP,))


def for_failed_step(case: Case) -> Plan:
    evidence = case.evidence
    if evidence.passed(Experiment.SAME_BATCH):
        return _retry(case)
    if case.cause is not None and not case.cause.is_about_values:
        return _SKIP if case.may_skip else _halt(case, "too many batches raise errors")
    cure = _cure(case)
    bad_data = case.incident.phase is Phase.INPUT and evidence.passed(Experiment.EARLIER_BATCH) is not False
    never_worked = evidence.passed(Experiment.NEXT_BATCH) is False and case.step == 0
    belongs_to_batch = _is_isolated(case) or (bad_data and not never_worked)
    recurring = len(case.recent_skips) >= SKIPS_BEFORE_A_CURE
    has_better_remedy = recurring and (cure is not None or (evidence.unstable and not bad_data))
    may_skip = case.may_skip and case.incident.kind is not Kind.SCALE_COLLAPSE
    if belongs_to_batch and may_skip and not has_better_remedy:
        return _SKIP
    if bad_data:
        return _halt(case, "too many batches are bad")
    cures_pruning = cure is not None and Action.ADJUST_PRUNING in cure.actions
    if evidence.unstable and not cures_pruning and (plan := lower_rate.plan(case)):
        return plan
    if cure is not None:
        return replace(cure, undo=tuple(r for r in case.unhelpful if Action.LOWER_LR in r.actions))
    if _may_be_the_rate(case) and (plan := lower_rate.plan(case)):
        return plan
    if belongs_to_batch and case.incident.kind is not Kind.SCALE_COLLAPSE:
        return _halt(case, "too many batches fail, and no remedy helps")
    if case.tried(Action.LOWER_LR):
        return _halt(case, "a lower learning rate did not help")
    return _halt(case, "none of the guard's remedies can fix this")


def for_gradient_spike(case: Case) -> Plan:
    """A finite gradient never halts a run: if it is no lone outlier, the loss will tell."""
    if case.evidence.passed(Experiment.SAME_BATCH):
        return _retry(case)
    if not _is_isolated(case):
        return Plan("applied the update, since the spike was not traced to this one batch")
    if case.may_skip:
        return _SKIP
    if clip := clipping.plan(case):
        return plans.give_back_skips(case, clip)
    return Plan("applied the update, since too many batches have been skipped (`max_skip_share`)")


def for_bad_state(case: Case) -> Plan:
    if case.step == 0:
        return plans.halt(case, "there is no earlier state to go back to")
    if any(
        remedy.kind is case.incident.kind and remedy.actions == (Action.ROLLBACK,) for remedy in case.episode
    ):
        return plans.halt(case, "the same fault came back after a rollback")
    plan = plans.roll_back(case, Plan(keeps_skips=True))
    return plan or plans.halt(case, "no snapshot or checkpoint is older than the fault")


def for_faulty_host(case: Case) -> Plan:
    """The other ranks have trained on its results, and it would go on to spoil more."""
    if not case.evidence.supervised:
        return plans.halt(case, "only `guard run` and `GuardedTrainer` can move a job off a host")
    leave = Plan(f"restarted the workers without {case.incident.host}", (Action.RESTART,), keeps_skips=True)
    oldest = max(case.evidence.onset, case.evidence.earliest_restore or 0)
    return plans.roll_back(case, leave, oldest) or leave


def _halt(case: Case, reason: str) -> Plan:
    # The skips were a mistake, and a run that has hardly begun loses nothing by giving them back.
    starts = case.recent_skips if case.step < NO_TREND_STEPS else []
    # Weights that fail on the batch they were last trained on are not healthy, finite as they are.
    starts += [case.step - 1] if case.evidence.passed(Experiment.EARLIER_BATCH) is False else []
    reachable = [step for step in starts if case.reachable(step) is not None]
    return plans.halt(case, reason, min(reachable, default=None))


def _is_isolated(case: Case) -> bool:
    """Where no other batch could be tried, a skip is the experiment, and its budget bounds the cost."""
    trials = map(case.evidence.passed, (Experiment.NEXT_BATCH, Experiment.EARLIER_BATCH))
    shown = next((passed for passed in trials if passed is not None), None)
    return _cure(case) is None if shown is None else shown


def _retry(case: Case) -> Plan:
    retried = case.recent(case.overrides.retried)
    if retried.count(case.step) >= _MOST_RETRIES_OF_A_STEP or len(retried) >= _MOST_RECENT_RETRIES:
        return plans.halt(case, "steps keep failing at random")
    return Plan("ran the step again", (Action.RETRY,))


def _may_be_the_rate(case: Case) -> bool:
    """Before any update the rate has had no effect, and in the first steps no trend can show that it has."""
    if case.step == 0 or case.evidence.cause in ("stale_mask", "negative_lr"):
        return False
    evidence = case.evidence
    model_works = evidence.passed(Experiment.NEXT_BATCH) or evidence.passed(Experiment.EARLIER_BATCH)
    if model_works and sum(Action.LOWER_LR in each.actions for each in case.unhelpful) >= _FRUITLESS_CUTS:
        return False
    return case.step < NO_TREND_STEPS or case.cause is None or not case.cause.needs_code_change


def _cure(case: Case) -> Plan | None:
    """The smallest change of settings under which the failed step passed."""
    cures = (remedy.cure(case, experiment) for remedy, experiment in remedies.proven(case.evidence))
    return next(filter(None, cures), None)
