"""The fault barrier: an error in the guard's own code costs a part of the guard, and never the job."""

import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

from guard.errors import GuardError
from guard.system.device_errors import device_error, is_loss_of_peer
from guard.text.messages import compose
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.exchange import CheckpointUnreachable

log = logging.getLogger("guard")

P = ParamSpec("P")
T = TypeVar("T")

VARIABLE = "GUARD_BARRIER"
"""Set to `open`, it lets the guard's own errors through, so that a test or a debugger sees them."""
_FAILING_TOGETHER_SECONDS = 5.0
_QUOTED_CHARACTERS = 160
_PARTED = "The ranks have lost touch with each other, so no more checkpoints are written"
_PACKAGES = ("guard", "guard_agents")


class Part(NamedTuple):
    """Something that the guard can do without."""

    name: str
    loss: str
    """What the run has to do without, as a sentence for the user."""
    expected: tuple[type[Exception], ...] = ()
    """Errors that show no bug, such as those of storage. They are always held back."""


SUPERVISION = Part(
    "supervision",
    "Updates with NaN or inf are still skipped. Nothing else is repaired, and commands are ignored",
)
"""All that is in no other part."""


class PartFailure(NamedTuple):
    """An error of the guard's own, as plain data that can be sent to the other ranks."""

    part: str
    loss: str
    error: str
    source: str | None
    """The innermost line of the guard's code."""
    rank: int | None


class Agreed(Exception):
    """The base of exceptions that all ranks raise on purpose, for a caller inside the guard."""


class Barrier:
    """Runs the guard's parts, and switches one off on all ranks when it raises on any.

    It lets three kinds of error through: the guard's deliberate ones, such as `Halted`; those of a device or
    a lost rank; and those of the script.
    """

    def __init__(self, ranks: Collectives) -> None:
        self._ranks = ranks
        self._is_open = _is_open()
        self._off_here: set[str] = set()
        self._off_everywhere: set[str] = set()
        self._untold: list[PartFailure] = []
        self.report: Callable[[PartFailure], None] = _log
        """Hears of each failure once, on every rank."""
        self.scripts_error: object = None
        """What the script's step has just raised. It passes if it is raised again."""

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
            self.hold_back(part, error)
        return None

    def hold_back(self, part: Part, error: Exception) -> None:
        """Switch a part off for an error that it has caught itself, or raise one that is to pass."""
        if isinstance(error, Agreed) or not self._is_ours(part, error):
            raise error
        failure = self._describe(part, error)
        self._off_here.add(part.name)
        if self._ranks.size > 1 and self.is_on(SUPERVISION):
            self._untold.append(failure)
        else:
            self._switch_off(failure)

    def together(self, part: Part, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Do work that all ranks do at the same time. Returns None if the part is off, or fails now.

        If it fails on only some ranks, the others may be waiting inside it. Then the error goes on up to
        `essential`, which sets them free.
        """
        if part.name in self._off_everywhere:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if isinstance(error, Agreed) or not self._is_ours(part, error):
                raise
            if not self._ranks.all_fail(part.name, _FAILING_TOGETHER_SECONDS):
                raise
            failure = self._describe(part, error)
        self._switch_off(failure._replace(rank=None))
        return None

    def essential(self, part: Part, work: Callable[[], T], fallback: Callable[[], T]) -> T:
        """Do work that supervision cannot go on without, or `fallback` if that has failed on any rank.

        Unless all ranks fail alike, the others may be waiting for this one. So the ranks then leave the
        guard's process groups, which makes their own calls end up here too.
        """
        if part.name not in self._off_here:
            try:
                return work()
            except Exception as error:
                if not self._has_ended_supervision(part, error):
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

    def _has_ended_supervision(self, part: Part, error: Exception) -> bool:
        if self._is_open or error is self.scripts_error:
            return False
        ranks = self._ranks
        is_of_a_group = is_loss_of_peer(error) or isinstance(error, CheckpointUnreachable)
        farewell = ranks.farewell() if is_of_a_group and not ranks.have_parted else None
        if farewell is not None:
            failure = PartFailure(*farewell)
            ranks.part_ways(farewell)
        elif self._is_ours(part, error):
            failure = self._describe(part, error)
            if ranks.all_fail(f"{part.name} {failure.source}", _FAILING_TOGETHER_SECONDS):
                failure = failure._replace(rank=None)
            else:
                failure = failure._replace(loss=f"{failure.loss}. {_PARTED}")
                ranks.part_ways(list(failure))
        else:
            return False
        for each in (*self._untold, failure):
            self._switch_off(each)
        self._off_here |= {part.name, SUPERVISION.name}
        self._off_everywhere |= {part.name, SUPERVISION.name}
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

    def _is_ours(self, part: Part, error: Exception) -> bool:
        if isinstance(error, part.expected):
            return True
        if (
            self._is_open
            or error is self.scripts_error
            or isinstance(error, GuardError)
            or device_error(error)
        ):
            return False
        return not _comes_from_the_script(error)

    def _describe(self, part: Part, error: Exception) -> PartFailure:
        log.debug("the guard's %s failed", part.name, exc_info=error)
        text = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        rank = self._ranks.rank if self._ranks.size > 1 else None
        return PartFailure(part.name, part.loss, text[:_QUOTED_CHARACTERS], _innermost_own_line(error), rank)


def is_held_back(error: Exception) -> bool:
    """Whether a front end that has no run yet, and so no `Barrier`, is to step aside for this error."""
    if isinstance(error, GuardError):
        return not device_error(error)
    return not (_is_open() or device_error(error) or _comes_from_the_script(error))


def _is_open() -> bool:
    return os.environ.get(VARIABLE) == "open"


def message_of(failure: PartFailure) -> str:
    place = f" at {failure.source}" if failure.source else ""
    return compose(
        f"the guard's {failure.part} failed{place} ({failure.error}), and is switched off",
        action=["training goes on", failure.loss],
        advice="restart the job if you need that part. If it fails again, report a bug in the guard",
    )


def _log(failure: PartFailure) -> None:
    log.warning("%s", message_of(failure))


def call_script(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call the script's own code, such as its loader. What that raises passes the barrier."""
    return function(*args, **kwargs)


class ScriptsIterator:
    """Iterates something of the script's through `call_script`."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.inner: Iterator[Any] = call_script(iter, items)

    def __iter__(self) -> "ScriptsIterator":
        return self

    def __next__(self) -> Any:
        return call_script(next, self.inner)


def comes_from_a_signal_handler(error: Exception) -> bool:
    """Tell whether a handler, as for a time limit, has raised it, wherever the thread happened to be."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _comes_from_the_script(error: Exception) -> bool:
    if comes_from_a_signal_handler(error):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(filter(_is_the_guards, reversed(frames))).f_code is call_script.__code__


def _innermost_own_line(error: Exception) -> str | None:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_the_guards(frame):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return None


def _is_the_guards(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES
