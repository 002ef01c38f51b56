"""Rules for a sign of damage. It only starts a race from before the damage, and the race decides."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from guard.config import GuardConfig
from guard.detectors.damage import DEAD_MODEL, LEARNT
from guard.policy import plans, remedies
from guard.policy.case import Case, Plan
from guard.policy.remedies import lower_rate
from guard.policy.remedies.contract import Contender
from guard.records import Action, Fault, Lap
from guard.records.directives import WARM_UP

CONTROL = "as it is"
OF_THE_UPDATE = frozenset({lower_rate.LowerRate.setting, WARM_UP})
"""The settings under which a lap's first step must have the loss that it had in the run."""
COOL_DOWN_STEPS = 12
"""A lower rate always looks better for a while, so both sides run theirs down to 0 before they are judged."""
_MARGIN_FROM_THE_START = 0.0075
_MARGIN_IN_MID_RUN = 0.05
_MARGIN_ON_OTHER_BATCHES = 0.015
"""Sides that have not trained on the same data differ more by chance."""
_MARGIN_AFTER_A_RISE = 0.25
"""A contender whose own loss has risen by as much has met another task, on which having learnt less helps."""
_LEAST_SHARE_OF_FIRST_LOSS = 0.004
"""Near a loss of 0, any share of it is noise."""
_CLOSE = 0.03
_SHARE_OF_THE_RUN = 0.01


class Entry(NamedTuple):
    """A lap that the race still needs."""

    contender: Contender | None
    """None for the run as it is."""
    has_successor: bool = False
    """Another contender is next if this one shows a sign of damage too."""
    winner: Contender | None = None
    """The one that has won already, and stands unless this lap replaces it."""


class Result(NamedTuple):
    """How a race has ended."""

    winner: Contender | None


def allowance(config: GuardConfig, step: int, spent: int) -> int:
    """Return how many steps a race may train now, after the lost ones that have `spent` theirs."""
    if not config.race_steps or _only_warns(config):
        return 0
    return max(config.race_steps + int(_SHARE_OF_THE_RUN * step) - spent, 0)


def standing(case: Case) -> Entry | Result:
    """Return the next lap, or else the result."""
    laps = {lap.entry: lap for lap in case.evidence.laps}
    for contenders in _line_ups(case):
        leader: Lap | None = None
        result = Result(None)
        for contender in contenders:
            lap = laps.get(contender.entry)
            # The allowance spares healthy runs, and a run that has lost to a contender is not one.
            refines = result.winner is not None and contender.wins_ties
            if lap is None:
                has_successor = contender is not contenders[-1]
                entry = Entry(contender, has_successor, result.winner)
                return entry if refines or _can_afford(case, contender) else result
            if refines and leader is not None:
                is_as_good = lap.last_loss is not None and not takes_the_lead(leader, lap)
                if is_as_good and _beats(lap, laps[CONTROL], case, contender.least_gain):
                    return Result(contender)
                return result
            if lap.last_loss is None:
                continue
            if CONTROL not in laps:
                return Entry(None)
            if takes_the_lead(lap, leader):
                leader = lap
                if _beats(lap, laps[CONTROL], case, contender.least_gain):
                    result = Result(contender)
            elif result.winner is not None or _is_far_behind(lap, leader):
                break
            # A lap on recorded steps shows no signs, so only the next one tells whether it did damage too.
            if not case.goes_forward and not (result.winner is not None and contender.wins_ties):
                break
        if result.winner is not None:
            return result
    return Result(None)


def takes_the_lead(lap: Lap, leader: Lap | None) -> bool:
    """Tell whether a contender has done clearly better than the best of the milder ones before it."""
    if lap.last_loss is None:
        return False
    if leader is None or leader.last_loss is None:
        return True
    return lap.last_loss < leader.last_loss - _MARGIN_FROM_THE_START * abs(leader.last_loss)


def _is_far_behind(lap: Lap, leader: Lap | None) -> bool:
    assert leader is not None and leader.last_loss is not None and lap.last_loss is not None
    return lap.last_loss > leader.last_loss + _CLOSE * abs(leader.last_loss)


def deserves_rematch(fault: Fault, steps_later: int) -> bool:
    """Tell whether a lost race is worth running again over more steps, since a lower rate starts slowly."""
    evidence = fault.evidence
    spent = sum(lap.steps for lap in evidence.laps)
    if evidence.onset or evidence.update is not None or 2 * spent + steps_later > evidence.race_allowance:
        return False
    ends = {lap.entry: lap.last_loss for lap in evidence.laps if lap.last_loss is not None}
    control = ends.pop(CONTROL, None)
    return control is not None and any(loss < control + _CLOSE * abs(control) for loss in ends.values())


def needs_no_race(case: Case) -> bool:
    """Tell whether the rate is known to be at fault, so that the sign is answered at once."""
    return not _only_warns(case.config) and lower_rate.cut_was_too_small(case)


def for_damage(case: Case) -> Plan:
    if needs_no_race(case):
        return _cut_without_a_race(case)
    is_evident = case.evidence.unstable and not _only_warns(case.config)
    if not case.evidence.laps:
        return _cut_without_a_race(case) if is_evident else Plan()
    finding = _describe(case)
    result = standing(case)
    if result.winner is not None:
        return replace(result.winner.plan, finding=finding)
    if is_evident and not any(lap.entry == CONTROL for lap in case.evidence.laps):
        return replace(_cut_without_a_race(case), finding=finding)
    return Plan("none, since no other setting was shown to be clearly better", finding=finding)


def _cut_without_a_race(case: Case) -> Plan:
    finding = ""
    if lower_rate.cut_was_too_small(case):
        finding = "this comes soon after a cut of the learning rate, so no trial was run"
    if cut := lower_rate.further_cut(case):
        return replace(cut, finding=finding)
    # A halt gives the model up, and one that has learnt may only have a branch that it does not need.
    has_learnt = case.evidence.level is not None and case.evidence.level < LEARNT
    if case.evidence.cause == DEAD_MODEL and not has_learnt and Action.LOWER_LR not in case.evidence.inert:
        return plans.halt(
            case,
            "the model has stopped learning, and the learning rate is at its minimum (`min_lr_factor`)",
        )
    return Plan()


def _only_warns(config: GuardConfig) -> bool:
    return config.mode != "repair" or bool(config.search) or config.on_loss_rise == "warn"


def _line_ups(case: Case) -> Iterator[list[Contender]]:
    if case.evidence.race_allowance:
        yield from (list(remedy.contenders(case)) for remedy in remedies.REMEDIES)


def _can_afford(case: Case, contender: Contender) -> bool:
    start = contender.plan.rollback_to
    assert start is not None
    spent = sum(lap.steps for lap in case.evidence.laps)
    return spent + case.step - start + 2 * COOL_DOWN_STEPS <= case.evidence.race_allowance


def _beats(lap: Lap, control: Lap, case: Case, least_gain: float) -> bool:
    if lap.last_loss is None or control.last_loss is None:  # the run itself may well get past that batch
        return False
    share = _MARGIN_IN_MID_RUN if case.evidence.onset else _MARGIN_FROM_THE_START
    if case.goes_forward:
        share = _MARGIN_ON_OTHER_BATCHES
    if lap.last_loss > lap.first_loss + _MARGIN_AFTER_A_RISE * abs(lap.first_loss):
        share = _MARGIN_AFTER_A_RISE
    share = max(share, least_gain)
    margin = max(share * abs(control.last_loss), _LEAST_SHARE_OF_FIRST_LOSS * abs(lap.first_loss))
    return lap.last_loss < control.last_loss - margin


def describe_entry(entry: str) -> str:
    """Return a lap's entry in the user's words. The entry itself is a key, which is stored and sent."""
    if entry == CONTROL:
        return "with the settings unchanged"
    return entry.replace(" of the rate", " times the script's learning rate")


def _describe(case: Case) -> str:
    lines = ["the guard compared settings in short trial runs, from weights saved before the damage:"]
    for lap in case.evidence.laps:
        lines.append(f"- {describe_entry(lap.entry)}: {lower_rate.describe_ending(lap)}")
    return "\n".join(lines)
