"""A place where restore points are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from guard.records import Overrides
from guard_agents.model.state_tree import Tree


class RestorePoint(NamedTuple):
    """The state before one step, as some tier has it."""

    step: int
    name: str = ""
    """Tells it from the tier's other points of that step."""


class Tier(ABC):
    """Every method is a collective, and gives all ranks the same answer."""

    is_trusted = False
    """Its trees never left this process, so a restore from it needs no proof."""

    @abstractmethod
    def points(self, overrides: Overrides) -> list[RestorePoint]:
        """Newest first, without those that a rollback has abandoned."""

    @abstractmethod
    def read(self, point: RestorePoint, like: Callable[[], Tree]) -> Tree | None:
        """None if it is damaged or gone. `like` gives the live state, whose shards are the ones to read.

        Raises `CheckpointUnreachable` if it cannot be read just now.
        """

    def on_restore(self, step: int) -> None:  # noqa: B027 (optional)
        """The run has gone back to this step, and trains on from there."""
