"""Eases the schedule of the guard's own pruning. The worker's pruner applies it."""

from collections.abc import Iterator

from guard.config import PruningConfig
from guard.detectors.pruning import SETTLING_STEPS, TOO_HARD, TOO_SOON
from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies import lower_rate
from guard.policy.remedies.contract import Clues, Contender, RemedyType, Variant, Wording
from guard.records import Action, Kind

EXPERIMENT = "previous_masks"
_MOST_SLOWDOWNS = 2
_SPARSITY_CUT = 0.1
_LEAST_GAIN = 0.05
"""Nearly any schedule loses a little to a slower one, and that is no reason to overrule the config."""
_SHARE_TRAINED_DENSE = 0.3
_MASK_UPDATES = 12


class GentlerPruning(RemedyType):
    """Its value is the schedule that replaces the configured one."""

    action = Action.ADJUST_PRUNING
    setting = "pruning"
    experiments = (Wording(EXPERIMENT, "with the previous pruning masks"),)

    def describe(self, value: PruningConfig) -> str:
        return f"pruning to {value.final_sparsity:.0%} by step {value.end_step:,}"

    def abbreviate(self, value: PruningConfig) -> str:
        return f"sparsity {value.final_sparsity:.0%} by step {value.end_step}"

    def variants(self, clues: Clues) -> Iterator[Variant]:
        if clues.has_just_pruned:
            yield Variant(EXPERIMENT, reverts_masks=True)

    def cure(self, case: Case, experiment: str) -> Plan | None:
        return plan(case)

    def contenders(self, case: Case) -> Iterator[Contender]:
        """The entry reaches the same sparsity before the race ends, or the two could not be compared."""
        schedule = case.pruning
        if schedule is None or case.evidence.cause not in (TOO_SOON, TOO_HARD):
            return
        end = case.step - SETTLING_STEPS
        begin = schedule.begin_step
        if case.evidence.cause == TOO_SOON:
            begin = max(begin, int(_SHARE_TRAINED_DENSE * case.step))
        frequency = max(min(schedule.frequency, (end - begin) // _MASK_UPDATES), 1)
        changes = {"initial_sparsity": 0.0, "begin_step": begin, "end_step": end, "frequency": frequency}
        eased = _across_layers(schedule).model_copy(update=changes)
        easing = Plan(_describe_slowdown(schedule, eased), (self.action,), {self.setting: eased})
        if rolled := plans.roll_back(case, easing):
            yield Contender("with gentler pruning to the same sparsity", rolled, _LEAST_GAIN)


def plan(case: Case) -> Plan | None:
    """Prune later and more slowly; only when that has failed, prune less."""
    schedule, pruned_at = case.pruning, case.evidence.pruned_at
    if schedule is None or pruned_at is None:
        return None
    eased_before = sum("pruning" in case.replaced_by(remedy) for remedy in case.episode)
    # A sparser model may bear a lower rate than a dense one, and that costs less than giving up sparsity.
    may_be_the_rate = case.incident.kind is Kind.DIVERGENCE and not case.tried(Action.LOWER_LR)
    if eased_before >= _MOST_SLOWDOWNS and may_be_the_rate and (lower := lower_rate.plan(case)):
        return lower
    if eased_before < _MOST_SLOWDOWNS:
        eased = _slower(schedule, pruned_at, less_often=eased_before > 0)
        reason = _describe_slowdown(schedule, eased)
    elif (final := round(schedule.final_sparsity - _SPARSITY_CUT, 6)) > 0:
        changes = {"final_sparsity": final, "initial_sparsity": min(schedule.initial_sparsity, final)}
        eased = schedule.model_copy(update=changes)
        reason = (
            f"lowered the final sparsity from {schedule.final_sparsity:.0%} to {final:.0%}, as a last resort"
        )
    else:
        return None
    fruitless = tuple(remedy for remedy in case.unhelpful if Action.LOWER_LR in remedy.actions)
    easing = Plan(reason, (Action.ADJUST_PRUNING,), {"pruning": eased}, undo=fruitless)
    if pruned_at == case.step and case.incident.kind is not Kind.DIVERGENCE:
        return easing
    return plans.roll_back(case, easing, min(pruned_at, case.evidence.onset))


def _across_layers(schedule: PruningConfig) -> PruningConfig:
    """A small layer cannot spare as many weights as a large one. A structure is there for the hardware."""
    return schedule.model_copy(update={"scope": "lamp"}) if schedule.structure == "unstructured" else schedule


def _describe_slowdown(schedule: PruningConfig, eased: PruningConfig) -> str:
    ranking = (
        ", with the sparsity shared out among the layers (`scope: lamp`)"
        if eased.scope != schedule.scope
        else ""
    )
    return (
        f"slowed pruning down: from step {eased.begin_step}, every {eased.frequency} steps, "
        f"to reach {eased.final_sparsity:.0%} at step {eased.end_step}{ranking}"
    )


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
