"""Second thoughts about a lowered learning rate, as faults for the policy to decide."""

from collections.abc import Iterator

from guard.config import GuardConfig
from guard.detectors.horizons import PROGRESS_STEPS
from guard.records import Action, Evidence, Fault, Incident, Kind, Overrides
from guard_agents.step.detectors import Detectors
from guard_agents.step.rate_jumps import RateJumps


def follow_ups(step: int, overrides: Overrides, detectors: Detectors, config: GuardConfig) -> Iterator[Fault]:
    if _has_been_quiet(step, overrides, config.lr_recovery_steps):
        text = f"the last {config.lr_recovery_steps} steps needed no remedy"
        incident = Incident(step=step, kind=Kind.QUIET_STRETCH, message=text)
        yield Fault(incident=incident, evidence=Evidence(onset=step))
    elif (factor := _factor_after_a_jump(overrides, detectors.jumps)) is not None:
        text = "the script's learning rate is back to where it was before its jump"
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
    if quiet is None or overrides.latest.lr_factor >= 1:
        return False
    last_cut = next((each for each in reversed(overrides.remedies) if Action.LOWER_LR in each.actions), None)
    is_ours = last_cut is not None and last_cut.kind is not Kind.COMMAND
    return is_ours and step >= overrides.remedies[-1].seen_at + quiet
