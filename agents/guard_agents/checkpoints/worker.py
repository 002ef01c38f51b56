"""Runs storage work off the training thread, and tells a stalled call from a slow job.

A job is timed by its current call to storage, each of which moves a bounded number of bytes. So a big
checkpoint may take as long as it needs, while storage that has stopped answering is noticed in seconds.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from guard.errors import CheckpointError
from guard_agents.comm.exchange import CheckpointUnreachable

T = TypeVar("T")

POLL_SECONDS = 0.05


class CalledOff(CheckpointUnreachable):
    """The job was told to end, though the storage is sound."""


class Job:
    """One save, read, listing or clean-up. It is abandoned when a call to storage outlasts `timeout`."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.slowest_call = 0.0
        self.abandoned_because: str | None = None
        self.called_off_because: str | None = None
        """Once set, the job's next call to storage raises `CalledOff`."""
        self.call_began: float | None = None

    @property
    def blocked_for(self) -> float:
        """The age of the call to storage that it is in, in seconds; 0 between calls."""
        began = self.call_began
        return 0.0 if began is None else time.monotonic() - began

    def abandon(self) -> None:
        """The call in progress cannot be interrupted, but no other will follow it."""
        self.abandoned_because = self.abandoned_because or "the storage has stopped answering"

    def raise_if_abandoned(self) -> None:
        if self.abandoned_because is not None:
            raise CheckpointUnreachable(self.abandoned_because)


_job: ContextVar[Job | None] = ContextVar("job", default=None)


@contextlib.contextmanager
def storage_call() -> Iterator[None]:
    """Times one call to storage for the job that this thread works on, if any."""
    job = _job.get()
    if job is None or job.call_began is not None:
        yield
        return
    job.raise_if_abandoned()
    if job.called_off_because is not None:
        raise CalledOff(job.called_off_because)
    job.call_began = time.monotonic()
    try:
        yield
    finally:
        job.slowest_call, job.call_began = max(job.slowest_call, job.blocked_for), None
    job.raise_if_abandoned()


class StorageWorker:
    """Runs jobs in order on one thread, so that their collectives come in the same order on every rank.

    That thread never touches storage. It hands such work to a second one, which it replaces if it hangs.
    """

    def __init__(self, on_wait: Callable[[], None] = lambda: None) -> None:
        self._on_wait = on_wait
        self._jobs, self._io = _DaemonExecutor("guard-checkpoints"), _DaemonExecutor("guard-storage")
        self._current = Job(0)
        self._hung: Job | None = None

    @property
    def is_running(self) -> bool:
        return self._jobs.is_running

    def is_stalled(self, seconds: float) -> bool:
        """Whether a call is older than `seconds`, or was given up and storage has not answered since.

        One that outlasts its job's timeout is taken for lost, so that storage gets another try.
        """
        hung = self._hung
        return self._current.blocked_for > seconds or bool(hung and 0 < hung.blocked_for < hung.timeout)

    def submit(self, job: Job, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            self._current = job
            return work()

        return self._jobs.submit(run)

    def io(self, work: Callable[[], T]) -> T:
        """From inside a job: does `work`, or raises CheckpointUnreachable once the job is abandoned."""
        job = self._current
        job.raise_if_abandoned()

        def run() -> T:
            _job.set(job)
            return work()

        future = self._io.submit(run)
        while not wait([future], POLL_SECONDS).done:
            if job.blocked_for > job.timeout:
                job.abandon()
            if job.abandoned_because is not None:
                self._io.stop()
                self._hung = job
                break
        job.raise_if_abandoned()
        if job.slowest_call:
            self._hung = None
        try:
            return future.result()
        finally:
            del future  # or its error and this frame would keep each other, and the caller's tree, alive

    def wait(self, future: Future[Any], timeout: float) -> None:
        """Waits for `future`, and abandons each job up to it that is blocked for longer than `timeout`."""
        while not wait([future], POLL_SECONDS).done:
            self._on_wait()
            if (job := self._current).blocked_for > timeout:
                job.abandon()

    def stop(self) -> None:
        self._jobs.stop()
        self._io.stop()


_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class _DaemonExecutor:
    """Python joins a ThreadPoolExecutor's threads at exit, so a hung one would keep the process alive."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._tasks = _Tasks()

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self.is_running:
                self._tasks = _Tasks()
                self._thread = threading.Thread(None, _serve, self._name, [self._tasks], daemon=True)
                self._thread.start()
            self._tasks.put((future, work))
        return future

    def stop(self) -> None:
        """The thread ends after its tasks. A later task gets a new one."""
        with self._lock:
            self._thread = None
            self._tasks.put(None)


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():
        try:
            task[0].set_result(task[1]())
        except BaseException as error:
            if isinstance(error, CheckpointError):
                _forget_frames(error)
            task[0].set_exception(error)
        del task  # it may hold a whole model


def _forget_frames(error: BaseException | None) -> None:
    """The frames of a failed save would hold its copy of the state for as long as the error is kept."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        _forget_frames(error.__cause__)
        _forget_frames(error.__context__)
