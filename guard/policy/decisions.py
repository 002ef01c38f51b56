"""Picks the rule for a fault, holds it to the mode and the budget, and writes its plan as a directive."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import Any

from guard.config import GuardConfig
from guard.detectors import Alarm
from guard.detectors.horizons import RECENT_STEPS
from guard.policy import (
    advice,
    command_rules,
    effect_rules,
    live_rules,
    metric_rules,
    plans,
    race_rules,
    search_rules,
    series_rules,
    step_rules,
)
from guard.policy.case import Case, Plan
from guard.policy.remedies import dropped_data, lower_rate, optimizer_reset
from guard.records import (
    Action,
    Directive,
    Evidence,
    Fault,
    Incident,
    Kind,
    Overrides,
    Phase,
    Remedy,
    Settings,
    Update,
)
from guard.text.messages import NO_ACTION

_RULES = {
    Kind.NON_FINITE: step_rules.for_failed_step,
    Kind.STEP_ERROR: step_rules.for_failed_step,
    Kind.SCALE_COLLAPSE: step_rules.for_failed_step,
    Kind.GRADIENT_SPIKE: step_rules.for_gradient_spike,
    Kind.REPLICA_MISMATCH: step_rules.for_bad_state,
    Kind.FAULTY_HOST: step_rules.for_faulty_host,
    Kind.MOMENT_OVERFLOW: optimizer_reset.plan,
    Kind.LOSS_SPIKE: series_rules.for_loss_spike,
    Kind.DIVERGENCE: series_rules.for_divergence,
    Kind.METRIC_COLLAPSE: metric_rules.for_metric_collapse,
    Kind.DEAD_RUN: series_rules.for_dead_run,
    Kind.DAMAGE: race_rules.for_damage,
    Kind.BAD_STRETCH: dropped_data.plan,
    Kind.NEW_START: live_rules.for_new_start,
    Kind.QUIET_STRETCH: series_rules.for_quiet_stretch,
}
_LOCAL_ACTIONS = {Action.SKIP, Action.RETRY}


def decide(fault: Fault, overrides: Overrides, config: GuardConfig) -> Directive:
    inert = dict.fromkeys((*fault.evidence.inert, *effect_rules.withdrawn(overrides)))
    case = Case(fault.replace(evidence=fault.evidence.replace(inert=tuple(inert))), overrides, config)
    return _directive(case, _with_restart(case, _plan(case)))


def decide_locally(fault: Fault, overrides: Overrides, config: GuardConfig) -> Directive | None:
    """The directive, if it is one that agents may apply without asking: a warning, a retry or a skip."""
    directive = decide(fault, overrides, config)
    is_small = _LOCAL_ACTIONS.issuperset(directive.incident.actions)
    unchanged = directive.overrides.revision == overrides.revision
    return directive if is_small and unchanged and fault.command is None else None


def as_repairing(config: GuardConfig) -> GuardConfig:
    """Return the config under which an observed run's faults are examined, to tell what would be done."""
    return config.model_copy(update={"mode": "repair"}) if config.mode == "observe" else config


def fault_from_alarm(alarm: Alarm, **evidence: Any) -> Fault:
    incident = Incident(step=alarm.step, kind=alarm.kind, message=alarm.message)
    return Fault(incident=incident, evidence=Evidence(onset=alarm.onset, level=alarm.level, **evidence))


def _plan(case: Case) -> Plan:
    if case.fault.command is not None:
        return command_rules.for_command(case, case.fault.command)
    if case.incident.kind is Kind.NO_EFFECT:
        return effect_rules.for_no_effect(case)
    rule = _RULES.get(case.incident.kind)
    if case.config.mode == "observe":
        return Plan(finding=_plan(replace(case, config=as_repairing(case.config))).finding)
    is_new_start = case.incident.kind is Kind.NEW_START
    if rule is None or (search_rules.only_observes(case.overrides, case.config) and not is_new_start):
        return Plan()
    if case.evidence.update is not None and case.incident.kind is not Kind.DAMAGE:
        rule = live_rules.for_failed_step
    elif case.incident.kind is Kind.NON_FINITE and case.incident.phase is Phase.STATE:
        rule = step_rules.for_bad_state
    plan = rule(case)
    if Action.HALT in plan.actions and _script_rides_it_out(case):
        plan = Plan("skipped the batch, as the script would have done without the guard", (Action.SKIP,))
    limited = _within_limits(case, plan)
    if case.config.search and case.config.mode == "repair":
        limited = search_rules.within_a_search(case, limited)
    return replace(limited, finding=plan.finding)


def _script_rides_it_out(case: Case) -> bool:
    """Whether this may be a stretch of bad data that the script trains through, up to a quarter of it."""
    evidence = case.evidence
    may_be_data = evidence.cause == "bad_input" or (evidence.cause is None and evidence.update is not None)
    has_trained = case.step > len(case.overrides.skipped)
    is_left_out = evidence.overflowed and case.incident.kind is Kind.NON_FINITE
    is_left_out &= evidence.update in (None, Update.VETOED)
    return is_left_out and may_be_data and has_trained and len(case.recent_skips) < RECENT_STEPS // 4


def _within_limits(case: Case, plan: Plan) -> Plan:
    if not plan.actions or Action.HALT in plan.actions:
        return plan
    if case.config.mode == "halt":
        return plans.halt(case, "the mode is `halt`")
    is_budgeted = not (_LOCAL_ACTIONS.issuperset(plan.actions) or plan.tolerates)
    if is_budgeted and len(case.episode) >= case.config.max_remedies:
        return plans.halt(
            case, f"the limit on remedies is reached (`max_remedies`: {case.config.max_remedies})"
        )
    return plan


def _with_restart(case: Case, plan: Plan) -> Plan:
    asked = case.config.restart_for
    needs_restart = (
        ("precision" in plan.changes and case.evidence.wrapped_half_weights)
        or (Action.CHANGE_PRECISION in plan.actions and "precision" in asked)
        or (Action.ADJUST_PRUNING in plan.actions and "pruning" in asked)
    )
    if not (needs_restart and case.evidence.supervised):
        return plan
    return replace(
        plan, reason=f"{plan.reason}, restarting the workers", actions=(*plan.actions, Action.RESTART)
    )


def _directive(case: Case, plan: Plan) -> Directive:
    incident = _explained(case, plan).replace(actions=plan.actions)
    return Directive(incident=incident, overrides=overrides_after(case, plan), rollback_to=plan.rollback_to)


def _explained(case: Case, plan: Plan) -> Incident:
    """Return the incident with what the experiments showed, what is done, and what the user should do."""
    evidence = [plan.finding]
    if Action.LOWER_LR in plan.actions and case.incident.kind is not Kind.DAMAGE:
        evidence.append(lower_rate.describe_laps(case))
    cause = case.cause.explanation if case.cause else ""
    if plan.finding and not plan.actions:  # the experiment may have cleared it
        evidence.append(cause)
        cause = ""
    no_action = "none, since the mode is `observe`" if case.config.mode == "observe" else NO_ACTION
    return case.incident.adding(
        evidence=evidence, cause=cause, action=plan.reason or no_action, advice=advice.next_steps(case, plan)
    )


def overrides_after(case: Case, plan: Plan) -> Overrides:
    """Return the overrides as they are once this plan is decided."""
    overrides, step = case.overrides, case.step
    if plan.actions == (Action.SKIP,):
        skipped = overrides.skipped
        before, after = skipped[: bisect_left(skipped, step)], skipped[bisect_right(skipped, step) :]
        return overrides.replace(skipped=(*before, step, *after))
    if plan.actions == (Action.RETRY,):
        kept = (retry for retry in overrides.retried if retry > step - RECENT_STEPS)
        return overrides.replace(retried=(*kept, step))
    if not (plan.actions or plan.changes or plan.tolerates or plan.abandons):
        return overrides
    from_step = step if plan.rollback_to is None else plan.rollback_to
    remedy = Remedy(
        kind=case.incident.kind,
        actions=plan.actions,
        seen_at=step,
        onset=case.evidence.onset,
        from_step=from_step,
        settings=_undone(case, plan.undo).changed(plan.changes),
        level=case.evidence.level,
        rate=case.evidence.rate,
        rolled_back=plan.rollback_to is not None or plan.abandons,
        reset=plan.reset,
        tolerates=plan.tolerates,
    )
    skipped = tuple(skip for skip in overrides.skipped if plan.keeps_skips or skip < from_step)
    return overrides.replace(remedies=(*overrides.remedies, remedy), skipped=skipped)


def _undone(case: Case, undo: tuple[Remedy, ...]) -> Settings:
    """The settings in force, less what these remedies changed."""
    settings = case.settings
    for remedy in reversed(undo):
        settings = settings.changed(case.replaced_by(remedy))
    return settings
