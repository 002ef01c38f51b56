"""The ways in which an experiment ends with no result, on all ranks at once."""

from collections.abc import Callable
from typing import TypeVar

from guard.runs.assignment import SIGTERM_SEEN
from guard.system.device_errors import device_error
from guard_agents.comm.barrier import Agreed
from guard_agents.comm.collectives import Collectives
from guard_agents.step.errors import quoted

T = TypeVar("T")


class Inconclusive(Agreed):
    """An experiment could not be made, and all ranks raise this. The text says why."""


class Interrupted(Inconclusive):
    """A rank got SIGTERM, and the grace period is for saving."""

    def __init__(self) -> None:
        super().__init__("a worker was told to end")


def heed_sigterm(ranks: Collectives) -> None:
    """Raises `Interrupted` on all ranks if any has had the signal. Call it between two runs of the step."""
    if ranks.any(SIGTERM_SEEN.is_set()):
        raise Interrupted


def give_up_on(problem: Exception | str | None, ranks: Collectives) -> None:
    """Raises `Inconclusive` on all ranks if any has a problem. A device's own error propagates."""
    if isinstance(problem, Exception):
        if device_error(problem):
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
