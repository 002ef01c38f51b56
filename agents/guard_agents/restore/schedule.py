"""Decides at which steps a snapshot is taken."""

import time

_LEAST_SPACING = 25
_MOST_SPACING = 800
_SHARE_OF_THE_RUN = 1 / 20
_FREE_SECONDS_PER_STEP = 20e-6


def spacing_at(step: int) -> int:
    """Return the steps between two snapshots, which double as the run grows."""
    spacing = _LEAST_SPACING
    while spacing < _MOST_SPACING and 2 * spacing <= _SHARE_OF_THE_RUN * step:
        spacing *= 2
    return spacing


class SnapshotSchedule:
    """Goes by the step's number alone, so that the same seed and fault have the same outcome on any machine.

    A `time_share` adds timed snapshots in between. They shorten replays, and no rollback goes to one.
    """

    def __init__(self, time_share: float | None) -> None:
        self._time_share = time_share
        self._last_step = 0
        self._last_time = time.monotonic()
        self._seconds = 0.0

    def is_due_at(self, step: int) -> bool:
        """Whether a snapshot is due before this step. All ranks get the same answer."""
        return step != self._last_step and step % spacing_at(step) == 0

    def has_time(self, step: int) -> bool:
        """Whether the `time_share` has room for another snapshot, by this rank's clock."""
        if self._time_share is None:
            return False
        allowance = self._time_share * (time.monotonic() - self._last_time)
        return allowance + _FREE_SECONDS_PER_STEP * (step - self._last_step) >= self._seconds

    def note_snapshot(self, step: int, seconds: float) -> None:
        self._last_step = step
        self._last_time = time.monotonic()
        self._seconds = seconds

    def note_restore(self, step: int) -> None:
        self._last_step = step
