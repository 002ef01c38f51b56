"""Which losses are measured to judge a rise. How they are measured is up to the caller."""

from typing import NamedTuple, Protocol

from guard.policy.blame import Blame, blame_for
from guard.records import Comparison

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
