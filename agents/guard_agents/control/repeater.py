"""A thread that does one small thing again and again."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("guard")

_STOP_SECONDS = 2.0


class Repeater:
    """Calls a function on a thread at an interval, and another at the end."""

    def __init__(self, function: Callable[[], None], last: Callable[[], None], interval: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(function, last, interval), name="guard-heartbeats", daemon=True
        )
        self._thread.start()

    def _run(self, function: Callable[[], None], last: Callable[[], None], interval: float) -> None:
        while True:
            is_last = self._stopped.is_set()
            try:
                last() if is_last else function()
            except Exception as error:  # the coordinator copes with ranks that it does not hear
                log.debug("a round of heartbeats has failed: %s", error)
            if is_last:
                return
            self._stopped.wait(interval)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_STOP_SECONDS)
