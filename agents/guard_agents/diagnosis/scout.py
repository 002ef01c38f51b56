"""The contract of a part that finds signs of damage at steps of its own choosing."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from guard.detectors.damage import Sign
from guard_agents.step.runner import StepResult


class Sighting(NamedTuple):
    """A sign that needs no further look, and is to be raced."""

    sign: Sign
    onset: int | None = None
    """Where the damage began, if that is known."""


class Scout(ABC):
    """The watch for signs calls it on every rank, and all ranks get the same answers."""

    signs: tuple[str, ...]
    """The names of those that it may sight."""

    @abstractmethod
    def expects_a_race(self, step: int) -> bool:
        """Tell whether a sighting is likely within the next few steps."""

    @abstractmethod
    def is_due(self, step: int) -> bool:
        """Tell whether this step is to run inside `sampling`, and be followed by `look`."""

    def sampling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def note_step(self, result: StepResult) -> None:  # noqa: B027 (few scouts need it)
        """Take in any accepted step. It must cost next to nothing."""

    @abstractmethod
    def look(self, result: StepResult, untrained_loss: float) -> Sighting | None:
        """Judge a step that was due. It may be a collective. `untrained_loss` is 0 if that is not known."""
