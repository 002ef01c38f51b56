"""What a rise of the loss is put down to, given the same batches' loss on earlier weights."""

from enum import Enum, auto
from itertools import pairwise

from guard.records import Comparison

_SHARE_OF_THE_RISE = 1 / 3
_CLEARLY_WORSE = 1.5
_FAR_WORSE = 10
_RUNAWAY = 1000
_SHARE_OF_A_CLIMB = 0.1


class Blame(Enum):
    """Only `WEIGHTS` is a fault."""

    WEIGHTS = auto()
    OBJECTIVE = auto()
    """It has changed, or the data has."""
    OWN_TARGETS = auto()
    """The model makes its own targets, and they move as it learns."""


_VERDICTS = {
    Blame.WEIGHTS: "So the weights have got worse",
    Blame.OBJECTIVE: (
        "So the weights are not to blame: the data or the objective has changed, or the rise is over"
    ),
    Blame.OWN_TARGETS: (
        "But training is still following its gradient, so the targets have probably moved. That is normal "
        "in Q-learning and self-distillation"
    ),
}


def blame_for(found: Comparison, rise: float) -> Blame:
    # The present weights are the control, for a few unlucky steps or a schedule that took the rise back.
    is_still_worse = _is_worse(found.present, found.earlier, _SHARE_OF_THE_RISE * rise, _CLEARLY_WORSE)
    was_worse = _is_worse(found.logged, found.earlier, _SHARE_OF_THE_RISE * rise, _FAR_WORSE)
    # A blow-up that has reached the teacher spoils the loss of any student.
    if found.all_earlier is not None and 0 < _RUNAWAY * found.all_earlier < min(found.logged, found.present):
        return Blame.WEIGHTS
    if not (was_worse and is_still_worse):
        return Blame.OBJECTIVE
    return Blame.OWN_TARGETS if _gradient_leads_uphill(found) else Blame.WEIGHTS


def describe(found: Comparison, blame: Blame) -> str:
    earlier = found.earlier
    present = min(found.present, found.logged)
    if blame is Blame.WEIGHTS:
        earlier = min(found.earlier, found.earlier if found.all_earlier is None else found.all_earlier)
        present = found.present
    measured = (
        f"on the same recent batches, the loss is {present:.3g} with the current weights "
        f"and {earlier:.3g} with the weights of step {found.step}"
    )
    return f"{measured}.\n{_VERDICTS[blame]}"


def _is_worse(loss: float, other: float, margin: float, times: float) -> bool:
    """An explosion's height is that of its last step, and so is no margin for a mean."""
    return loss - other > max(margin, 0) or 0 < times * other < loss


def _gradient_leads_uphill(found: Comparison) -> bool:
    """The true gradient of a loss cannot. One that stops at the targets can."""
    # From weights that are older than the onset, the loss may fall before it climbs. A single climb may be
    # a ridge between two of the places measured, on both sides of which a true gradient leads downhill.
    # A model that has collapsed climbs once too, and then wobbles about the loss of guessing.
    end = min(found.present, found.logged)
    least = _SHARE_OF_A_CLIMB * (end - found.earlier)
    climbs = sum(later - before > least for before, later in pairwise([*found.path, end]))
    return climbs > 1 and all(slope < 0 for slope in found.slopes)
