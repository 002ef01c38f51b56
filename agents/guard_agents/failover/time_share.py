"""How often a piece of work fits into a share of the training time."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_SAMPLES = 8
_BOOKKEEPING_SECONDS = 0.004
_BOOKKEEPING_SHARES = 4
_WARM_UP_SECONDS = 0.1


class TimeShare:
    """Goes by the least of the recent costs, since a busy machine only ever adds to one."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._costs: deque[float] = deque(maxlen=_SAMPLES)
        self._is_warm = False
        self._last = time.monotonic()

    def covers(self, seconds: float) -> bool:
        """Whether that much training pays for the work. A small model's cost is all bookkeeping."""
        allowance = self._share * seconds
        extra = min(_BOOKKEEPING_SECONDS, _BOOKKEEPING_SHARES * allowance)
        return min(self._costs, default=0.0) <= allowance + extra

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._last = time.monotonic()
        if self._is_warm or self._last - started > _WARM_UP_SECONDS:
            self._costs.append(self._last - started)
        self._is_warm = True
