"""Reports a job that hangs before its first update, when there is no run and no coordinator yet."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from guard.config import load_config
from guard.coordinator.hang_report import Sighting, hang_at_start
from guard.records import Activity, Motion, Pulse, Worker
from guard.runs.assignment import Assignment
from guard_agents.comm.waits import Waiter
from guard_agents.control.heartbeat import SHARE_OF_THE_GROUPS_TIMEOUT
from guard_agents.control.motion import MotionDetector
from guard_agents.control.whereabouts import Whereabouts, whereabouts_of
from guard_agents.frontends.unedited import notices
from guard_agents.torch_internals import distributed

_LOOKS_PER_TIMEOUT = 10
_STOP_SECONDS = 1.0
_MOVING = b"moving"


class StartWatch:
    """Follows the thread that makes it, for as long as `is_starting`. Every rank of the group makes one.

    A rank that has shown no sign of work for `hang_timeout` says so in the group's store, and rank 0 prints
    a hang once all have. So a healthy start sends nothing, and one rank at work excuses all the others.
    """

    def __init__(self, assignment: Assignment, is_starting: Callable[[], bool]) -> None:
        self._is_starting = is_starting
        self._timeout = _hang_timeout(assignment)
        self._worker = Worker(
            run=assignment.default_name,
            run_id="",
            job=assignment.job,
            attempt=assignment.attempt,
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            host=assignment.host or socket.gethostname(),
            pid=os.getpid(),
        )
        self._store = distributed.default_store()
        self._has_own_connection = False
        self._script = threading.current_thread()
        # To ask a GPU from this thread would make a context on it.
        self._detector = MotionDetector(Waiter(), is_device_busy=lambda: False)
        self._place: object = None
        self._still_since = time.monotonic()
        self._is_published = False
        self._is_reported = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="guard-start", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the watch. Call this before the process group goes."""
        self._stopped.set()
        if self._worker.pid == os.getpid():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        try:
            while not self._stopped.wait(self._timeout / _LOOKS_PER_TIMEOUT) and self._is_starting():
                self._look()
            self._withdraw()
        except Exception as error:  # the store may go at any time, and the script does without this watch
            notices.log.debug("the watch over the start has ended: %r", error)

    def _look(self) -> None:
        pulse = self._pulse()
        if pulse.still_seconds < self._timeout:
            self._withdraw()
            return
        self._publish(f"{self._worker.model_dump_json()}\n{pulse.model_dump_json()}".encode())
        self._is_published = True
        if self._worker.rank > 0 or self._is_reported:
            return
        if hang := hang_at_start(self._sightings()):
            self._is_reported = True
            notices.log_to_stderr()
            notices.log.warning("%s", hang.incident(is_left_running=True).message)

    def _pulse(self) -> Pulse:
        frame = sys._current_frames().get(self._script.ident or 0)
        found = whereabouts_of(frame) if frame else Whereabouts()
        del frame
        motion = self._detector.look(self._script, found.wait)
        place = found.stack, distributed.collectives_started()
        is_excused = found.is_compiling or found.is_in_debugger
        if is_excused or motion is Motion.WORKING or place != self._place:
            self._place = place
            self._still_since = time.monotonic()
        seconds = time.monotonic() - self._still_since
        return Pulse(
            step=0,
            activity=Activity.STARTING,
            seconds=seconds,
            stack=found.stack,
            site=found.site,
            code=found.code,
            wait=found.wait,
            motion=motion,
            still_seconds=seconds,
        )

    def _withdraw(self) -> None:
        if self._is_reported:
            self._is_reported = False
            notices.log.warning("the wait before the first update is over, and the job goes on")
        if self._is_published:
            self._is_published = False
            self._publish(_MOVING)

    def _publish(self, value: bytes) -> None:
        if not self._has_own_connection:  # the script may be waiting on the group's own
            self._has_own_connection = True
            with contextlib.suppress(AttributeError, RuntimeError):  # an older torch has no `clone`
                self._store = self._store.clone()
        self._store.set(self._key(self._worker.rank), value)

    def _sightings(self) -> list[Sighting]:
        """Return those of all ranks, or none if any rank is not known to stand still."""
        keys = [self._key(rank) for rank in range(self._worker.world_size)]
        values = self._store.multi_get(keys) if self._store.check(keys) else [_MOVING]
        if _MOVING in values:
            return []
        pairs = (value.split(b"\n") for value in values)
        return [
            Sighting(Worker.model_validate_json(who), Pulse.model_validate_json(how)) for who, how in pairs
        ]

    def _key(self, rank: int) -> str:
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its workers
        return f"guard/start/{self._worker.attempt}/{restarts}/{rank}"


def _hang_timeout(assignment: Assignment) -> float:
    config = load_config(None, assignment.config)
    of_the_group = distributed.default_timeout()
    if "hang_timeout" in config.model_fields_set or of_the_group is None:
        return config.hang_timeout
    return min(config.hang_timeout, SHARE_OF_THE_GROUPS_TIMEOUT * of_the_group.total_seconds())
