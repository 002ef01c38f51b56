"""Which losses are measured to judge a rise. How they are measured is up to the caller."""

from typing import Protocol

from guard.policy.blame import Blame, blame_for
from guard.records import Comparison, Fault
from guard_agents.diagnosis.obstacles import Inconclusive

_SHARES_OF_THE_WAY = (0.0, 0.25, 0.5, 0.75)


class Losses(Protocol):
    """The mean loss of the latest batches, equal on all ranks, and inf if it is not finite."""

    step: int
    """Of the earlier weights."""
    logged: float
    may_stop_gradient: bool
    """Only then can the model be making its own targets."""

    def present(self) -> float: ...

    def earlier(self, share: float = 0.0) -> float:
        """With the trained weights this share of the way from the earlier ones to the present."""

    def slope(self, share: float) -> float:
        """The gradient at that place, in the direction from the earlier weights to the present ones."""

    def all_earlier(self) -> float: ...


def compare(losses: Losses, rise: float, credit: float) -> Comparison:
    """Measures no more than the verdict needs.

    The loss fell by `credit` between the earlier weights and the onset. If that much could turn the verdict,
    they cannot clear the run.
    """
    earlier = losses.earlier()
    found = Comparison(step=losses.step, logged=losses.logged, present=losses.present(), earlier=earlier)
    if blame_for(found, rise) is Blame.WEIGHTS and losses.may_stop_gradient:
        found = _with_path(found, losses)
    if blame_for(found, rise) is not Blame.WEIGHTS:
        found = found.replace(all_earlier=losses.all_earlier())
    credited = found.replace(earlier=earlier - credit)
    if blame_for(found, rise) is Blame.OBJECTIVE and blame_for(credited, rise) is Blame.WEIGHTS:
        raise Inconclusive(f"the weights of step {losses.step} were too little trained to compare with")
    return found


def not_compared(fault: Fault, obstacle: Inconclusive) -> Fault:
    """The same fault, whose incident says why it has no comparison."""
    text = f"the guard could not test whether earlier weights do better ({obstacle})"
    return fault.replace(incident=fault.incident.adding(evidence=text))


def _with_path(found: Comparison, losses: Losses) -> Comparison:
    """Only a gradient that leads uphill all the way can clear the weights."""
    slopes = []
    for share in _SHARES_OF_THE_WAY:
        slopes.append(losses.slope(share))
        if slopes[-1] >= 0:
            return found
    path = [losses.earlier(share) for share in _SHARES_OF_THE_WAY[1:]]
    return found.replace(path=(found.earlier, *path), slopes=tuple(slopes))
