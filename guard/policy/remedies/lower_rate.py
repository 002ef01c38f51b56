"""Lowers the learning rate, by a factor that a race chooses. The worker's `RateCut` applies it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from guard.detectors import damage
from guard.detectors.horizons import EARLY_STEPS, NO_BASELINE_STEPS, ROLLBACK_MARGIN_STEPS, SAME_FAULT_STEPS
from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies import warm_up
from guard.policy.remedies.contract import Contender, MeasuredRemedy, OptimizerFacts, Rehearsal
from guard.records import Action, Kind, Lap

SIGNS = (damage.HARD_ATTENTION, damage.DEAD_UNITS, damage.DEAD_MODEL, damage.EARLY_RISE)
_NOTCHES_AFTER_A_SIGN = 1.5
"""A rate that does damage is about three times the best one, or more."""
_LEAST_GAINS = {damage.EARLY_RISE: 0.05, damage.DEAD_UNITS: 0.15, damage.DEAD_MODEL: 0.15}
"""An objective may grow harder in its first steps, and a net may lose many units and still end well."""
_MOST_CUTS_FOR_SIGNS = 3
_MOST_TRIALS = 6
_LEAST_STRIDE = 0.5
_WORTH_A_CUT = 0.02
"""In the short run a lower rate nearly always wins by a little, and in the long run it does not."""
_BACK_TO_NORMAL = 0.2
_TOLD_BY_THE_LOSS = (Kind.DIVERGENCE, Kind.NON_FINITE, Kind.STEP_ERROR)


class LowerRate(MeasuredRemedy):
    """Its value is the share of the script's own rate that the optimizers use."""

    action = Action.LOWER_LR
    setting = "lr_factor"
    name = "the lower learning rate"

    def describe(self, value: float) -> str:
        return f"learning rate \N{MULTIPLICATION SIGN}{value:.3g}"

    def abbreviate(self, value: float) -> str:
        return f"lr x{value:g}"

    def can_act_on(self, optimizers: Sequence[OptimizerFacts]) -> bool:
        return any(optimizer.has_rate() for optimizer in optimizers)

    def rehearse(self, update: Rehearsal, value: float) -> None:
        update.scale_rates(value)

    def contenders(self, case: Case) -> Iterator[Contender]:
        if case.evidence.cause not in SIGNS:
            return
        for factor in _factors_after_a_sign(case):
            entry = entry_for(factor) + (", with a warm-up" if case.evidence.onset == 0 else "")
            if plan := _cut_after_a_sign(case, factor):
                # The best rate falls as a run gets longer, so a tie in a short lap speaks for the lower one.
                least_gain = _LEAST_GAINS.get(case.evidence.cause, 0.0)
                yield Contender(entry, plan, least_gain, wins_ties=not case.goes_forward)


def entry_for(factor: float) -> str:
    """Return the name of the lap that is trained at this share of the script's rate."""
    return f"at {factor:.3g} of the rate"


def cut_was_too_small(case: Case) -> bool:
    """Tell whether this sign comes soon after the guard has cut a rate that was shown to be too high."""
    cuts = [remedy for remedy in case.overrides.remedies if Action.LOWER_LR in remedy.actions]
    if case.evidence.cause not in SIGNS or not cuts or case.settings.lr_factor >= 1:
        return False
    last = cuts[-1]
    if last.kind is Kind.COMMAND or case.step > last.seen_at + EARLY_STEPS:
        return False
    cuts_for_signs = sum(cut.kind is Kind.DAMAGE for cut in cuts)
    # A run that has only ever shown signs might have ended well, so each of its cuts needs a race.
    has_failed = cuts_for_signs < len(cuts)
    may_cut = has_failed and cuts_for_signs < _MOST_CUTS_FOR_SIGNS and case.config.race_steps > 0
    is_answered = case.evidence.cause == damage.DEAD_MODEL or may_cut
    return is_answered and last.from_step == case.evidence.onset == 0


def further_cut(case: Case) -> Plan | None:
    """Roll back to before a sign, and lower the rate with no race. Return None if it is at its floor."""
    factors = _factors_after_a_sign(case)
    return _cut_after_a_sign(case, factors[0]) if factors else None


def _cut_after_a_sign(case: Case, factor: float) -> Plan | None:
    cut = _cut_to(factor)
    if case.evidence.onset == 0:
        warming = warm_up.starting_at(case.step if case.goes_forward else 0)
        reason = f"{cut.reason}, with a warm-up of {warm_up.STEPS} steps"
        cut = replace(cut, reason=reason, changes={**cut.changes, **warming})
    return plans.roll_back(case, cut)


def _cut_to(factor: float) -> Plan:
    reason = f"lowered the learning rate to {factor:.3g} times the script's value"
    return Plan(reason, (LowerRate.action,), {LowerRate.setting: factor})


def _factors_after_a_sign(case: Case) -> list[float]:
    floor = case.config.min_lr_factor
    stride = min(case.config.lr_factor, _LEAST_STRIDE) ** _NOTCHES_AFTER_A_SIGN
    factor = case.settings.lr_factor
    share = case.evidence.rate_at_onset or 1.0  # the first cut is of the rate at which the sign showed
    factors: list[float] = []
    while factor > floor * (1 + 1e-9) and Action.LOWER_LR not in case.evidence.inert:
        factor = max(factor * share * stride, floor)
        share = 1.0
        factors.append(factor)
    return factors


def plan(case: Case) -> Plan | None:
    """Roll back and lower the rate. Return None if it is at its floor, or no restore point is that old."""
    if not (factors := lower_factors(case)):
        return None
    known = case.evidence.rate_known_to_work or 1.0
    wanted = known if known < 1 else factors[0] * _share_at_the_onset(case)
    factor = _chosen_factor(case) or min(factors[0], max(wanted, case.config.min_lr_factor))
    cut = _cut_to(factor)
    # A fault that comes back may have begun earlier than it seemed.
    margin = ROLLBACK_MARGIN_STEPS * 2 ** len(case.unhelpful)
    if known < 1 and case.evidence.comparison is not None and not case.unhelpful:
        margin = 0  # it began with the jump, and the weights from before the onset have proved sound
    rolled = plans.roll_back(case, cut, margin=margin)
    if rolled is None or rolled.rollback_to is None:
        return None
    # An overflow after the onset was a symptom, unless it has come back at a lower rate.
    widened = case.tried(Action.CHANGE_PRECISION)
    symptoms = [r for r in widened if r.from_step > rolled.rollback_to and len(widened) == 1]
    return replace(rolled, undo=tuple(symptoms))


def _share_at_the_onset(case: Case) -> float:
    """Where a warm-up goes on after the rollback, the rate to cut is that at which the fault began."""
    if case.evidence.onset < NO_BASELINE_STEPS:  # the rate may have been nearly 0 then
        return 1.0
    return case.evidence.rate_at_onset or 1.0


def lower_factors(case: Case) -> list[float]:
    """From one notch down to the floor."""
    if Action.LOWER_LR in case.evidence.inert:
        return []
    config = case.config
    first, stride = case.settings.lr_factor * config.lr_factor, min(config.lr_factor, _LEAST_STRIDE)
    factors = (first * stride**place for place in range(_MOST_TRIALS))
    return [factor for factor in factors if factor >= config.min_lr_factor * (1 - 1e-9)]


def next_to_try(case: Case) -> float | None:
    """Return the share of the rate for the next lap after a proven fault, or None if enough is known."""
    factors = lower_factors(case)
    if len(factors) < 2 or not _trials_can_tell(case):
        return None
    laps = _laps_by_factor(case)
    if not laps:
        return factors[0]
    factor, last = list(laps.items())[-1]
    lower = [each for each in factors if each < factor]
    if last.sign is not None:  # half of a rate that does damage mostly does too, and the floor needs no lap
        return lower[min(1, len(lower) - 2)] if len(lower) > 1 else None
    best = _best_of(list(laps.values()))
    # An untrained model is no better than a wreck, so from there a lap has to have learnt.
    slack = _BACK_TO_NORMAL if case.evidence.onset >= NO_BASELINE_STEPS else -_BACK_TO_NORMAL
    is_cured = (
        best is not None
        and best.last_loss is not None
        and best.last_loss <= best.first_loss + slack * abs(best.first_loss)
    )
    has_left_damage_behind = any(lap.sign for lap in laps.values())
    is_known = is_cured and (best is not last or has_left_damage_behind)
    return None if is_known or not lower else lower[0]


def _laps_by_factor(case: Case) -> dict[float, Lap]:
    factor_of = {entry_for(factor): factor for factor in lower_factors(case)}
    return {factor_of[lap.entry]: lap for lap in case.evidence.laps if lap.entry in factor_of}


def _chosen_factor(case: Case) -> float | None:
    laps = _laps_by_factor(case)
    best = _best_of(list(laps.values()))
    if best is not None:
        return next(factor for factor, lap in laps.items() if lap is best)
    damaging = [factor for factor, lap in laps.items() if lap.sign is not None]
    if not damaging:
        return None
    factors = lower_factors(case)
    return next((factor for factor in factors if factor < min(damaging)), factors[-1])


def _best_of(laps: Sequence[Lap]) -> Lap | None:
    """Return the lap at the highest rate that ends about as low as any. None if all were given up."""
    ends = [(lap, lap.last_loss) for lap in laps if lap.last_loss is not None]
    lowest = min((loss for _, loss in ends), default=0.0)
    return next((lap for lap, loss in ends if loss <= lowest + _WORTH_A_CUT * abs(lowest)), None)


def describe_laps(case: Case) -> str:
    """Return how the trials of lower rates ended, or an empty text if there were none."""
    monitor = case.config.monitor
    lines = []
    for factor, lap in _laps_by_factor(case).items():
        ending = describe_ending(lap)
        if monitor is not None and case.incident.kind is Kind.METRIC_COLLAPSE and lap.last_loss is not None:
            ending = f"`{monitor.metric}` {monitor.as_loss(lap.last_loss):.3g}"
        lines.append(f"- at {factor:.3g} times the script's learning rate: {ending}")
    heading = "the guard compared learning rates in short trial runs, from weights saved before the fault:"
    return "\n".join([heading, *lines]) if lines else ""


def describe_ending(lap: Lap) -> str:
    """Return the loss at the end of a lap, or why the lap was given up."""
    if lap.last_loss is not None:
        return f"loss {lap.last_loss:.4g}"
    return "failed" if lap.sign is None else f"stopped early ({describe_sign(lap.sign)})"


def describe_sign(sign: str) -> str:
    """Return the name of a sign of damage in the user's words."""
    return "collapsed attention" if sign == damage.HARD_ATTENTION else sign.replace("_", " ")


def _trials_can_tell(case: Case) -> bool:
    """Not if the lower loss need not be the better run, nor for a stretch on which a cut has just failed."""
    has_failed_here = any(case.step <= cut.seen_at + SAME_FAULT_STEPS for cut in case.tried(Action.LOWER_LR))
    is_measurable = case.incident.kind in _TOLD_BY_THE_LOSS and not case.evidence.adversarial
    # A comparison shows that a step which is run again gives the metric.
    is_measurable |= case.incident.kind is Kind.METRIC_COLLAPSE and case.evidence.comparison is not None
    return case.config.lr_trial_steps > 0 and is_measurable and not has_failed_here
