"""Rules for a script whose steps cannot be run again, so that the steps after a fault are the experiment."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple, Protocol

from guard.config import GuardConfig
from guard.detectors import Alarm
from guard.detectors.horizons import NO_TREND_STEPS, RECENT_STEPS
from guard.detectors.rise import SHARE_OF_BASELINE
from guard.policy import plans, remedies
from guard.policy.case import Case, Plan, may_skip
from guard.policy.causes import CAUSES
from guard.policy.remedies import lower_rate
from guard.policy.step_rules import SKIPS_BEFORE_A_CURE
from guard.records import Action, Evidence, Kind, Overrides, Phase, Remedy, Settings, Update

_MOST_SKIPS_IN_A_ROW = 5
_STEPS_OF_A_BLOW_UP = 12
_FRUITLESS_CUTS = 2
_STRETCH_AT_A_SHARE_OF_1 = 10_000
_LONGEST_GAP_IN_A_STRETCH = 50
_TRIAL_STEPS = 30
_JUDGED_STEPS = 15
_OF_THE_BATCH = ("bad_input", "no_labels", "too_few_samples")


class LossHistory(Protocol):
    """The losses of the run's accepted steps."""

    def losses(self, start: int, end: int, /) -> list[float]: ...

    def loss_near(self, step: int, /) -> float | None: ...


class CutOnTrial(NamedTuple):
    """How far the trial of a lowered rate has got. It takes place on the script's own next steps."""

    revision: int | None = None
    """Of the overrides at the last step."""
    began_at: int | None = None
    """None while no cut is on trial."""
    sound_loss: float | None = None
    """The level that the first rollback gave the loss."""
    has_failed: bool = False


def for_failed_step(case: Case) -> Plan:
    evidence = case.evidence
    if evidence.update is Update.APPLIED:
        return Plan("kept the update, since its gradients were finite. Buffers keep their last finite values")
    if cure := _cure(case):
        return cure
    if evidence.update is Update.HARMFUL:
        is_first = not (case.episode or evidence.unstable)
        plan = plans.roll_back(case, Plan(keeps_skips=True)) if is_first else _lower_lr(case)
        return plan or plans.halt(case, "updates keep putting NaN or inf into the weights", case.step - 1)
    skipped = case.recent_skips
    # A stretch of bad data ends by itself, so only the budget limits its skips.
    is_made_of_data = case.incident.phase is Phase.INPUT and not evidence.unstable
    is_bad_data = evidence.cause == "bad_input" or is_made_of_data
    # A step that has failed under a remedy on trial is not counted, or the next could never be tried.
    lost_to_trials = sum(not trial.passed for trial in evidence.trials)
    counted = case.overrides.replace(skipped=case.overrides.skipped[: -lost_to_trials or None])
    has_budget = may_skip(case.step, counted, case.config)
    has_budget |= is_bad_data and _may_be_a_passing_stretch(case)
    is_lasting = (
        _are_all_skipped(case.step, _MOST_SKIPS_IN_A_ROW + lost_to_trials, skipped) and not is_bad_data
    )
    # A bad sample that returns with each epoch is no blow-up, even while the loss rises for some reason.
    close_by = [step for step in skipped if step >= case.step - _STEPS_OF_A_BLOW_UP]
    is_blow_up = evidence.unstable and len(close_by) >= SKIPS_BEFORE_A_CURE and not is_bad_data
    if has_budget and not (is_lasting or is_blow_up or case.incident.kind is Kind.SCALE_COLLAPSE):
        return Plan("skipped the update", (Action.SKIP,))
    is_beyond_the_rate = is_bad_data and not evidence.unstable
    if not is_beyond_the_rate and (plan := _lower_lr(case)):
        return plan
    tried = ", and a lower learning rate did not help" if case.tried(Action.LOWER_LR) else ""
    return plans.halt(case, f"{'every step fails' if is_lasting else 'too many steps fail'}{tried}")


def gap_to_try_remedies_at(
    step: int,
    phase: Phase | None,
    evidence: Evidence,
    last_harm: int | None,
    overrides: Overrides,
    config: GuardConfig,
) -> float | None:
    """Return the steps between the failures so far, if the next steps are to try the remedies. Else None.

    A trial changes real steps, and may take more memory. So it waits until skipping is about to end, and
    the run would be halted or have its rate cut. `last_harm` is the last step that spoilt the weights.
    """
    if config.mode != "repair" or config.search:
        return None
    if evidence.update is Update.HARMFUL:
        if last_harm is None:
            return step + 1 if step < NO_TREND_STEPS else None
        return step - last_harm if step - last_harm < RECENT_STEPS else None
    if phase is Phase.INPUT or evidence.cause in _OF_THE_BATCH:
        return None
    if _are_all_skipped(step, _MOST_SKIPS_IN_A_ROW - 1, overrides.skipped):
        return 1
    recent = [skip for skip in overrides.skipped if step - RECENT_STEPS < skip < step]
    if not recent or may_skip(step, overrides.replace(skipped=(*recent, step)), config):
        return None
    return (step - recent[0]) / len(recent)


def for_new_start(case: Case) -> Plan:
    """The script does its own resuming, so the checkpoints of an earlier start are not this one's past."""
    # A lower rate only pays with the weights that won the race, and makes the damaged ones recover slower.
    if undone := remedies_for_damage_at(case.step, case.overrides):
        reason = "dropped the remedy for the damage, since the script has resumed from the damaged weights"
        return Plan(reason, undo=undone, abandons=True)
    if case.step > 0 or case.settings == Settings():
        factor = case.settings.lr_factor
        kept = f"the learning rate stays at {factor:.3g} times the script's value" if factor != 1 else ""
        return Plan(kept, abandons=True)
    defaults = Settings().differences_from(case.settings)
    return Plan(
        "went back to the script's own settings, without the earlier start's remedies",
        changes=defaults,
        abandons=True,
    )


def remedies_for_damage_at(step: int, overrides: Overrides) -> tuple[Remedy, ...]:
    """Return those that gave up the weights which the script had at this step."""
    rollbacks = (remedy for remedy in overrides.remedies if remedy.kind is Kind.DAMAGE and remedy.rolled_back)
    return tuple(remedy for remedy in rollbacks if remedy.from_step < step <= remedy.seen_at)


def onset_of_failures(evidence: Evidence, traced_cause: str | None, failing_since: int, step: int) -> int:
    """Date a failed step. Weights that fail on batch after batch were spoilt by their last update."""
    is_lasting = evidence.update is Update.VETOED and failing_since < step
    is_in_the_code = traced_cause is not None and CAUSES[traced_cause].needs_code_change
    if is_lasting and not is_in_the_code:
        return min(evidence.onset, max(0, failing_since - 1))
    return evidence.onset


def settles_the_weights(evidence: Evidence) -> bool:
    """Return whether no later rollback may go further back than the one that this evidence has led to.

    Nothing is trained again, so weights that a comparison showed to be sound are never given up.
    """
    return evidence.comparison is not None


def minding_rollback(alarm: Alarm, overrides: Overrides) -> Alarm:
    """Reword a rise that the detectors date by steps which were given up, as they went back too."""
    if alarm.kind is not Kind.DIVERGENCE or not overrides.remedies:
        return alarm
    last = overrides.remedies[-1]
    if last.rolled_back and alarm.onset <= last.seen_at:
        return replace(alarm, message=f"the loss rose again after the rollback at step {last.seen_at}")
    return alarm


def follow_cut(
    trial: CutOnTrial, step: int, overrides: Overrides, config: GuardConfig, history: LossHistory
) -> tuple[CutOnTrial, Alarm | None]:
    """Move the trial past an accepted step. Also return an alarm if the loss has not kept its level.

    A rate that is still too high often wrecks the model less plainly, and no detector speaks again.
    """
    if overrides.revision != trial.revision:
        trial = _after_remedy(trial, step, overrides, history)
    began_at = trial.began_at
    sound = trial.sound_loss
    if began_at is None or sound is None or step < began_at + _TRIAL_STEPS:
        return trial, None
    level = median(history.losses(step + 1 - _JUDGED_STEPS, step + 1) or [sound])
    can_cut = overrides.latest.lr_factor * config.lr_factor >= config.min_lr_factor
    has_failed = can_cut and level - sound > SHARE_OF_BASELINE * abs(sound)
    trial = trial._replace(began_at=None, has_failed=has_failed)
    if not has_failed:
        return trial, None
    text = f"at the lower learning rate the loss still went from {sound:.3g} to {level:.3g}"
    return trial, Alarm(Kind.DIVERGENCE, step, began_at, level - sound, text)


def _after_remedy(trial: CutOnTrial, step: int, overrides: Overrides, history: LossHistory) -> CutOnTrial:
    if trial.revision is None:  # the remedies so far are those of an earlier start
        return trial._replace(revision=overrides.revision)
    last = overrides.remedies[-1]
    if not (last.rolled_back and Action.LOWER_LR in last.actions):
        return trial._replace(revision=overrides.revision, began_at=None)
    is_first_cut = trial.began_at is None and not trial.has_failed
    if is_first_cut:
        near = [history.loss_near(last.from_step), history.loss_near(last.onset)]
        trial = trial._replace(sound_loss=max((loss for loss in near if loss is not None), default=None))
    return trial._replace(revision=overrides.revision, began_at=step)


def _cure(case: Case) -> Plan | None:
    """Apply the remedy that a trial has proved. No rollback gives back the skips, as the data goes on."""
    from_here = replace(case, fault=case.fault.replace(evidence=case.evidence.replace(earliest_restore=None)))
    cures = (remedy.cure(from_here, experiment) for remedy, experiment in remedies.proven(case.evidence))
    if (cure := next(filter(None, cures), None)) is None:
        return None
    cure = replace(cure, undo=tuple(remedy for remedy in case.unhelpful if Action.LOWER_LR in remedy.actions))
    if case.evidence.update is Update.HARMFUL:
        return plans.roll_back(case, replace(cure, keeps_skips=True))
    return replace(cure, reason=f"skipped the update and {cure.reason}", actions=(Action.SKIP, *cure.actions))


def _are_all_skipped(before: int, count: int, skipped: Sequence[int]) -> bool:
    return set(range(before - count, before)) <= set(skipped)


def _may_be_a_passing_stretch(case: Case) -> bool:
    """One bad rollout spoils all the hundreds of updates that are made from it, and the next is sound."""
    skipped = [step for step in case.overrides.skipped if step < case.step]
    began = case.step
    for step in reversed(skipped):
        if began - step > _LONGEST_GAP_IN_A_STRETCH:
            break
        began = step
    is_short = case.step - began < min(began, case.config.max_skip_share * _STRETCH_AT_A_SHARE_OF_1)
    return is_short and 2 * len(skipped) < case.step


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
    return lower_rate.plan(case)
