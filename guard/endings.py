"""The exceptions by which the guard ends a training on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING

from guard.errors import GuardError

if TYPE_CHECKING:  # `import guard` is not to load pydantic
    from guard.records import Incident


class Halted(GuardError):
    """No remedy is left. It is raised on every rank, and `.incident` says why.

    The watched objects hold the last healthy state.
    """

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
