"""What is set up around a stretch of training, and undone however it ends."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from guard.assignment import SIGTERM_SEEN
from guard.errors import Halted, Preempted, RestartRequested
from guard.records import Outcome
from guard_agents.engine.assembly import Agent

_OUTCOMES = {
    Halted: Outcome.HALTED,
    RestartRequested: Outcome.RESTARTING,
    Preempted: Outcome.PREEMPTED,
    GeneratorExit: Outcome.STOPPED,
}


@contextlib.contextmanager
def opened(agent: Agent) -> Iterator[None]:
    """Holds the run, and tells the coordinator how it ended."""
    outcome = Outcome.FAILED
    agent.open()
    agent.is_training = True
    try:
        yield
        outcome = Outcome.STOPPED if agent.upkeep.stopped else Outcome.FINISHED
    except (Halted, RestartRequested, Preempted, GeneratorExit) as end:
        outcome = _OUTCOMES[type(end)]
        raise
    finally:
        agent.close(outcome)


@contextlib.contextmanager
def guarding(agent: Agent) -> Iterator[None]:
    agent.heartbeat.follow_this_thread()
    agent.stepper.attach()
    try:
        with _noting_sigterm():
            yield
    finally:
        agent.stepper.detach()
        if agent.state.cursor is not None:
            agent.state.cursor.close()


@contextlib.contextmanager
def _noting_sigterm() -> Iterator[None]:
    """The user's own handler still runs. A signal that came too late to act on takes its usual course."""
    users = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or users in (None, signal.SIG_IGN):
        yield
        return

    def note(number: int, frame: Any) -> None:
        SIGTERM_SEEN.set()
        if callable(users):
            users(number, frame)

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, users)
        late = SIGTERM_SEEN.is_set()
        SIGTERM_SEEN.clear()
        if late and not callable(users):
            signal.raise_signal(signal.SIGTERM)


def abandon(agent: Agent, pid: int) -> None:
    """Let go of a run that the user no longer holds."""
    if pid != os.getpid() or not agent.is_open:  # a forked loader worker has a copy
        return
    if threading.current_thread() is threading.main_thread():
        agent.close(Outcome.STOPPED)
    else:  # the garbage collector may run on a thread that closing waits for
        threading.Thread(target=agent.close, args=(Outcome.STOPPED,), name="guard-close").start()
