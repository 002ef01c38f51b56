"""What the policy decides, and the overrides that its decisions add up to."""

from bisect import bisect_left
from typing import Literal

from pydantic import Field

from guard.config import Precision, PruningConfig
from guard.records.base import Record, new_id
from guard.records.incidents import Action, Incident, Kind


class Settings(Record):
    """How the guard departs from the user's code and config. The defaults change nothing."""

    lr_factor: float = 1.0
    precision: Precision | None = None
    master_weights: bool = False
    clip_norm: float | None = None
    pruning: PruningConfig | None = None
    """Replaces the configured schedule."""
    live_channels: bool = False
    """Masks leave at least one weight in every output channel."""
    dense: tuple[str, ...] = ()
    """Parameters exempt from pruning."""


class Remedy(Record):
    """One decision that changed the course of the run."""

    kind: Kind
    actions: tuple[Action, ...]
    seen_at: int
    onset: int
    from_step: int
    """The settings hold from this step on, wherever the run is restored from."""
    settings: Settings
    level: float | None = None
    rolled_back: bool = False
    """All that was trained from `from_step` on was abandoned."""
    reset: tuple[str, ...] = ()
    """Parameters whose optimizer state is cleared at `from_step`; "*" stands for all."""
    tolerates: bool = False
    """The rise at `onset` belongs to the data, and the baselines start again there."""


class Overrides(Record):
    """All that was decided for a run. It lives outside the checkpoints, so no restore can undo it."""

    remedies: tuple[Remedy, ...] = ()
    skipped: tuple[int, ...] = ()
    """In rising order."""
    retried: tuple[int, ...] = ()

    @property
    def revision(self) -> int:
        return len(self.remedies)

    @property
    def latest(self) -> Settings:
        return self.remedies[-1].settings if self.remedies else _UNCHANGED

    def settings_at(self, step: int) -> Settings:
        for remedy in reversed(self.remedies):
            if remedy.from_step <= step:
                return remedy.settings
        return _UNCHANGED

    def skips(self, step: int) -> bool:
        place = bisect_left(self.skipped, step)
        return self.skipped[place : place + 1] == (step,)

    def tolerates(self, kind: Kind, onset: int) -> bool:
        """Whether this is a rise that was already put down to the data."""
        return any(
            remedy.tolerates and remedy.kind is kind and remedy.from_step <= onset <= remedy.seen_at
            for remedy in self.remedies
        )

    def abandons(self, step: int, revision: int) -> bool:
        """Whether state saved before `step`, under that revision, was later rolled back."""
        return any(remedy.rolled_back and remedy.from_step < step for remedy in self.remedies[revision:])


_UNCHANGED = Settings()


class Directive(Record):
    """The answer to a fault. It has the incident's id, and applying it twice changes nothing."""

    incident: Incident
    """The fault's incident, with the actions and the reason added."""
    overrides: Overrides
    rollback_to: int | None = None
    """Go back to a restore point at or before this step."""

    @property
    def id(self) -> str:
        return self.incident.id


class Command(Record):
    """An operator's order to a live run."""

    verb: Literal["rollback", "set", "stop"]
    to_step: int | None = None
    """For `rollback`. Unset, the agent fills in the newest healthy checkpoint."""
    lr_factor: float | None = None
    precision: Precision | None = None
    pruning: PruningConfig | None = None
    id: str = Field(default_factory=new_id)
