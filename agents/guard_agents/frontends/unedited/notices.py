"""What an unedited script's user is told. It goes to stderr, whatever the script does with `logging`."""

import contextlib
import logging
import os
import sys
from pathlib import Path

from guard.runs.assignment import Assignment
from guard.text.terminal import StderrHandler

log = logging.getLogger("guard")

_latest_terms = ""


def log_to_stderr() -> None:
    if not any(isinstance(handler, StderrHandler) for handler in log.handlers):
        log.addHandler(StderrHandler())
        log.setLevel(logging.WARNING)
        log.propagate = False
    log.disabled = False  # as `dictConfig` leaves the loggers that it does not know


def say(text: str) -> None:
    """Once for the job, and it counts as the word on whether the command was guarded."""
    log_to_stderr()
    note_training()
    distributed = sys.modules["torch"].distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank()):
        log.warning("%s", text)


def announce(start_message: str) -> None:
    """Say that a training is guarded. A script may have hundreds, so the same terms are not repeated."""
    global _latest_terms
    headline, _, terms = start_message.partition("\n")
    say(headline if terms == _latest_terms else start_message)
    _latest_terms = terms


def note_training() -> None:
    """Tell the launcher that this command has trained."""
    if (assignment := Assignment.from_environment()) and assignment.scratch:
        with contextlib.suppress(OSError):
            Path(assignment.scratch, f"trained-{os.getpid()}").touch()


def leave_unguarded(what: str, reason: BaseException | str) -> None:
    why = reason if isinstance(reason, str) or "guard" in type(reason).__module__ else repr(reason)
    say(f"{what} goes on unguarded: {why}")
