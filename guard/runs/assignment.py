"""What the launcher tells its workers, through their environment."""

import os
import threading
from typing import Any, Self

from guard.records import Record

ADDRESS_VARIABLE = "GUARD_ADDRESS"
ASSIGNMENT_VARIABLE = "GUARD_ASSIGNMENT"

SIGTERM_SEEN = threading.Event()
"""Set by whoever handles the signal in this process. All ranks then save at their next step."""


class ReproOrder(Record):
    """The failed step that `guard repro` has a script run again."""

    dir: str
    name: str
    stem: str
    """Of its files in that run's folder."""
    pdb: bool = False
    exit_file: str
    """Where the workers leave the exit code, which torchrun and its like would not pass on."""


class Assignment(Record):
    """One worker's share of a launch: the run, the attempt, and where the worker is."""

    name: str | None = None
    """Wins over the script's name."""
    default_name: str
    """For a script that names no run, so that restarted workers find the same one."""
    dir: str | None = None
    """Wins over the script's folder."""
    config: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Merged over the script's keys."""
    job: str
    attempt: int = 0
    host: str | None = None
    """The launcher's name for this node, since several nodes may share a hostname."""
    gpus: float | None = None
    """How many GPUs this worker was given. None where the launcher does not hand them out."""
    device_index: int | None = None
    """The first of them, among the node's visible devices."""
    service: str | None = None
    """The local socket of the launcher's service on this node, which holds copies of the state."""
    supervised: bool = True
    """The launcher restarts workers that die or hang."""
    scratch: str | None = None
    """A folder in which the job's processes count their runs, and note that they have trained."""
    repro: ReproOrder | None = None
    task: int | None = None
    """Under Slurm. Where the tasks train apart, each but task 0 adds its number to the launcher's name."""
    has_slurm_ranks: bool = False
    """The launcher set RANK and its kin from Slurm's variables. The script may have no use for them."""

    @classmethod
    def from_environment(cls) -> Self | None:
        text = os.environ.get(ASSIGNMENT_VARIABLE)
        return cls.model_validate_json(text) if text else None
