"""Turns SIGTERM into a flag, so that all ranks can save at the same step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from guard.endings import Preempted
from guard.runs.assignment import SIGTERM_SEEN
from guard_agents.torch_internals.loaders import excusing_terminated_workers


@contextmanager
def deferring_sigterm() -> Iterator[None]:
    """The user's own handler still runs. A signal that came too late to act on takes its usual course.

    A scheduler signals every process of the job, so a loader's workers may be the first to get it.
    """
    users, was_acted_on = signal.getsignal(signal.SIGTERM), False
    can_handle = _on_main_thread() and users not in (None, signal.SIG_IGN)

    def note(number: int, frame: Any) -> None:
        SIGTERM_SEEN.set()
        if callable(users):
            users(number, frame)

    if can_handle:
        signal.signal(signal.SIGTERM, note)
    try:
        with excusing_terminated_workers(SIGTERM_SEEN.set), _heeding_slurms_warning():
            yield
    except Preempted:
        was_acted_on = True
        raise
    finally:
        if can_handle and _on_main_thread() and signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, users)
        is_late = can_handle and SIGTERM_SEEN.is_set() and not was_acted_on
        if can_handle or was_acted_on:
            SIGTERM_SEEN.clear()
        if is_late and not callable(users):
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def _heeding_slurms_warning() -> Iterator[None]:
    """Many sbatch files ask for SIGUSR1 before the time limit. With no handler, it would kill the process."""
    if (
        not ("SLURM_JOB_ID" in os.environ and _on_main_thread())
        or signal.getsignal(signal.SIGUSR1) is not signal.SIG_DFL
    ):
        yield
        return

    def note(number: int, frame: Any) -> None:
        SIGTERM_SEEN.set()

    signal.signal(signal.SIGUSR1, note)
    try:
        yield
    finally:
        if _on_main_thread() and signal.getsignal(signal.SIGUSR1) is note:
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
