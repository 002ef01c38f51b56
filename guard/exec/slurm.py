"""Reads Slurm's variables, and works out whether the tasks of an `srun` are the ranks of one job."""

import hashlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from guard.exec.roll_call import roll_call

log = logging.getLogger("guard")

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here on, ids stand for the batch script, an interactive shell and the like."""
_PORTS = range(20000, 32000, 2)
"""Above Lightning's, and below those that Linux hands out. The port after each is for the process group."""
_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "deepspeed",
    "fabric",
}
_READS_ITS_TASK = re.compile(rb"^[^#\n]*SLURM_(PROCID|LOCALID)", re.M)
_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])*")


@dataclass(frozen=True)
class Task:
    """This process's task, in a step that `srun` started."""

    job: str
    step: int
    rank: int
    count: int
    local_rank: int
    nodes: int
    first_node: str
    is_this_process: bool
    """And not a shell or launcher above it, which may start any number of others."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self | None:
        """None in a batch script, which has SLURM_NTASKS and SLURM_PROCID too, and under `srun --pty`.

        Also in a worker of Ray's, which inherits the variables of the task that started its node.
        """
        if "SLURM_PTY_PORT" in environment or "RAY_RAYLET_PID" in environment:
            return None
        try:
            task = cls(
                job=environment["SLURM_JOB_ID"],
                step=int(environment["SLURM_STEP_ID"]),
                rank=int(environment["SLURM_PROCID"]),
                count=int(environment["SLURM_STEP_NUM_TASKS"]),
                local_rank=int(environment["SLURM_LOCALID"]),
                nodes=int(environment["SLURM_STEP_NUM_NODES"]),
                first_node=first_host(environment["SLURM_STEP_NODELIST"]),
                is_this_process=environment.get("SLURM_TASK_PID") == str(os.getpid()),
            )
        except (KeyError, ValueError):
            return None
        return task if 0 <= task.step < _FIRST_SPECIAL_STEP else None

    @property
    def address(self) -> str:
        """Of task 0."""
        return "127.0.0.1" if self.nodes == 1 else os.environ.get("MASTER_ADDR") or self.first_node

    @property
    def port(self) -> int:
        return _PORTS[int(_digest(self.job, self.step), 16) % len(_PORTS)]

    def run_name(self, command: Sequence[str]) -> str | None:
        """One that this task comes upon again after a requeue, and nothing else ever does."""
        if not self.is_this_process:
            return None
        return f"slurm-{self.job}-{self.step}-{_digest(os.environ.get('SLURM_CLUSTER_NAME'), *command)[:6]}"


class Placement(NamedTuple):
    """What a task is to the others."""

    variables: dict[str, str]
    """To be added to the environment, as torchrun would. Empty unless the tasks are ranks."""
    shares_run: bool


def place(task: Task, command: Sequence[str], run: object, seconds: float) -> Placement:
    """Every task calls this. It waits up to `seconds` for the others, to compare `command` and `run`."""
    size = os.environ.get("WORLD_SIZE")
    if task.count == 1 or size == "1":
        return Placement({}, shares_run=False)
    key, answers = _digest(task.job, task.step), [_digest(*command), _digest(run)]
    alike = roll_call(task.address, task.port, key, task.rank, task.count, answers, seconds)
    same_command, same_run = alike or (False, False)
    if "RANK" in os.environ or size not in (None, str(task.count)) or _is_launcher(command):
        return Placement({}, same_run)
    if size is not None:
        return Placement(_variables(task), same_run)
    if alike is None:
        reason = f"not all of them met at {task.address}:{task.port} within {seconds:g} s"
    elif not (same_command and same_run):
        reason = "their command lines differ"
    elif script := next(filter(_reads_its_task, command), None):
        reason = f"{script} reads Slurm's variables itself"
    else:
        return Placement(_variables(task), same_run)
    if task.rank == 0 or alike is None:
        log.warning(
            "the %d tasks get no ranks from the guard, since %s. If they are one job, export "
            "WORLD_SIZE=$SLURM_NTASKS; if each trains alone, WORLD_SIZE=1",
            task.count,
            reason,
        )
    return Placement({}, same_run)


def first_host(nodes: str) -> str:
    """Of a list such as `rack[2-3]-gpu[08-11,15],login`."""
    first = _FIRST_HOST.match(nodes)
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", first[0] if first else nodes)


def _variables(task: Task) -> dict[str, str]:
    values = {"RANK": task.rank, "WORLD_SIZE": task.count, "LOCAL_RANK": task.local_rank}
    defaults = {"MASTER_ADDR": task.address, "MASTER_PORT": task.port + 1}
    if local_size := tasks_on_this_node():
        defaults["LOCAL_WORLD_SIZE"] = local_size
    return {name: str(value) for name, value in values.items()} | {
        name: os.environ.get(name, str(value)) for name, value in defaults.items()
    }


def tasks_on_this_node() -> int | None:
    """Return how many tasks of the step this node has, from a list such as `8(x3),4`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in groups for _ in range(int(times or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else None


def _is_launcher(command: Sequence[str]) -> bool:
    """It gives ranks to workers of its own. What follows the script is the script's."""
    for word in command:
        if word.endswith(".py"):
            break
        if Path(word).name in _LAUNCHERS:
            return True
    return False


def _reads_its_task(word: str) -> bool:
    """Such a script forms its own group, or picks its own share of a sweep."""
    try:
        is_script = word.endswith((".py", ".sh"))
        return bool(_READS_ITS_TASK.search(Path(word).read_bytes() if is_script else os.fsencode(word)))
    except OSError:
        return False


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
