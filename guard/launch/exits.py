"""How a rank's attempt ended, and which of several exits caused the others."""

import signal
import traceback
from collections.abc import Collection
from enum import StrEnum
from time import time as now

from pydantic import Field

from guard.endings import Halted, Preempted, RestartRequested
from guard.errors import GuardError, RaisedElsewhere, UsageError
from guard.records import Incident, Record
from guard.runs.assignment import Assignment
from guard.system.device_errors import (
    Cause,
    DeviceError,
    device_error,
    device_error_in,
    is_from_cuda,
    vague_library_error,
)
from guard.system.gpu_health import with_gpu_health


class ExitKind(StrEnum):
    """Ordered so that an earlier one explains a later one."""

    HALTED = "halted"
    USAGE_ERROR = "usage_error"
    DEVICE_FAILED = "device_failed"
    FAILED = "failed"
    """An error in the user's code."""
    LIBRARY_FAILED = "library_failed"
    """cuBLAS or one of its kin failed. Only a test of the GPU tells whether that is the host's fault."""
    RESTART_REQUESTED = "restart_requested"
    PREEMPTED = "preempted"
    HUNG = "hung"
    LOST = "lost"
    LINK_FAILED = "link_failed"
    """An NCCL error. It counts against the rank that reported it first, unless another rank died."""
    TIMED_OUT = "timed_out"
    """NCCL's watchdog gave up waiting for other ranks."""
    DISCONNECTED = "disconnected"
    """A collective failed, which is what the end of another rank looks like."""
    FINISHED = "finished"


COLLECTIVE_FAILURES = (ExitKind.LINK_FAILED, ExitKind.TIMED_OUT, ExitKind.DISCONNECTED)
"""Each may be only the echo of another rank's end."""

_KINDS = {
    Cause.HARDWARE: ExitKind.DEVICE_FAILED,
    Cause.PROGRAM: ExitKind.FAILED,
    Cause.LIBRARY: ExitKind.LIBRARY_FAILED,
    Cause.NO_GPU: ExitKind.DEVICE_FAILED,
    Cause.TIMEOUT: ExitKind.TIMED_OUT,
    Cause.LINK: ExitKind.LINK_FAILED,
    Cause.PEER: ExitKind.DISCONNECTED,
}


class WorkerExit(Record):
    """How one rank's attempt ended."""

    rank: int
    kind: ExitKind
    reason: str = ""
    traceback: str = ""
    incident: Incident | None = None
    time: float = Field(default_factory=now)
    is_echo: bool = False
    """It only passes on another rank's error, whose own traceback says more."""
    is_from_gpu: bool = False
    """CUDA or one of its libraries has raised the error, so the rank's GPU is to be tested."""


class WorkerFailed(GuardError):
    """The user's code failed, so new workers would not help."""

    def __init__(self, ended: WorkerExit) -> None:
        super().__init__(ended)
        self.exit = ended

    def __str__(self) -> str:
        return f"rank {self.exit.rank} {self.exit.reason}\n{self.exit.traceback}".rstrip()


def exit_of_exception(rank: int, error: BaseException) -> WorkerExit:
    match error:
        case Halted():
            return WorkerExit(rank=rank, kind=ExitKind.HALTED, incident=error.incident)
        case RestartRequested():
            return WorkerExit(
                rank=rank, kind=ExitKind.RESTART_REQUESTED, reason=error.reason, incident=error.incident
            )
        case Preempted():
            return WorkerExit(rank=rank, kind=ExitKind.PREEMPTED, reason=error.reason)
        case UsageError():
            return WorkerExit(rank=rank, kind=ExitKind.USAGE_ERROR, reason=str(error))
        case SystemExit(code=None | int() as code) if not (code and device_error(error)):
            return exit_of_status(rank, (code or 0) % 256)
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    found = device_error(error) or vague_library_error(error)
    if found and found.cause is Cause.NO_GPU and not _was_given_gpus():
        found = None
    ended = _exit_of_error(rank, found, text)
    is_from_gpu = ended.is_from_gpu or is_from_cuda(error)
    return ended.replace(is_echo=isinstance(error, RaisedElsewhere), is_from_gpu=is_from_gpu)


def exit_of_status(rank: int, status: int, stderr: str = "") -> WorkerExit:
    """Judge a process by its exit code, or negated signal number, and the end of its stderr."""
    # NCCL's watchdog throws on its own thread, also for the script's CUDA errors, and C++ then aborts.
    _, mark, thrown = stderr.rpartition("terminate called after throwing")
    if status == -signal.SIGABRT and mark and (found := device_error_in(thrown)):
        return _exit_of_error(rank, found, mark + thrown)
    if status == 0:
        return WorkerExit(rank=rank, kind=ExitKind.FINISHED)
    if status < 0:
        return WorkerExit(rank=rank, kind=ExitKind.LOST, reason=f"it was killed by {_signal_name(-status)}")
    if status == 128 + signal.SIGTERM:  # the script's own handler
        return WorkerExit(rank=rank, kind=ExitKind.LOST, reason="it exited on SIGTERM")
    if status == 2:  # what argparse and click mean by it
        return WorkerExit(rank=rank, kind=ExitKind.USAGE_ERROR, reason="the script exited with code 2")
    return WorkerExit(rank=rank, kind=ExitKind.FAILED, reason=f"exited with code {status}")


def root_cause(exits: Collection[WorkerExit]) -> WorkerExit:
    """Return the exit that explains the others."""
    first = min(exits, key=lambda ended: (list(ExitKind).index(ended.kind), ended.is_echo, ended.time))
    if first.kind in COLLECTIVE_FAILURES:
        for early in exits:
            if early.kind is ExitKind.FINISHED:
                reason = f"waited in a collective for rank {early.rank}, which had already finished:"
                return first.replace(kind=ExitKind.FAILED, reason=reason)
    return first


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _exit_of_error(rank: int, found: DeviceError | None, text: str) -> WorkerExit:
    is_from_gpu = found is not None and found.cause is not Cause.PEER
    ended = WorkerExit(
        rank=rank, kind=ExitKind.FAILED, reason="failed:", traceback=text, is_from_gpu=is_from_gpu
    )
    if found is None or _KINDS[found.cause] is ExitKind.FAILED:
        return ended
    kind = _KINDS[found.cause]
    summary = found.summary.encode(errors="backslashreplace").decode()
    if kind in COLLECTIVE_FAILURES:
        return ended.replace(kind=kind, reason=f"a collective failed: {summary}")
    what = "its GPU" if kind is ExitKind.DEVICE_FAILED else "a library of CUDA"
    return ended.replace(kind=kind, reason=f"{what} failed: {with_gpu_health(summary)}")


def _was_given_gpus() -> bool:
    assignment = Assignment.from_environment()
    return bool(assignment and assignment.gpus)
