"""Measures whole processes that share one core, so that a drift of the machine's speed meets all alike.

It imports no large library, because a child starts with its parent's peak memory.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

Command = Sequence[str | Path]
GUARD = (sys.executable, "-m", "guard")


class Usage(NamedTuple):
    """What a command has used, with the children that it waited for."""

    seconds: float
    """CPU time, of all threads."""
    megabytes: float
    """The peak of its largest process."""
    output: str


def side_by_side(commands: Sequence[Command], folder: Path) -> list[Usage]:
    """Run these commands at once, and return what each used. It exits if one fails."""
    core = {max(os.sched_getaffinity(0))}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    started = []
    for command in commands:
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, core),
        )
        started.append((process, output, errors))
    return [_wait_for(*each) for each in started]


def _wait_for(process: "subprocess.Popen[bytes]", output: IO[str], errors: IO[str]) -> Usage:
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    with output, errors:
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{process.args} ended with {process.returncode}:\n{errors.read()[-3000:]}")
        return Usage(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6, output.read())
