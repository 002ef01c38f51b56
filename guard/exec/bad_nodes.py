"""Under Slurm: tests a failed task's GPUs, and names a bad node for the batch script to requeue without."""

import logging
import os
import signal
import socket
from pathlib import Path

from guard.exec.slurm import Task, tasks_on_this_node
from guard.system.gpu_health import with_gpu_health
from guard.system.gpu_testing import Verdict, run_gpu_test
from guard.text.messages import labelled

log = logging.getLogger("guard")

BAD_NODES_VARIABLE = "GUARD_BAD_NODES"
_ON_PURPOSE = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_NO_FAILURES = {0, 2, *(-number for number in _ON_PURPOSE), *(128 + number for number in _ON_PURPOSE)}
"""With 2, a command refuses its arguments."""


def gpus_of(task: Task) -> list[int]:
    """Return the visible GPUs that this task answers for. The tasks of a node share them out."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if visible in ("", "-1", "NoDevFiles"):  # Slurm has given it none
        return []
    indices = list(range(len(visible.split(","))))
    tasks = tasks_on_this_node() or 1
    return indices[task.local_rank :: tasks] if len(indices) >= tasks else indices


def look_for_a_bad_gpu(task: Task, code: int) -> None:
    """Test the task's GPUs after any failure, since the command's stderr is not read."""
    indices = gpus_of(task)
    if code in _NO_FAILURES or not indices:
        return
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    result = run_gpu_test(os.environ, indices, are_allotted=_are_visible_gpus_allotted())
    if result.verdict is not Verdict.FAILED:
        log.warning("task %d failed on %s, where %s", task.rank, node, result.finding)
        return
    lines = {
        "Evidence": f"{with_gpu_health(result.finding)}.",
        "Action": _name_for_the_batch_script(node),
        "Next": f"Have {node} drained and checked. A new submission needs --exclude={node}.",
    }
    log.warning("%s", labelled(f"Task {task.rank} failed, and {node} has a bad GPU.", lines))


def _are_visible_gpus_allotted() -> bool:
    """A profile or a wrapper may list GPUs that the job has not asked for, on a node that is sound."""
    allotted = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return allotted.isdigit() and len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) <= int(allotted)


def _name_for_the_batch_script(node: str) -> str:
    """Append the node to the file that the batch script reads, and return what was done."""
    path = os.environ.get(BAD_NODES_VARIABLE)
    if not path:
        return f"None, since {BAD_NODES_VARIABLE} is not set. See the sbatch file in the manual."
    try:
        with Path(path).open("a") as file:
            file.write(f"{node}\n")
    except OSError as error:
        return f"None, since {path} cannot be written: {error.strerror}."
    return f"Added {node} to {path}, for the batch script to requeue the job without it."
