"""Which losses are measured to judge a rise. How they are measured is up to the caller."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple, Protocol

from guard.horizons import NO_BASELINE_STEPS
from guard.policy.blame import Blame, blame_for
from guard.records import Comparison, Fault
from guard_agents.diagnosis.earlier_weights import Inconclusive
from guard_agents.step.detectors import Detectors

_PEAK_OF_A_BLOW_UP = 5
_SHARES_OF_THE_WAY = (0.0, 0.25, 0.5, 0.75)


class Reading(NamedTuple):
    loss: float
    slope: float
    """The gradient in the direction from the earlier weights to the present ones."""


class Losses(Protocol):
    """The mean loss of the latest batches, equal on all ranks, and inf if it is not finite."""

    @property
    def step(self) -> int:
        """Of the earlier weights."""

    @property
    def logged(self) -> float: ...

    def present(self) -> float: ...

    def earlier(self, share: float = 0.0) -> Reading:
        """With the trained weights this share of the way from the earlier ones to the present."""

    def all_earlier(self) -> float: ...


def compare(losses: Losses, rise: float) -> Comparison:
    """Measures no more than the verdict needs."""
    first = losses.earlier()
    found = Comparison(step=losses.step, logged=losses.logged, present=losses.present(), earlier=first.loss)
    if blame_for(found, rise) is Blame.WEIGHTS and first.slope < 0:
        readings = [first, *(losses.earlier(share) for share in _SHARES_OF_THE_WAY[1:])]
        path, slopes = zip(*readings, strict=True)
        found = found.replace(path=path, slopes=slopes)
    if blame_for(found, rise) is not Blame.WEIGHTS:
        found = found.replace(all_earlier=losses.all_earlier())
    return found


def with_comparison(
    fault: Fault,
    losses: list[float],
    detectors: Detectors,
    measure: Callable[[float, int, float], Comparison],
) -> Fault:
    """`measure` gets the mean of the latest `losses`, the onset and the rise. It may be `Inconclusive`."""
    onset, rise = fault.evidence.onset, fault.evidence.level
    if rise is None or not losses:
        return fault
    # After a blow-up at the start the loss may be back where it began, and untrained weights do no better.
    peak = max(detectors.losses(onset, fault.incident.step + 1), default=0)
    if onset < NO_BASELINE_STEPS and peak > _PEAK_OF_A_BLOW_UP * abs(fmean(losses)):
        return fault
    try:
        found = measure(fmean(losses), onset, rise)
    except Inconclusive as obstacle:
        text = f"{fault.incident.message}; it could not be compared with earlier weights ({obstacle})"
        return fault.replace(incident=fault.incident.replace(message=text))
    if blame_for(found, rise) is not Blame.WEIGHTS:
        detectors.accept_rise()
    return fault.replace(evidence=fault.evidence.replace(comparison=found))
