"""Tells a training thread that is at long work from one that sleeps, spins or waits for its device.

The use of the CPU alone does not, since CUDA and NCCL wait by spinning.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from guard.records import Motion, Wait
from guard.system.main_thread import BytecodeProbe, stack_checksum
from guard_agents.comm.waits import Waiter

_CLOCK_TICKS = 0.015
_LEAST_CPU_SHARE = 0.005
_LEAST_SHARE_OF_OTHER_THREADS = 0.1
"""Progress bars, trackers and gRPC keep some threads a little busy in a job that hangs."""
_LEAST_BYTES_PER_SECOND = 10_000
"""A loop that polls a file, or prints that it waits, moves fewer."""


@dataclass(frozen=True)
class _Counters:
    """CPU seconds and other totals of this process, at one moment."""

    time: float
    training_thread: float
    python_threads: float
    """The script's other threads."""
    native_threads: float
    children: float
    bytes_moved: int
    device_waits: int
    stack: int | None


class MotionDetector:
    """Compares each look at the process with the one before. One thread at a time may use it."""

    def __init__(self, waiter: Waiter, is_device_busy: Callable[[], bool]) -> None:
        self._waiter = waiter
        self._is_device_busy = is_device_busy
        self._probe = BytecodeProbe()
        self._before: _Counters | None = None

    def look(self, thread: threading.Thread, wait: Wait | None) -> Motion:
        """Return what `thread` has done since the last look. With no evidence, it is working."""
        is_in_one_call = thread is threading.main_thread() and not self._probe.has_run()
        before = self._before
        now = self._count(thread, reads_stack=is_in_one_call)
        self._before = now
        if before is None:
            return Motion.WORKING
        seconds = now.time - before.time

        def is_busy(cpu_now: float, cpu_before: float, share: float) -> bool:
            # A total falls when a thread or a child ends, which is a sign of life too.
            return abs(cpu_now - cpu_before) > _CLOCK_TICKS + share * seconds

        if (
            is_busy(now.children, before.children, _LEAST_CPU_SHARE)
            or is_busy(now.python_threads, before.python_threads, _LEAST_SHARE_OF_OTHER_THREADS)
            or now.bytes_moved - before.bytes_moved > _LEAST_BYTES_PER_SECOND * seconds
        ):
            return Motion.WORKING
        if wait is Wait.DEVICE:  # the guard polls, which takes a little CPU time
            return Motion.ON_DEVICE if now.device_waits == before.device_waits else Motion.WORKING
        if wait is Wait.GUARD:
            return Motion.IDLE
        is_running = is_busy(now.training_thread, before.training_thread, _LEAST_CPU_SHARE)
        is_helped = is_busy(now.native_threads, before.native_threads, _LEAST_SHARE_OF_OTHER_THREADS)
        if not (is_running or is_helped):
            return Motion.IDLE
        if not is_in_one_call:
            return Motion.WORKING
        if self._is_device_busy():  # only now, since a query would spoil the capture of a CUDA graph
            return Motion.ON_DEVICE
        is_unchanged = now.stack is not None and now.stack == before.stack
        return Motion.SPINNING if is_unchanged and not is_helped else Motion.WORKING

    def _count(self, thread: threading.Thread, *, reads_stack: bool) -> _Counters:
        process = psutil.Process()
        seconds_of = {task.id: task.user_time + task.system_time for task in process.threads()}
        training_thread = seconds_of.pop(thread.native_id or 0, 0.0)
        python_threads = 0.0
        for other in threading.enumerate():
            if not other.name.startswith("Dummy-"):  # a native one that has run Python, as autograd's do
                seconds = seconds_of.pop(other.native_id or 0, 0.0)
                python_threads += 0.0 if other.name.startswith("guard-") else seconds
        children = 0.0
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                children += sum(child.cpu_times()[:2])
        return _Counters(
            time=time.monotonic(),
            training_thread=training_thread,
            python_threads=python_threads,
            native_threads=sum(seconds_of.values()),
            children=children,
            bytes_moved=_bytes_moved_by(thread),
            device_waits=self._waiter.device_waits,
            stack=stack_checksum() if reads_stack else None,
        )


def stream_query(device: torch.device) -> Callable[[], bool]:
    """Return a function that tells, on any thread, whether this thread's stream has unfinished work."""
    if device.type != "cuda":
        return lambda: False
    stream = torch.cuda.current_stream(device)

    def is_busy() -> bool:
        try:
            return not stream.query()
        except RuntimeError:  # the device has failed, which the training thread is told too
            return False

    return is_busy


def _bytes_moved_by(thread: threading.Thread) -> int:
    """Return how much the thread has read and written. Slow storage takes almost no CPU time."""
    try:
        words = Path(f"/proc/self/task/{thread.native_id}/io").read_text().split()
    except OSError:
        return 0
    counters = dict(zip(words[::2], words[1::2], strict=False))
    return int(counters.get("rchar:", 0)) + int(counters.get("wchar:", 0))
