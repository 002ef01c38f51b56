"""Watches one attempt of a job until it is clear how it ended."""

import signal
import time
from collections.abc import Callable, Sequence

from guard.launch.coordination import Coordination
from guard.launch.crew import Crew
from guard.launch.endings import Ending, How, origin
from guard.launch.placement import draining_node_ids
from guard.launch.script_process import EXIT_SECONDS

_CHECK_SECONDS = 0.5
_FAREWELL_SECONDS = 3.0
"""For the ranks' own signal handlers, after Ctrl-C or another rank's error."""


class Attempt:
    def __init__(self, crew: Crew, coordination: Coordination, stops: Sequence[int], grace: float) -> None:
        self._crew = crew
        self._coordination = coordination
        self._stops = stops
        self._grace = grace
        self._checked = time.monotonic()

    def watch(self) -> Ending:
        while True:
            self._crew.listen()
            if self._stops:
                return self._stop(self._stops[0])
            if self._all_ended() or self._has_trouble():
                return self._settle()
            if time.monotonic() - self._checked >= _CHECK_SECONDS and (ending := self._check()):
                return ending

    def _check(self) -> Ending | None:
        """Look for what the workers cannot say themselves."""
        if hang := self._coordination.hang():
            return Ending(rank=hang.rank or 0, how=How.HUNG, incident=hang)
        if draining_node_ids() & {node.id for node in self._crew.nodes.values()}:
            return self._stop(signal.SIGTERM)
        self._checked = time.monotonic()
        return None

    def _stop(self, number: int) -> Ending:
        self._crew.signal(number)
        self._wait(self._grace if number == signal.SIGTERM else _FAREWELL_SECONDS, self._all_ended)
        if not self._all_ended():
            late = min(set(range(self._crew.size)) - set(self._crew.endings))
            return Ending(rank=late, how=How.LOST, reason="it did not end within the grace period")
        return self._origin()

    def _settle(self) -> Ending:
        """One rank's end takes the others with it, and their errors can arrive first."""
        if self._origin().how is How.DISCONNECTED:
            self._find_lost_rank()
        ending = self._origin()
        if ending.how in (How.FAILED, How.MISUSED):
            self._wait(1, self._all_ended)  # most such errors are on every rank
            self._crew.signal(signal.SIGTERM)
            self._wait(_FAREWELL_SECONDS, self._all_ended)
        elif ending.how in (How.HALTED, How.RESTART_REQUESTED, How.PREEMPTED):
            self._wait(self._grace, self._all_ended)
        return ending

    def _find_lost_rank(self) -> None:
        def is_explained() -> bool:
            return self._all_ended() or self._origin().how is not How.DISCONNECTED

        deadline = time.monotonic() + EXIT_SECONDS + _FAREWELL_SECONDS
        while time.monotonic() < deadline and not self._stops and not self._wait(0.5, is_explained):
            self._crew.roll_call()

    def _wait(self, seconds: float, condition: Callable[[], bool]) -> bool:
        """A further signal to the launcher cuts the wait short."""
        deadline, stops = time.monotonic() + seconds, len(self._stops)
        while not condition() and time.monotonic() < deadline and len(self._stops) == stops:
            self._crew.listen()
        return condition()

    def _origin(self) -> Ending:
        return origin(self._crew.endings.values())

    def _has_trouble(self) -> bool:
        return any(ending.how is not How.FINISHED for ending in self._crew.endings.values())

    def _all_ended(self) -> bool:
        return len(self._crew.endings) == self._crew.size
