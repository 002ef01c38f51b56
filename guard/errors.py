"""The exceptions that the guard raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

from guard.display import printable

if TYPE_CHECKING:
    from guard.records import Incident


class GuardError(Exception):
    """The root of all the guard's exceptions. The CLI exits 1."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file, and end up on a terminal


class UsageError(GuardError, ValueError):
    """An argument or an input is wrong. The CLI exits 2."""


class ConfigError(UsageError):
    """A config key or value is wrong."""


class CheckpointError(GuardError):
    """A checkpoint was refused, and nothing was changed."""


class CoordinatorUnavailable(GuardError):
    """The coordinator did not answer in time."""


class RaisedElsewhere(GuardError):
    """The step raised on another rank, which this error quotes."""


class Halted(GuardError):
    """No remedy is left. The watched objects hold the last healthy state."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident


class Interrupted(SystemExit):
    """Ends a worker on purpose, after trying to save. It is a SystemExit so `except Exception` lets it by."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code)
        self.reason = reason

    def __reduce__(self) -> tuple[type[Interrupted], tuple[object, str]]:
        return type(self), (self.code, self.reason)


class RestartRequested(Interrupted):
    """A remedy needs new workers. The launcher starts them."""

    incident: Incident | None = None


class Preempted(Interrupted):
    """A worker got SIGTERM, and all ranks end at the same step. `reason` says whether they saved it."""
