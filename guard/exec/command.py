"""Runs a command as if the guard were not between it and its caller."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from guard.errors import UsageError
from guard.exec.bad_nodes import gpus_of, look_for_a_bad_gpu
from guard.exec.bootstrapping import with_bootstrap
from guard.exec.scratch import NOTHING_GUARDED, scratch_folder
from guard.exec.slurm import Task, place
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard.system.gpu_health import watch_gpus

log = logging.getLogger("guard")

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1
_ROLL_CALL_SECONDS = 60.0
_TERMINATED = (
    "SIGTERM has ended the command. A loop with no edits can resume only from the script's own last "
    "checkpoint: `guard.watch` would have saved on this signal"
)


def run_guarded(command: Sequence[str], assignment: Assignment) -> NoReturn:
    """Ends this process as the command ended."""
    environment = with_bootstrap(os.environ)
    if task := Task.from_environment():
        assignment, ranks = _as_task(task, command, assignment)
        environment |= ranks
        if gpus_of(task):
            watch_gpus()
    with scratch_folder(assignment) as scratch:
        assignment = assignment.replace(supervised=False, scratch=str(scratch))
        code = _run(command, environment | {ASSIGNMENT_VARIABLE: assignment.model_dump_json()})
        if code == 0 and not any(scratch.iterdir()):
            log.warning(NOTHING_GUARDED)
        if code == -signal.SIGTERM and any(scratch.iterdir()):
            log.warning(_TERMINATED)
    if task:
        look_for_a_bad_gpu(task, code)
    if code < 0:
        if -code not in (signal.SIGKILL, signal.SIGSTOP):
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def _as_task(task: Task, command: Sequence[str], assignment: Assignment) -> tuple[Assignment, dict[str, str]]:
    ranks, shares_run = place(task, command, (assignment.name, assignment.dir), _ROLL_CALL_SECONDS)
    assignment = assignment.replace(
        default_name=task.run_name(command) or assignment.default_name,
        task=task.rank if shares_run or assignment.name is None else 0,
        has_slurm_ranks=bool(ranks),
    )
    return assignment, ranks


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _FROM_THE_KEYBOARD and _has_the_terminal()):  # which has sent it to the child too
            child.send_signal(number)

    # The handlers come first, because the command may be running before `Popen` returns.
    for number in _FORWARDED:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, forward)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_die_with_parent)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    for held in early:
        child.send_signal(held)
    return child.wait()


def _die_with_parent() -> None:
    """SIGKILL cannot be forwarded."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _has_the_terminal() -> bool:
    try:
        with open("/dev/tty") as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
