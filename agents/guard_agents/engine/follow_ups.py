"""Second thoughts about a lowered learning rate, as faults for the policy to decide."""

from collections.abc import Iterator

from guard.config import GuardConfig
from guard.detectors.horizons import PROGRESS_STEPS
from guard.records import Action, Evidence, Fault, Incident, Kind, Overrides, Remedy
from guard_agents.step.detectors import Detectors
from guard_agents.step.rate_jumps import RateJumps

_LEAST_RISE = 1.1
"""A smaller rise of the factor is not worth an incident."""


def after_a_new_rate(step: int, overrides: Overrides, detectors: Detectors) -> Iterator[Fault]:
    """Shrink a cut by as much as the script's rate is lower since a new start. Call this before each step.

    A cut only shows that the rate was too high then, and that this rate times the factor works.
    """
    rate = detectors.take_new_rate()
    cut = _own_cut(overrides)
    if cut is None or not cut.rate:
        return
    if rate is None and _has_resumed_up_to(cut, step, overrides):
        rate = detectors.jumps.lr
    if not rate or rate < 0:
        return
    factor = cut.settings.lr_factor * cut.rate / rate
    if factor > _LEAST_RISE * overrides.latest.lr_factor:
        text = (
            f"the script has started anew with a learning rate of {rate:.3g}, "
            f"and the cut was for its rate of {cut.rate:.3g}"
        )
        incident = Incident(step=step, kind=Kind.QUIET_STRETCH, message=text)
        yield Fault(incident=incident, evidence=Evidence(onset=step, rate_known_to_work=factor))


def follow_ups(step: int, overrides: Overrides, detectors: Detectors, config: GuardConfig) -> Iterator[Fault]:
    if _has_been_quiet(step, overrides, config.lr_recovery_steps):
        text = f"the last {config.lr_recovery_steps} steps needed no remedy"
        incident = Incident(step=step, kind=Kind.QUIET_STRETCH, message=text)
        yield Fault(incident=incident, evidence=Evidence(onset=step))
    elif (factor := _factor_after_a_jump(overrides, detectors.jumps)) is not None:
        text = f"the script has lowered its learning rate again, to {detectors.jumps.lr:.3g}"
        incident = Incident(step=step, kind=Kind.QUIET_STRETCH, message=text)
        yield Fault(incident=incident, evidence=Evidence(onset=step, rate_known_to_work=factor))
    # After a blow-up in the first steps, a start that is still rough calls for a further cut.
    if overrides.remedies and step <= PROGRESS_STEPS and (rough := detectors.rough_start):
        incident = Incident(step=step, kind=Kind.LOSS_SPIKE, message=rough)
        yield Fault(incident=incident, evidence=Evidence(onset=0, cause="rough_start"))


def _factor_after_a_jump(overrides: Overrides, jumps: RateJumps) -> float | None:
    """Return the factor that keeps the rate where it was cut to, once the jump that was cut has ended."""
    began, ended = jumps.lr_jumped_at, jumps.lr_fell_back_at
    if began is None or ended is None or overrides.latest.lr_factor >= 1:
        return None
    last = overrides.remedies[-1]
    # In a loop that goes on forward, the jump is seen anew in the step after the rollback.
    is_for_the_jump = last.rolled_back and last.seen_at >= began - 1 and last.from_step < ended
    if not (is_for_the_jump and Action.LOWER_LR in last.actions) or last.kind is Kind.COMMAND:
        return None
    return overrides.latest.lr_factor * jumps.lr_fell_by


def _has_been_quiet(step: int, overrides: Overrides, quiet: int | None) -> bool:
    if quiet is None or _own_cut(overrides) is None:
        return False
    return step >= overrides.remedies[-1].seen_at + quiet


def _own_cut(overrides: Overrides) -> Remedy | None:
    """Return the latest cut of a rate that is still lowered, unless an operator has ordered it."""
    if overrides.latest.lr_factor >= 1:
        return None
    cuts = (remedy for remedy in reversed(overrides.remedies) if Action.LOWER_LR in remedy.actions)
    cut = next(cuts, None)
    return None if cut is None or cut.kind is Kind.COMMAND else cut


def _has_resumed_up_to(cut: Remedy, step: int, overrides: Overrides) -> bool:
    """Tell whether a script that has resumed from before the cut has just passed its step again.

    Only there does it show whether the schedule was mended.
    """
    last = overrides.remedies[-1]
    return last.kind is Kind.NEW_START and last.seen_at <= cut.seen_at == step - 1
