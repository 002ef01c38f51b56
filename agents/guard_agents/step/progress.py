"""Where the run stands."""

from dataclasses import dataclass, field

from guard.records import Overrides, Settings


@dataclass
class Progress:
    """The position in the run, and all that was decided for it. It is equal on all ranks."""

    index: int = 0
    """The position of the next step."""
    updates: int = 0
    """Accepted steps on the way here."""
    floor: int = 0
    """No rollback goes to before this step."""
    replay_floor: int = 0
    """A replay that starts before this step leaves out what the loop's body wrote to weights."""
    inexact_since: int | None = None
    """A replay had to start at this step all the same. It serves a diagnosis, and the run then goes back."""
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def settings(self) -> Settings:
        return self.overrides.settings_at(self.index)

    def start_at(self, index: int) -> None:
        """For a script that has loaded a checkpoint of its own."""
        self.index = self.updates = self.floor = index

    def commit(self) -> None:
        self.index, self.updates = self.index + 1, self.updates + 1
