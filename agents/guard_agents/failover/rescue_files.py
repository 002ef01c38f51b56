"""The files in which survivors leave the state in the run's folder."""

import contextlib
import zlib
from collections.abc import Sequence
from functools import partial

import torch

from guard.runs import rescue_file
from guard.runs.copies import Label, Moment
from guard.runs.run_folder import STORAGE_SECONDS, RunFolder
from guard.system.deadline import call_with_timeout
from guard_agents.failover.agent_store import SmallCopy
from guard_agents.failover.model_copy import Block
from guard_agents.failover.store import Content, Source

_MID_STEP_SLOTS = ("early 0", "early 1")
"""A file of an earlier release may hold these. They were taken inside a step, and are not resumed from."""
_READ_SECONDS = 1800.0


class RescueWriter:
    """Writes one rank's files. It never writes one twice, since it may be killed at any moment."""

    def __init__(self, folder: RunFolder, rank: int) -> None:
        self._folder = folder
        self._rank = rank
        self._names: set[str] = set()
        self._moments: set[Moment] = set()

    def has_written(self, moment: Moment) -> bool:
        """Return whether this rank has saved its model of that moment."""
        return moment in self._moments

    def write_model(self, label: Label, payload: bytes, block: Block, others: Sequence[SmallCopy]) -> str:
        """Save a model with the small copies that go with it, and return the file's URL."""
        name = rescue_file.file_name(label.moment, self._rank, has_model=True)
        self._write(name, [(label, payload), *others], block.bytes.numpy().data)
        self._moments.add(label.moment)
        return f"{self._folder.url}/{name}"

    def write_small(self, copies: Sequence[SmallCopy]) -> None:
        """Save small copies, for a model that another rank saves."""
        newest = max(copy.label.moment for copy in copies)
        name = rescue_file.file_name(newest, self._rank, has_model=False)
        if name not in self._names:
            self._write(name, copies, memoryview(b""))

    def remove_written(self) -> None:
        """Remove this rank's files, as when the job has gone on after all."""
        if self._names:
            call_with_timeout(self._remove, STORAGE_SECONDS, "the removal")

    def _remove(self) -> None:
        self._moments.clear()
        while self._names:
            self._folder.remove_file(self._names.pop())
        with contextlib.suppress(OSError):  # other ranks may have files there
            self._folder.fs.rmdir(f"{self._folder.path}/rescue")

    def _write(self, name: str, copies: Sequence[tuple[Label, bytes]], block: memoryview) -> None:
        self._names.add(name)
        rescue_file.write(self._folder, name, copies, block)


class RescueFiles(Source):
    """Any start can resume from them, however it is launched."""

    def __init__(self, folder: RunFolder, rank: int) -> None:
        self._files, self._place = folder.fs, f"{folder.path}/rescue"
        self._folder = folder
        self._rank = rank
        self._paths: dict[Label, str] = {}
        self._last_read: tuple[str, dict[Label, Content]] = ("", {})

    def exist(self) -> bool:
        try:
            return bool(
                call_with_timeout(partial(self._files.exists, self._place), STORAGE_SECONDS, "the look")
            )
        except Exception:  # each fsspec backend has errors of its own
            return False

    def labels(self) -> list[Label]:
        call_with_timeout(self._read_headers, STORAGE_SECONDS, "the listing")
        labels = [label for label in self._paths if label.slot not in _MID_STEP_SLOTS]
        return [label for label in labels if label.rank == self._rank or label.has_model]

    def get(self, label: Label) -> Content:
        if self._last_read[0] != (path := self._paths[label]):
            self._last_read = path, call_with_timeout(partial(self._read, path), _READ_SECONDS, "the read")
        return self._last_read[1][label]

    def release(self, run_id: str, *, but_start: str | None = None, but_moment: Moment | None = None) -> None:
        self._last_read = ("", {})
        if self._rank == 0 and but_moment is None:
            remove = partial(self._folder.remove_folder, "rescue")
            call_with_timeout(remove, STORAGE_SECONDS, "the removal")

    def _read_headers(self) -> None:
        for path in self._files.ls(self._place, detail=False):
            with self._files.open(path, "rb") as file:
                copies, _ = rescue_file.read_header(file, self._files.size(path))
            self._paths |= {label: path for label, _ in copies}

    def _read(self, path: str) -> dict[Label, Content]:
        with self._files.open(path, "rb") as file:
            copies, crc = rescue_file.read_header(file, self._files.size(path))
            payloads = {label: file.read(length) for label, length in copies}
            block = bytearray(self._files.size(path) - file.tell())
            file.readinto(block)
        if zlib.crc32(block, zlib.crc32(b"".join(payloads.values()))) != crc:
            raise OSError(f"{path} is damaged, or was cut short")
        tensors = torch.frombuffer(block, dtype=torch.uint8) if block else None
        return {label: (payload, tensors) for label, payload in payloads.items()}
