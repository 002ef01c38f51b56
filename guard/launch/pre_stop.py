"""Ends a KubeRay pod in good order. As its preStop hook, it has all ranks save first.

Usage: python -m guard.launch.pre_stop

Kubernetes signals only a container's first process, which is `ray start` or the shell that runs it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import PurePath

import psutil

from guard.runs.assignment import ASSIGNMENT_VARIABLE

_POD_VARIABLE = "RAY_CLOUD_INSTANCE_ID"
"""KubeRay sets it to the pod's name. It tells this pod's Ray from any other that the hook can see."""
_REPLACEABLE_VARIABLE = "GUARD_POD_IS_REPLACEABLE"
"""The chart sets it on the worker pods, which KubeRay replaces once their container has ended."""


def save_before_stop(pod: str) -> None:
    """Return once this pod's part of the job has ended. The pod's grace period bounds the wait."""
    nodes = _ray_nodes_of(pod)
    processes = [process for node in nodes for process in node.children(recursive=True)]
    launchers = _select(processes, lambda each: _runs(each, "guard", "run"))
    ranks = _select(processes, lambda each: ASSIGNMENT_VARIABLE in each.environ())
    # On SIGTERM the launcher has the ranks save, and exits. `ray start` drains its node, and the launcher
    # then has them save and go elsewhere. A rank that was signalled itself would be restarted in this pod.
    for process in launchers or nodes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    while _select(launchers or ranks, _is_alive):
        time.sleep(0.2)


def end_replaceable_pod() -> bool:
    """Have this pod's `ray start` drain its node and exit. Return False if the chart has not allowed it."""
    pod = os.environ.get(_POD_VARIABLE)
    if not pod or os.environ.get(_REPLACEABLE_VARIABLE) != "1":
        return False
    nodes = _ray_nodes_of(pod)
    for process in nodes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    return bool(nodes)


def _ray_nodes_of(pod: str) -> list[psutil.Process]:
    return _select(
        psutil.process_iter(),
        lambda process: _runs(process, "ray", "start") and process.environ().get(_POD_VARIABLE) == pod,
    )


def _select(
    processes: Iterable[psutil.Process], condition: Callable[[psutil.Process], bool]
) -> list[psutil.Process]:
    selected = []
    for process in processes:
        with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
            if condition(process):
                selected.append(process)
    return selected


def _runs(process: psutil.Process, program: str, command: str) -> bool:
    return any((PurePath(a).name, b) == (program, command) for a, b in pairwise(process.cmdline()))


def _is_alive(process: psutil.Process) -> bool:
    """Count a zombie as dead: a container has no init that would reap an orphan."""
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


if __name__ == "__main__":
    if not os.environ.get(_POD_VARIABLE):
        sys.exit(f"{_POD_VARIABLE} is not set: this is not a pod of KubeRay's")
    save_before_stop(os.environ[_POD_VARIABLE])
