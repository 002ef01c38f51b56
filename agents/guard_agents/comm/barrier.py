"""The fault barrier: an error in the guard's own code costs a part of the guard, and never the job."""

import logging
import os
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

from guard.device_errors import device_error, is_loss_of_peer
from guard.errors import GuardError
from guard_agents.comm.collectives import Collectives

log = logging.getLogger("guard")

P = ParamSpec("P")
T = TypeVar("T")

VARIABLE = "GUARD_BARRIER"
"""Set to `open`, it lets the guard's own errors through, so that a test or a debugger sees them."""
_FAILING_TOGETHER_SECONDS = 5.0
_QUOTED_CHARACTERS = 160
_PACKAGES = ("guard", "guard_agents")


class Part(NamedTuple):
    """Something that the guard can do without."""

    name: str
    loss: str
    """What the run has to do without, as a sentence for the user."""


SUPERVISION = Part(
    "supervision",
    "Updates with NaN or inf are still skipped where each rank can tell that alone. "
    "Nothing else is detected or repaired, and no command is taken",
)
"""All that is in no other part. The ranks no longer talk to each other once it is off."""


class PartFailure(NamedTuple):
    """An error of the guard's own, as plain data that can be sent to the other ranks."""

    part: str
    loss: str
    error: str
    source: str | None
    """The innermost line of the guard's code."""
    rank: int | None


class Barrier:
    """Runs the guard's parts, and switches one off on all ranks when it raises on any.

    It lets three kinds of error through: the guard's deliberate ones, such as `Halted`; those of a device or
    a lost rank; and those of the script.
    """

    def __init__(self, ranks: Collectives) -> None:
        self._ranks = ranks
        self._is_open = os.environ.get(VARIABLE) == "open"
        self._off_here: set[str] = set()
        self._off_everywhere: set[str] = set()
        self._untold: list[PartFailure] = []
        self.report: Callable[[PartFailure], None] = _log
        """Hears of each failure once, on every rank."""
        self.scripts_error: object = None
        """What the script's step has just returned or raised. It passes if it is raised again."""

    def is_on(self, part: Part) -> bool:
        """Whether the part still works on this rank."""
        return part.name not in self._off_here

    def alone(self, part: Part, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Do work that waits for no other rank. Returns None if the part is off, or fails now.

        The other ranks learn of a failure at the end of the step, and until then go on with the part.
        """
        if part.name in self._off_here:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if not self._is_ours(error):
                raise
            failure = self._describe(part, error)
        self._off_here.add(part.name)
        if self._ranks.size > 1 and self.is_on(SUPERVISION):
            self._untold.append(failure)
        else:
            self._switch_off(failure)
        return None

    def together(self, part: Part, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Do work that all ranks do at the same time. Returns None if the part is off, or fails now.

        If it fails on only some ranks, the others may be waiting inside it. Then the error goes on up to
        `supervise`, which sets them free.
        """
        if part.name in self._off_everywhere:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if not self._is_ours(error):
                raise
            if self.is_on(SUPERVISION) and not self._ranks.all_fail(part.name, _FAILING_TOGETHER_SECONDS):
                raise
            failure = self._describe(part, error)
        self._switch_off(failure._replace(rank=None))
        return None

    def supervise(self, work: Callable[[], T], fallback: Callable[[], T]) -> T:
        """Do the session's work, or `fallback` if that fails now or has failed before, on any rank."""
        if self.is_on(SUPERVISION):
            try:
                return work()
            except Exception as error:
                if not self._has_ended_supervision(error):
                    raise
        return fallback()

    @property
    def has_untold_failure(self) -> bool:
        """If any rank has one, all are to call `tell` before their next `together`."""
        return bool(self._untold)

    def tell(self) -> None:
        """Switch off on all ranks what has failed on any. This is a collective."""
        mine = self._untold
        self._untold = []
        for failures in self._ranks.gather(mine):
            for failure in failures:
                self._switch_off(PartFailure(*failure))

    def _has_ended_supervision(self, error: Exception) -> bool:
        if self._is_open or error is self.scripts_error:
            return False
        may_be_a_peers = is_loss_of_peer(error) or isinstance(error.__cause__, RuntimeError)
        if may_be_a_peers and (farewell := self._ranks.farewell()) is not None:
            failure = PartFailure(*farewell)
        elif self._is_ours(error):
            failure = self._describe(SUPERVISION, error)
        else:
            return False
        self._ranks.part_ways(list(failure))
        for each in (*self._untold, failure):
            self._switch_off(each)
        return True

    def _switch_off(self, failure: PartFailure) -> None:
        if failure.part in self._off_everywhere:
            return
        self._off_here.add(failure.part)
        self._off_everywhere.add(failure.part)
        try:
            self.report(failure)
        except Exception:  # the fault may be in the very code that records incidents
            _log(failure)

    def _is_ours(self, error: Exception) -> bool:
        if self._is_open or error is self.scripts_error or isinstance(error, GuardError):
            return False
        return device_error(error) is None and not _comes_from_a_signal_handler(error)

    def _describe(self, part: Part, error: Exception) -> PartFailure:
        log.debug("the guard's %s failed", part.name, exc_info=error)
        text = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        rank = self._ranks.rank if self._ranks.size > 1 else None
        return PartFailure(part.name, part.loss, text[:_QUOTED_CHARACTERS], _innermost_own_line(error), rank)


def message_of(failure: PartFailure) -> str:
    place = f" at {failure.source}" if failure.source else ""
    return (
        f"the guard's {failure.part} failed{place} ({failure.error}), and is switched off. "
        f"Training goes on. {failure.loss}."
    )


def _log(failure: PartFailure) -> None:
    log.warning("%s", message_of(failure))


def _innermost_own_line(error: Exception) -> str | None:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return None


def _comes_from_a_signal_handler(error: Exception) -> bool:
    """A script's handler, as for a time limit, raises wherever the thread happens to be."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
