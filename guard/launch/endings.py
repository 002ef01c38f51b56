"""How a rank's attempt ended, and which of several endings caused the others."""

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


class How(StrEnum):
    """Ordered so that an earlier one explains a later one."""

    HALTED = "halted"
    MISUSED = "misused"
    FAILED = "failed"
    """An error in the user's code."""
    RESTART_REQUESTED = "restart_requested"
    PREEMPTED = "preempted"
    HUNG = "hung"
    LOST = "lost"
    DISCONNECTED = "disconnected"
    """A collective failed, which is what the end of another rank looks like."""
    FINISHED = "finished"


class Ending(Record):
    rank: int
    how: How
    reason: str = ""
    traceback: str = ""
    incident: Incident | None = None
    time: float = Field(default_factory=now)


class WorkerFailed(GuardError):
    """The user's code failed, so new workers would not help."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending)
        self.ending = ending

    def __str__(self) -> str:
        return f"rank {self.ending.rank} {self.ending.reason}\n{self.ending.traceback}".rstrip()


def ending_of_exception(rank: int, error: BaseException) -> Ending:
    match error:
        case Halted():
            return Ending(rank=rank, how=How.HALTED, incident=error.incident)
        case RestartRequested():
            return Ending(rank=rank, how=How.RESTART_REQUESTED, reason=error.reason)
        case Preempted():
            return Ending(rank=rank, how=How.PREEMPTED, reason=error.reason)
        case UsageError():
            return Ending(rank=rank, how=How.MISUSED, reason=str(error))
        case SystemExit(code=None | int() as code):
            return ending_of_status(rank, (code or 0) % 256)
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    if any(map(_is_broken_collective, _chain(error))):
        return Ending(rank=rank, how=How.DISCONNECTED, reason="a collective failed", traceback=text)
    return Ending(rank=rank, how=How.FAILED, reason="failed:", traceback=text)


def ending_of_status(rank: int, status: int) -> Ending:
    """`status` is an exit code, or a signal's number with a minus."""
    if status == 0:
        return Ending(rank=rank, how=How.FINISHED)
    if status < 0:
        return Ending(rank=rank, how=How.LOST, reason=f"it was killed by {_signal_name(-status)}")
    if status == 128 + signal.SIGTERM:  # the script's own handler
        return Ending(rank=rank, how=How.LOST, reason="it exited on SIGTERM")
    if status == 2:  # what argparse and click mean by it
        return Ending(rank=rank, how=How.MISUSED, reason="the script exited with code 2")
    return Ending(rank=rank, how=How.FAILED, reason=f"exited with code {status}")


def origin(endings: Collection[Ending]) -> Ending:
    """The ending that explains the others."""
    first = min(endings, key=lambda ending: (list(How).index(ending.how), ending.time))
    if first.how is How.DISCONNECTED:
        for early in endings:
            if early.how is How.FINISHED:
                reason = f"waited in a collective for rank {early.rank}, which had already finished:"
                return first.replace(how=How.FAILED, reason=reason)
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
