"""Memory that the processes of one host map together. It needs Linux, and no room in /dev/shm."""

import mmap
import os
import weakref
from pathlib import Path
from typing import Self

import torch

from guard.records.base import new_id
from guard.system.memory_file import memory_file


def memory_domain() -> str | None:
    """Equal in the processes that can open each other's segments. None where there are no segments."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    except OSError:
        return None


class Segment:
    """Its memory is freed when no process has a tensor in it or its descriptor, however the processes end."""

    def __init__(self, descriptor: int, size: int, address: list[str]) -> None:
        self.descriptor = descriptor
        """Valid only in the process that made the segment, which may send it to another."""
        self.address = address
        """The path at which others can open it while its maker holds it, and its name."""
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)

    @property
    def is_ours(self) -> bool:
        return self.address[0].startswith(f"/proc/{os.getpid()}/")

    @classmethod
    def create(cls, size: int, purpose: str) -> Self:
        name = f"guard-{purpose}-{new_id()}"
        descriptor = memory_file(name)
        try:
            os.ftruncate(descriptor, size)
            segment = cls(descriptor, size, [f"/proc/{os.getpid()}/fd/{descriptor}", name])
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(segment, os.close, descriptor)
        return segment

    @classmethod
    def open(cls, size: int, address: list[str]) -> Self:
        path, name = address
        if name not in str(Path(path).readlink()):
            raise OSError(f"{path} is not {name}")
        with Path(path).open("r+b") as file:
            return cls(file.fileno(), size, address)
