"""Keeps a job that has lost its run from writing to it.

A job that takes a run leaves a numbered file in the run's `owners` folder, and the highest number has the
run. Unlike the lease, these files outlast their jobs and are never rewritten. So a job that thaws learns of
a successor that has long finished, and no late write of its own can hide that successor.
"""

import hashlib
import os
import re
import secrets
import socket
from typing import Any, NamedTuple

from guard.errors import RunTaken

OWNERS_FOLDER = "owners"
_FILE_NAME = re.compile(r"(\d+)-([0-9a-f]+)-(\d+)-([0-9a-f]+)")
_SALT = secrets.token_hex(8)  # containers may share both their host name and their pid


class RunLost(RunTaken):
    """Another job has taken the run."""


class Owner(NamedTuple):
    """One taking of a run. `job` and `process` are digests, with which nobody could speak for them."""

    generation: int
    job: str
    attempt: int
    process: str

    @property
    def file_name(self) -> str:
        return f"{OWNERS_FOLDER}/{self.generation:06d}-{self.job}-{self.attempt}-{self.process}"


class Fence:
    """One process's view of who has a run. The run's folder asks it before every write and removal."""

    def __init__(self, fs: Any, path: str, job: str, attempt: int | None = None) -> None:
        """With no `attempt` it stands for a launcher, which has the run while any of its attempts has."""
        self._fs = fs
        self._path = path
        self._job = _digest(job)
        self._attempt = attempt
        self._process = _digest(f"{socket.gethostname()} {os.getpid()} {_SALT}")
        self._was_owner = False
        self.generation: int | None = None
        """The number under which this process takes the run, once it has begun to."""
        self.loss: RunLost | None = None
        """Set for good once a check has found a successor."""

    def check(self) -> None:
        """Raises `RunLost`. Where the storage does not answer, its own error forbids the write."""
        self.owners()

    def owners(self) -> list[Owner]:
        """Returns those who have taken the run, oldest first. It raises as `check` does."""
        if self.loss is None:
            owners = self._list()
            self._was_owner |= any(owner.job == self._job for owner in owners)
            if not owners or not self._is_successor(owners[-1]):
                return owners
            self.loss = RunLost(
                f"the run {self._path.rpartition('/')[2]!r} was taken over by {self._describe(owners[-1])}, "
                "so this job writes nothing more to it"
            )
        raise RunLost(*self.loss.args)

    def next_owner(self, owners: list[Owner]) -> Owner:
        """Returns the entry with which this process takes the run, or the one by which it has it."""
        me = Owner(0, self._job, self._attempt or 0, self._process)
        if owners:
            me = me._replace(generation=owners[-1].generation)
            if me != owners[-1]:
                me = me._replace(generation=me.generation + 1)
        self.generation = me.generation
        return me

    def _is_successor(self, latest: Owner) -> bool:
        if latest.job == self._job:
            return self._attempt is not None and latest.attempt > self._attempt
        if latest.process == self._process:  # as when a notebook's cell is run again
            return False
        # This job's own file is missing if the storage refused it.
        return self._was_owner or (self.generation is not None and latest.generation >= self.generation)

    def _list(self) -> list[Owner]:
        try:
            paths = self._fs.ls(f"{self._path}/{OWNERS_FOLDER}", detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        owners = []
        for path in paths:
            if parts := _FILE_NAME.fullmatch(path.rpartition("/")[2]):
                owners.append(Owner(int(parts[1]), parts[2], int(parts[3]), parts[4]))
        return sorted(owners)

    def _describe(self, owner: Owner) -> str:
        try:
            content = bytes(self._fs.cat_file(f"{self._path}/{owner.file_name}"))
        except OSError:
            content = b""
        return content[:200].decode(errors="replace") or "another job"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
