"""How a rank's attempt ended, and which of several exits caused the others."""

import re
import signal
import traceback
from collections.abc import Collection, Iterator
from enum import StrEnum
from time import time as now

from pydantic import Field

from guard.errors import GuardError, Halted, Preempted, RestartRequested, UsageError
from guard.records import Incident, Record

_PEER_IS_GONE = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|Timed out|Socket (unexpectedly )?closed)"
    r"|NCCL.*(remote process exited|aborted)|ncclRemoteError",
    re.IGNORECASE | re.DOTALL,
)


class ExitKind(StrEnum):
    """Ordered so that an earlier one explains a later one."""

    HALTED = "halted"
    USAGE_ERROR = "usage_error"
    FAILED = "failed"
    """An error in the user's code."""
    RESTART_REQUESTED = "restart_requested"
    PREEMPTED = "preempted"
    HUNG = "hung"
    LOST = "lost"
    DISCONNECTED = "disconnected"
    """A collective failed, which is what the end of another rank looks like."""
    FINISHED = "finished"


class WorkerExit(Record):
    """How one rank's attempt ended."""

    rank: int
    kind: ExitKind
    reason: str = ""
    traceback: str = ""
    incident: Incident | None = None
    time: float = Field(default_factory=now)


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
            return WorkerExit(rank=rank, kind=ExitKind.RESTART_REQUESTED, reason=error.reason)
        case Preempted():
            return WorkerExit(rank=rank, kind=ExitKind.PREEMPTED, reason=error.reason)
        case UsageError():
            return WorkerExit(rank=rank, kind=ExitKind.USAGE_ERROR, reason=str(error))
        case SystemExit(code=None | int() as code):
            return exit_of_status(rank, (code or 0) % 256)
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    if any(map(_is_broken_collective, _chain(error))):
        return WorkerExit(rank=rank, kind=ExitKind.DISCONNECTED, reason="a collective failed", traceback=text)
    return WorkerExit(rank=rank, kind=ExitKind.FAILED, reason="failed:", traceback=text)


def exit_of_status(rank: int, status: int) -> WorkerExit:
    """`status` is an exit code, or a signal's number with a minus."""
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
    """The exit that explains the others."""
    first = min(exits, key=lambda ended: (list(ExitKind).index(ended.kind), ended.time))
    if first.kind is ExitKind.DISCONNECTED:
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


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_broken_collective(error: BaseException) -> bool:
    # By name, because this runs before and after a script that may never import torch.
    if type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        return True
    return isinstance(error, RuntimeError) and bool(_PEER_IS_GONE.search(str(error)[:2000]))
