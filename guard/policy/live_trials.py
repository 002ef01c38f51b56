"""Tries the remedies on the next steps of a script whose failed step cannot be run again.

Those steps have other batches, so that they pass proves little. A remedy counts as shown only if the fault
stays away for several times its usual gap, and is back as soon as the remedy is taken away.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from guard.detectors.horizons import RECENT_STEPS
from guard.policy import remedies
from guard.policy.remedies.contract import Clues, Variant
from guard.records import Trial

_GAPS_IN_A_TRIAL = 5
"""A fault that strikes at random misses so many of its turns less than once in a hundred times."""
_NO_CHANGES: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Trying:
    """The steps run under the first of these variants."""

    variants: tuple[Variant, ...]
    length: int
    failed: tuple[str, ...] = ()
    """The experiments under which a step has failed too."""
    steps: int = 0


@dataclass(frozen=True)
class Control:
    """The steps have passed under this variant, and now run without it, to see if the fault comes back."""

    variant: Variant
    length: int
    failed: tuple[str, ...]
    steps: int = 0


@dataclass(frozen=True)
class Proven:
    """The fault has come back, in the step that has just ended."""

    variant: Variant
    length: int
    failed: tuple[str, ...]


@dataclass(frozen=True)
class Exhausted:
    """Nothing has helped, and nothing is tried again until the run has been sound for a while."""

    failed: tuple[str, ...]
    steps: int = 0


State = Trying | Control | Proven | Exhausted | None
"""None while nothing is on trial."""


def begin(clues: Clues, gap: float) -> State:
    """Begin the trials of a fault that has struck every `gap` steps. What cannot be undone is not tried."""
    variants = [variant for remedy in remedies.REMEDIES for variant in remedy.variants(clues)]
    reversible = tuple(variant for variant in variants if not variant.resets_optimizer)
    return Trying(reversible, min(round(_GAPS_IN_A_TRIAL * gap), RECENT_STEPS)) if reversible else None


def after_sound_step(state: State) -> State:
    match state:
        case Trying() if state.steps + 1 >= state.length:
            return Control(state.variants[0], state.length, state.failed)
        case Trying():
            return replace(state, steps=state.steps + 1)
        case Control() if state.steps + 1 < state.length // 2:
            return replace(state, steps=state.steps + 1)
        case Exhausted() if state.steps < RECENT_STEPS:
            return replace(state, steps=state.steps + 1)
    return None


def after_failed_step(state: State) -> State:
    match state:
        case Trying():
            tried, *rest = state.variants
            failed = (*state.failed, tried.experiment)
            return Trying(tuple(rest), state.length, failed) if rest else Exhausted(failed)
        case Control():
            return Proven(state.variant, state.length, state.failed)
        case Exhausted():
            return state
    return None


def results(state: State) -> list[Trial]:
    """Return what the trials have shown so far, as evidence on the step that has just failed."""
    if state is None:
        return []
    trials = [Trial(experiment=experiment, passed=False) for experiment in state.failed]
    if isinstance(state, Proven):
        trials.append(Trial(experiment=state.variant.experiment, passed=True))
    return trials


def changes(state: State) -> Mapping[str, Any]:
    """Return how the settings of the next step differ from those that were decided."""
    return state.variants[0].changes if isinstance(state, Trying) else _NO_CHANGES


def describe(state: State) -> str:
    """Return a sentence for the incident of the step that has just failed, or else an empty one."""
    wordings = remedies.experiments()
    if isinstance(state, Trying):
        condition = wordings[state.variants[0].experiment].condition
        return f"To test a remedy, up to {state.length} of the next steps run {condition}."
    if isinstance(state, Proven):
        condition = wordings[state.variant.experiment].condition
        return f"In a test, {state.length} steps passed {condition}, and the fault came back without it."
    return ""
