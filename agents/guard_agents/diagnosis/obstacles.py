"""The ways in which an experiment ends with no result, on all ranks at once."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from guard.runs.assignment import SIGTERM_SEEN
from guard.system.device_errors import device_error
from guard_agents.comm.barrier import Agreed, comes_from_a_signal_handler
from guard_agents.comm.collectives import Collectives
from guard_agents.step.errors import quoted

T = TypeVar("T")

_NOTICES = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Not those of timers, which a step may use itself."""
_held_signals: list[int] = []


class Inconclusive(Agreed):
    """An experiment could not be made, and all ranks raise this. The text says why."""


class Interrupted(Inconclusive):
    """A rank got SIGTERM, and the grace period is for saving."""

    def __init__(self) -> None:
        super().__init__("a worker got SIGTERM")


@contextmanager
def holding_signals() -> Iterator[None]:
    """Put off the script's signal handlers to the end of the block, since they may save the model.

    Meanwhile `heed_sigterm` takes each such signal for a SIGTERM, so that the handler is not kept waiting.
    """

    def hold(number: int, frame: object) -> None:
        _held_signals.append(number)

    handlers = {}
    for number in _NOTICES if threading.current_thread() is threading.main_thread() else ():
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handlers[int(number)] = handler
            signal.signal(number, hold)
    try:
        yield
    finally:
        for installed, handler in handlers.items():
            signal.signal(installed, handler)
        arrived = [held for held in _held_signals if held in handlers]
        _held_signals[:] = [held for held in _held_signals if held not in handlers]
        for held in arrived:
            handlers[held](held, sys._getframe())


def heed_sigterm(ranks: Collectives) -> None:
    """Raises `Interrupted` on all ranks if any has had the signal. Call it between two runs of the step."""
    if ranks.any(SIGTERM_SEEN.is_set() or bool(_held_signals)):
        raise Interrupted


def give_up_on(problem: Exception | str | None, ranks: Collectives) -> None:
    """Raises `Inconclusive` on all ranks if any has a problem.

    The error of a device, or of a signal handler of the script's, propagates.
    """
    if isinstance(problem, Exception):
        if device_error(problem) or comes_from_a_signal_handler(problem):
            raise problem
        problem = quoted(problem)
    if ranks.any(problem is not None):
        raise Inconclusive(next(filter(None, ranks.gather(problem))))


def attempt(work: Callable[[], T], ranks: Collectives) -> T:
    """If `work` raises on any rank, as for want of memory, the experiment is inconclusive on all."""
    try:
        result = work()
    except Inconclusive:  # the ranks have agreed on that inside
        raise
    except Exception as error:
        give_up_on(error, ranks)
    give_up_on(None, ranks)
    return result
