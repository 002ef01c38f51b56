"""Watches one attempt of a job until it is clear how it ended."""

import signal
import time
from collections.abc import Callable

import ray

from guard.launch.coordination import Coordination
from guard.launch.exits import COLLECTIVE_FAILURES, ExitKind, WorkerExit, root_cause
from guard.launch.ray_internals import draining_node_ids
from guard.launch.script_process import EXIT_SECONDS
from guard.launch.worker_group import WorkerGroup

_CHECK_SECONDS = 0.5
_HANDLER_SECONDS = 3.0
"""For the ranks' own signal handlers, after Ctrl-C or another rank's error."""


class Attempt:
    """One start of all ranks, until they finish or one of them stops the others."""

    def __init__(
        self, group: WorkerGroup, coordination: Coordination, stops: list[int], grace: Callable[[], float]
    ) -> None:
        """`grace` gives the seconds that the ranks have for a save."""
        self._group = group
        self._coordination = coordination
        self._stops = stops
        self._grace = grace
        self._checked = time.monotonic()

    def watch(self) -> WorkerExit:
        while True:
            self._group.poll()
            if self._stops:
                return self._stop(self._stops[0])
            if self._all_ended() or self._has_trouble():
                return self._settle()
            if time.monotonic() - self._checked >= _CHECK_SECONDS and (ended := self._check()):
                return ended

    def _check(self) -> WorkerExit | None:
        """Look for what the workers cannot say themselves."""
        hang = self._coordination.hang()
        if hang:
            return WorkerExit(rank=hang.rank or 0, kind=ExitKind.HUNG, incident=hang)
        draining = draining_node_ids()
        if ray.get_runtime_context().get_node_id() in draining:  # as SIGTERM to the launcher's pod makes it
            self._stops.append(signal.SIGTERM)
        if draining & {node.id for node in self._group.nodes.values()}:
            return self._stop(signal.SIGTERM)
        self._checked = time.monotonic()
        return None

    def _stop(self, number: int) -> WorkerExit:
        self._group.signal(number)
        self._wait(self._grace() if number == signal.SIGTERM else _HANDLER_SECONDS, self._all_ended)
        if not self._all_ended():
            late = min(self._running_ranks())
            return WorkerExit(rank=late, kind=ExitKind.LOST, reason="it did not end within the grace period")
        return self._root_cause()

    def _settle(self) -> WorkerExit:
        """Return the real cause of the end: one rank takes the others with it, and they may report first."""
        if self._root_cause().kind in COLLECTIVE_FAILURES:
            self._find_lost_rank()
        ended = self._root_cause()
        if ended.kind in (ExitKind.FAILED, ExitKind.USAGE_ERROR):
            self._wait(1, self._all_ended)  # most such errors are on every rank
            self._group.signal(signal.SIGTERM)
            self._wait(_HANDLER_SECONDS, self._all_ended)
            return self._root_cause()  # a failed device may have reported meanwhile
        if ended.kind is ExitKind.TIMED_OUT and 0 < len(self._running_ranks()) <= len(self._group.exits):
            # A watchdog ends the ranks that wait, and not the one that they wait for.
            reason = f"it did not answer rank {ended.rank}, and {ended.reason}"
            return WorkerExit(rank=min(self._running_ranks()), kind=ExitKind.LOST, reason=reason)
        if ended.kind in (ExitKind.HALTED, ExitKind.RESTART_REQUESTED, ExitKind.PREEMPTED):
            self._wait(self._grace(), self._all_ended)
        return ended

    def _find_lost_rank(self) -> None:
        def is_explained() -> bool:
            return self._all_ended() or self._root_cause().kind not in COLLECTIVE_FAILURES

        deadline = time.monotonic() + EXIT_SECONDS + _HANDLER_SECONDS
        while time.monotonic() < deadline and not self._stops and not self._wait(0.5, is_explained):
            self._group.check_health()

    def _wait(self, seconds: float, condition: Callable[[], bool]) -> bool:
        """Poll until the condition holds. A further Ctrl-C ends the wait, and a repeated SIGTERM does not."""
        deadline = time.monotonic() + seconds
        seen = len(self._stops)
        while not condition() and time.monotonic() < deadline and signal.SIGINT not in self._stops[seen:]:
            self._group.poll()
        return condition()

    def _root_cause(self) -> WorkerExit:
        return root_cause(self._group.exits.values())

    def _running_ranks(self) -> set[int]:
        return set(range(self._group.size)) - set(self._group.exits)

    def _has_trouble(self) -> bool:
        return any(ended.kind is not ExitKind.FINISHED for ended in self._group.exits.values())

    def _all_ended(self) -> bool:
        return len(self._group.exits) == self._group.size
