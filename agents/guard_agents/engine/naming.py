"""Which run a call of the guard is, given what the script and its launcher say."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

from guard.exec.slurm import Task
from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder, new_run_name
from guard_agents.comm.collectives import Collectives

_unnamed_runs: dict[str, int] = {}


def run_folder(
    name: str | None, dir: str | os.PathLike[str] | None, assignment: Assignment | None, ranks: Collectives
) -> RunFolder:
    if assignment is not None:
        name, dir = assignment.name or name, assignment.dir or dir
    if name is None:
        name = ranks.gather(_next_name(assignment) if ranks.rank == 0 else None)[0]
    elif assignment is not None and assignment.name is not None and assignment.task is not None:
        name = ranks.gather(name + _suffix(assignment.task))[0]
    return RunFolder(dir, name)


def _suffix(task: int | None) -> str:
    """A group whose rank 0 is not in Slurm's task 0 trains apart from that task."""
    return f"-rank{task}" if task else ""


def _next_name(assignment: Assignment | None) -> str:
    """Each such run is new, yet a restarted worker must come upon the same names."""
    if assignment is None:
        task = Task.from_environment()
        if task is None or (name := task.run_name(sys.argv)) is None:
            return new_run_name()
        count = _unnamed_runs[name] = _unnamed_runs.get(name, 0) + 1
        return name + _suffix(task.rank) + (f"-{count}" if count > 1 else "")
    start = f"{assignment.job}-{assignment.attempt}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    count = _unnamed_runs[start] = _next_number(assignment.scratch, start) or _unnamed_runs.get(start, 0) + 1
    return assignment.default_name + _suffix(assignment.task) + (f"-{count}" if count > 1 else "")


def _next_number(scratch: str | None, start: str) -> int | None:
    """Over all the processes of a command, such as the trainings of a sweep. None without the folder."""
    if scratch is None:
        return None
    for number in itertools.count(1):
        try:
            with contextlib.suppress(FileExistsError):
                Path(scratch, f"run-{start}-{number}").touch(exist_ok=False)
                return number
        except OSError:
            break
    return None
