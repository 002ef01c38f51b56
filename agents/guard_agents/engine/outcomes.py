"""What a call of the `Session` led to. An end of the run is raised: `Halted`, `Preempted` and their like."""

from dataclasses import dataclass

from guard.records import Incident, Step


@dataclass(frozen=True, slots=True)
class Committed:
    """The update stands."""

    step: Step


@dataclass(frozen=True, slots=True)
class Skipped:
    """The position is passed without an update. With no incident, that was decided on an earlier visit."""

    incident: Incident | None = None


@dataclass(frozen=True, slots=True)
class RolledBack:
    """The watched objects and all registered state are as they were before step `to`."""

    to: int


@dataclass(frozen=True, slots=True)
class Stopped:
    """An operator has ordered the run to end here."""


StepOutcome = Committed | Skipped | RolledBack
