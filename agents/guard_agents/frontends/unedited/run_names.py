"""Keeps the run's name for a script's own `guard.watch`, when the script has trained without it before."""

import torch.distributed as dist

from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder
from guard_agents.comm.meetings import meet
from guard_agents.frontends.unedited import notices

_PLAIN = "{}-plain"
_MEETING_SECONDS = 120.0


def first_name(assignment: Assignment) -> str:
    """Return the name of the script's first training. The later ones are numbered after it."""
    if assignment.name is None:
        return assignment.default_name
    plain = RunFolder(assignment.dir, _PLAIN.format(assignment.name))
    return plain.name if plain.fs.exists(plain.path) else assignment.name


def make_way(assignment: Assignment, name: str) -> None:
    """Rename the closed run `name`, or the script's own guard would resume from another training.

    Every rank calls this. On a later start, the new folder shows that the name is reserved.
    """
    is_distributed = dist.is_available() and dist.is_initialized()
    if is_distributed:
        meet("guard/closed", dist.get_world_size(), _MEETING_SECONDS)
    taken = RunFolder(assignment.dir, name)
    if not (is_distributed and dist.get_rank()) and taken.fs.exists(taken.path):
        plain = RunFolder(assignment.dir, _PLAIN.format(name))
        taken.fs.mv(taken.path, plain.path, recursive=True)
        notices.say(f"the script calls the guard itself, so its earlier training is now the run {plain.name}")
