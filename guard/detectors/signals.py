"""What goes into the detectors, and what comes out."""

from dataclasses import dataclass
from typing import NamedTuple

from guard.records import Kind


class Sample(NamedTuple):
    """One step of a run, or one row of its log. Steps may have gaps."""

    step: int
    loss: float
    grad_norm: float | None = None
    lr: float | None = None
    loss_scale: float | None = None
    overflowed: bool = False
    """A gradient scaler skipped this update."""
    sparsity: float | None = None


@dataclass(frozen=True)
class Alarm:
    """A detector's suspicion that the run has gone wrong, and since when."""

    kind: Kind
    step: int
    onset: int
    """The estimated first affected step, erring early."""
    level: float | None
    """How far the loss stands above its baseline."""
    message: str
