"""What the policy decides, and the overrides that its decisions add up to."""

import json
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from guard.config import Precision, PruningConfig
from guard.records.base import Record, new_id
from guard.records.incidents import Action, Incident, Kind

WARM_UP = "warm_up"
DROPPED = "dropped"
"""The names of the two settings that depend on the step."""


class Setting(Record):
    """The value of a setting that has no field of its own."""

    name: str
    value_json: str

    @field_validator("value_json")
    @classmethod
    def _must_be_json(cls, text: str) -> str:
        json.loads(text)
        return text


class Settings(Record):
    """How the guard departs from the user's code and config. The defaults change nothing.

    A new remedy needs no field here: any other name may be given a value that JSON can hold.
    """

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
    others: tuple[Setting, ...] = ()
    """In the order of their names. One that is left out has the value None."""

    def value(self, name: str) -> Any:
        """Return the value of any setting, with a field or without."""
        return self._values().get(name)

    def changes(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults."""
        return self.differences_from(_UNCHANGED)

    def differences_from(self, other: "Settings") -> dict[str, Any]:
        """Return the changes that would turn `other` into these settings."""
        if self is other:
            return {}
        own = self._values()
        theirs = other._values()
        return {name: own.get(name) for name in own | theirs if own.get(name) != theirs.get(name)}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these values, by the names of their settings."""
        values = {**self._values(), **changes}
        fields = {name: values.pop(name) for name in type(self).model_fields if name != "others"}
        others = tuple(
            Setting(name=name, value_json=json.dumps(values[name]))
            for name in sorted(values)
            if values[name] is not None
        )
        return self.replace(**fields, others=others)

    def at(self, step: int) -> Self:
        """Return the settings for this step, with the share of the rate that a warm-up has reached."""
        warm_up = self.value(WARM_UP) if self.others else None
        if warm_up is None or not warm_up[0] <= step < warm_up[1]:
            return self
        start, end = warm_up
        return self.replace(lr_factor=self.lr_factor * (step + 1 - start) / (end - start))

    def _values(self) -> dict[str, Any]:
        fields = {name: value for name, value in self if name != "others"}
        return fields | {setting.name: json.loads(setting.value_json) for setting in self.others}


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
    rate: float | None = None
    """The script's own learning rate when this was decided."""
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
                return remedy.settings.at(step)
        return _UNCHANGED

    def skips(self, step: int) -> bool:
        dropped = self.latest.value(DROPPED) if self.latest.others else None
        if dropped and any(start <= step < end for start, end in dropped):
            return True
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
