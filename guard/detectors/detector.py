"""What a detector is."""

from abc import ABC, abstractmethod

from guard.detectors.history import History
from guard.detectors.signals import Alarm, Sample
from guard.detectors.state import Stateful


class Detector(Stateful, ABC):
    """Sees each point whose loss is finite. Its fields are saved with the run, so keep them few and plain."""

    has_baseline = True
    """It starts again when a change is announced."""

    @abstractmethod
    def observe(self, sample: Sample, history: History) -> Alarm | None:
        """Called before the sample joins the history."""

    @property
    def doubtful_since(self) -> int | None:
        """The onset of an alarm that may be coming. No later step is settled meanwhile."""
        return None
