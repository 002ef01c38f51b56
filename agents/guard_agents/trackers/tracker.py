"""What is written to an experiment tracker, and what the guard needs of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from guard.records import Action, Incident


class Entry(NamedTuple):
    """The run's totals at one step, and the incident that changed them."""

    step: int
    scalars: dict[str, float]
    incident: Incident | None

    @classmethod
    def of(cls, step: int, incidents: Sequence[Incident], lr_factor: float, latest: Incident | None) -> Self:
        """Totals, so that a tracker which keeps one value for a step or a row loses no incident."""
        scalars = {
            "guard/incidents": len(incidents),
            "guard/skips": sum(Action.SKIP in each.actions for each in incidents),
            "guard/rollbacks": sum(Action.ROLLBACK in each.actions for each in incidents),
            "guard/lr_factor": lr_factor,
        }
        return cls(step, scalars, latest)


class Tracker(ABC):
    """One run of one tracker. It is made on the training thread, and written to on another."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def active(cls) -> Self | None:
        """The one that the script has open, found without any I/O."""

    @abstractmethod
    def write(self, entry: Entry) -> None:
        """May raise, and may block for ever."""
