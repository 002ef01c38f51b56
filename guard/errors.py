"""The errors that the guard raises."""

from guard.text.display import printable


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


class RunTaken(GuardError):
    """Another job has the run, or has had it since this one did."""


class CoordinatorUnavailable(GuardError):
    """The coordinator did not answer in time."""


class RaisedElsewhere(GuardError):
    """The step raised on another rank, which this error quotes."""
