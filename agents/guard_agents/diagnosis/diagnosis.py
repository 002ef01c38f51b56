"""From a step that failed on some rank to one fault that all ranks hold."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from guard.errors import GuardError
from guard.policy.case import PROGRESS_STEPS
from guard.records import Evidence, Fault, Incident, Kind, Phase
from guard_agents.data.feed import Feed
from guard_agents.diagnosis.experiments import Experiments, Failure
from guard_agents.diagnosis.origin import spelt
from guard_agents.diagnosis.replayer import Rewinder
from guard_agents.diagnosis.summary import write_up
from guard_agents.restore.run_state import RunState
from guard_agents.step.checks import Sighting, cause_of
from guard_agents.step.runner import Result, Stepper

_NEAREST_THE_SOURCE = (None, Phase.LOSS, Phase.BUFFER, Phase.BACKWARD, Phase.OPTIMIZER)


def first_sight(result: Result, stepper: Stepper) -> tuple[Sighting, int | None]:
    """The most telling of the ranks' sightings, and the rank that it points to."""
    attempt = result.attempt
    mine = [attempt.sighting, stepper.ddp.own_gradient_norm()]
    seen, own_norms = zip(*stepper.ranks.gather(mine), strict=True)
    sightings = {
        rank: Sighting(Kind(each[0]), each[1] and Phase(each[1]), each[2], tuple(each[3]))
        for rank, each in enumerate(seen)
        if each
    }
    if not sightings:
        text = f"the gradient norm is {result.verdict.grad_norm:.3g}"
        return Sighting(Kind.GRADIENT_SPIKE, Phase.BACKWARD, text), None
    rank = min(sightings, key=lambda rank: _NEAREST_THE_SOURCE.index(sightings[rank].phase))
    sighting = sightings[rank]
    alike = sum(each.phase is sighting.phase for each in sightings.values())
    if sighting.phase is Phase.BACKWARD and None not in own_norms:
        sizes = [norm if math.isfinite(norm) else math.inf for norm in own_norms]
        return sighting, sizes.index(max(sizes))
    is_spread = sighting.phase in (Phase.BACKWARD, Phase.OPTIMIZER) and alike > 1
    return sighting, None if is_spread else rank


def bad_state(stepper: Stepper, step: int, context: Callable[[], dict[str, Any]]) -> Fault | None:
    """The fault of weights or buffers that are non-finite before the step has begun."""
    soundness, watched = stepper.soundness, stepper.watched
    tensors = dict(soundness.model_tensors())
    mine = [[key, spelt(tensors[key])] for key in soundness.unsound(list(tensors.items()))]
    for rank, (found, host) in enumerate(stepper.ranks.gather([mine, stepper.ranks.host])):
        for key, value in found:
            more = f", as do {len(found) - 1} more tensors" if len(found) > 1 else ""
            incident = Incident(
                step=step,
                kind=Kind.NON_FINITE,
                message=f"{watched.label(key)} holds {value} before the step begins{more}",
                rank=rank,
                host=host,
                phase=Phase.STATE,
                where=watched.where(key),
            )
            return Fault(
                incident=incident,
                evidence=Evidence(**{**context(), "cause": "corrupted_state" if step else "uninitialised"}),
            )
    return None


class Inquiry:
    def __init__(
        self, step_fn: Callable[[Any], Any], feed: Feed, stepper: Stepper, state: RunState, rewinder: Rewinder
    ) -> None:
        self._parts = (step_fn, feed, stepper, state, rewinder)
        self._stepper = stepper
        self._state = state
        self._rewinder = rewinder

    def investigate(
        self,
        result: Result,
        failure: Failure,
        context: Callable[[int], dict[str, Any]],
        stale_masks: list[str],
        onset: int | None = None,
    ) -> Fault:
        """Leaves the run just before the step. `context` gives the evidence that needs no experiment."""
        stepper, index = self._stepper, failure.index
        rising_since = stepper.trends.monitor.rising_since
        self._rewinder.take_back(result)
        if fault := bad_state(stepper, index, lambda: context(max(0, index - 1))):
            return fault
        with self._rewinder.leaving_no_trace():
            findings = Experiments(failure, *self._parts).conduct(unstable=rising_since is not None)
        has_learnt = stepper.trends.usual_grad_norm is not None or index > PROGRESS_STEPS
        if failure.sighting.kind is Kind.SCALE_COLLAPSE and not has_learnt:
            onset = 0  # what looked like the scaler's first search was the fault already
        known = context(min(step for step in (index, onset, rising_since) if step is not None))
        known["unstable"] = rising_since is not None
        if failure.sighting.kind is Kind.STEP_ERROR:
            cause = next(
                filter(None, stepper.ranks.gather(result.attempt.error and cause_of(result.attempt.error))),
                None,
            )
            # A sound value that is refused every time is the user's bug, unless a blow-up has led to it.
            is_a_bug = not findings.trials[0].passed and rising_since is None
            if cause == "stale_mask" and stale_masks:
                failure = replace(failure, sighting=failure.sighting._replace(keys=tuple(stale_masks)))
            elif findings.origin is None and (
                cause in (None, "stale_mask") or (cause == "rejected_value" and is_a_bug)
            ):
                raise result.attempt.error or GuardError(f"on rank {failure.rank}, {failure.sighting.text}")
            if findings.origin is None:
                known["cause"] = cause
        hosts = stepper.ranks.gather(stepper.ranks.host)
        host = None if findings.rank is None else hosts[findings.rank]
        return write_up(failure, findings, stepper.watched, host, **known)
