"""Keeps a tracker's errors and stalls away from training."""

import atexit
import logging
import os
import threading
from collections import deque

from guard_agents.trackers.tracker import Entry, Tracker

log = logging.getLogger("guard")

_MOST_WAITING = 100
_EXIT_SECONDS = 5.0


class Outbox:
    """Writes to one kind of tracker, in order, on a thread that lives only while there is work."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Tracker, Entry]] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.Lock()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._pid = os.getpid()
        self._is_slow = self._has_failed = False

    def put(self, tracker: Tracker, entries: list[Entry]) -> None:
        with self._lock:
            self._waiting.extend((tracker, entry) for entry in entries)
            if self._is_idle.is_set():
                threading.Thread(target=self._drain, name="guard-tracker", daemon=True).start()
                self._is_idle.clear()

    def wait(self, seconds: float) -> None:
        """The script may close its tracker next. One that was too slow once is not waited for again."""
        if not (self._is_slow or self._is_idle.wait(seconds)):
            self._is_slow = True
            atexit.register(self._wait_at_exit)

    def _wait_at_exit(self) -> None:
        if self._pid == os.getpid():
            self._is_idle.wait(_EXIT_SECONDS)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_idle.set()
                    return
                tracker, entry = self._waiting.popleft()
            try:
                tracker.write(entry)
            except Exception as error:
                level, self._has_failed = logging.DEBUG if self._has_failed else logging.WARNING, True
                log.log(level, "%s missed an incident, and training goes on: %r", tracker.name, error)
