"""How much host memory this process may use: the machine's, or less under a cgroup, as in a pod or Slurm."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class HostMemory(NamedTuple):
    """In bytes. Caches that the kernel can drop count as free."""

    limit: int
    free: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    machine = psutil.virtual_memory()
    found = [HostMemory(machine.total, machine.available), *_cgroup_limits(root)]
    return HostMemory(min(each.limit for each in found), max(0, min(each.free for each in found)))


def _cgroup_limits(root: Path) -> Iterator[HostMemory]:
    """Of this process's group and those above it. A container may see its own group as the topmost."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit_file, in_use = "sys/fs/cgroup", "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            mount, limit_file, in_use = (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                ("total_rss", "total_shmem"),
            )
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # not there, or "max"
                limit = int((folder / limit_file).read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield HostMemory(limit, limit - sum(int(usage.get(name, 0)) for name in in_use))
