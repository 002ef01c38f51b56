"""How often a piece of work fits into a share of the training time."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SAMPLES = 8
_BOOKKEEPING_SECONDS = 0.004
_BOOKKEEPING_SHARES = 4
_WARM_UP_SECONDS = 0.1
_SAMPLES_TO_TRUST = 4
"""The first costs may all be those of a job that warms up."""
_MOST_STEPS_UNTIMED = 100
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class TimeShare:
    """Goes by the least of the recent costs, since a busy machine only ever adds to one.

    The time spent waiting for a CPU is no part of a cost. On a busy host it can dwarf the work each time.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._costs: deque[float] = deque(maxlen=_SAMPLES)
        self._is_warm = False
        self._last = time.monotonic()
        self._steps_since = 0

    def count_step(self) -> None:
        self._steps_since += 1

    def covers(self, seconds: float) -> bool:
        """Whether a step of that length pays for the work. A small model's cost is all bookkeeping."""
        allowance = self._share * seconds
        extra = min(_BOOKKEEPING_SECONDS, _BOOKKEEPING_SHARES * allowance)
        return min(self._costs, default=0.0) <= allowance + extra

    def is_paid_for(self, portion: float = 1.0) -> bool:
        """Whether this portion of the share, of the time since the work was last done, pays for it again."""
        return min(self._costs, default=0.0) <= portion * self._share * (time.monotonic() - self._last)

    @property
    def is_in_doubt(self) -> bool:
        """Whether to time the work again, since so few timings may all have come from one slow moment."""
        return len(self._costs) < _SAMPLES_TO_TRUST and self._steps_since >= 2 ** len(self._costs)

    @property
    def is_worth_timing(self) -> bool:
        """Whether work that does not fit into each step is to be tried once, in case it has become quick."""
        return self.is_in_doubt or self.is_paid_for() or self._steps_since >= _MOST_STEPS_UNTIMED

    def raise_last_cost(self, seconds: float) -> None:
        """Count the device's time for the last work, of which the host timed only the queueing."""
        if self._costs:
            self._costs[-1] = max(self._costs[-1], seconds)

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = _clock()
        yield
        cost = _clock() - started
        self._last = time.monotonic()
        if self._is_warm or cost > _WARM_UP_SECONDS:
            self._costs.append(cost)
        self._is_warm = True
        self._steps_since = 0


def _clock() -> float:
    """Return seconds on a clock that stands still while this thread waits for a CPU, where Linux tells."""
    try:
        queued_nanoseconds = int(_SCHEDULER_STATISTICS.read_bytes().split()[1])
    except (OSError, ValueError, IndexError):
        queued_nanoseconds = 0
    return time.monotonic() - queued_nanoseconds / 1e9
