"""Trains through a fault again at lower learning rates, for the policy to choose among them."""

from collections.abc import Callable
from operator import attrgetter
from statistics import fmean, median

from guard.config import GuardConfig
from guard.policy.requests import TrialRequest, next_rate_trial
from guard.records import Fault, Overrides, RateTrial
from guard_agents.diagnosis.obstacles import Inconclusive
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.model.state_tree import Tree
from guard_agents.step.verdict import Verdict

_FIRST_STEPS = 10
_LAST_STEPS = 40
_MOST_BAD_BATCHES = 5
_HOPELESS_RISE = 10
_LOSS = attrgetter("loss")

Measure = Callable[[Verdict], float | None]
"""What a step was worth, with lower being better."""


def with_rate_trials(
    fault: Fault, overrides: Overrides, config: GuardConfig, replayer: Replayer, measure: Measure = _LOSS
) -> Fault:
    """Leaves the run anywhere, but only if the policy is bound to roll it back.

    After a SIGTERM the policy decides on the trials that have ended, and the run is saved after its rollback.
    """
    start: Tree | None = None
    try:
        while (request := next_rate_trial(fault, overrides, config)) and replayer.can_rewind:
            start = start or replayer.state_at(request.start)
            trials = (*fault.evidence.rate_trials, _trial(start, request, replayer, measure))
            fault = fault.replace(evidence=fault.evidence.replace(rate_trials=trials))
    except Inconclusive as obstacle:
        text = f"{fault.incident.message}; a trial of a lower rate could not run ({obstacle})"
        return fault.replace(incident=fault.incident.replace(message=text))
    return fault


def _trial(start: Tree, request: TrialRequest, replayer: Replayer, measure: Measure) -> RateTrial:
    losses, bad_batches, has_failed = list[float](), 0, False
    for result in replayer.train_to(start, request.end, request.overrides):
        if result.verdict.failed:  # the run itself would skip a few of these
            bad_batches += 1
            has_failed = bad_batches > _MOST_BAD_BATCHES or not replayer.undo_if_vetoed(result)
        elif (loss := measure(result.verdict)) is not None:
            losses.append(loss)
            has_failed = _is_hopeless(losses)
        if has_failed:
            break
    if not (losses or has_failed):
        raise Inconclusive("no step was left to try it on")
    return RateTrial(
        lr_factor=request.overrides.latest.lr_factor,
        first_loss=median(losses[:_FIRST_STEPS] or [0.0]),
        last_loss=None if has_failed else fmean(losses[-_LAST_STEPS:]),
    )


def _is_hopeless(losses: list[float]) -> bool:
    usual = max(map(abs, losses[:_FIRST_STEPS]))
    return min(losses[-_FIRST_STEPS:]) > _HOPELESS_RISE * usual
