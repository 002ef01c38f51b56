"""Under torchrun no process outlives a lost rank for long, so a survivor saves to the run's folder.

A file is a line of JSON with the labels, lengths and a CRC-32, then each payload, then the model's block.
"""

import json
import os
import zlib
from functools import partial
from typing import Any

import torch

from guard.runs.copies import Label, Moment
from guard.runs.run_folder import STORAGE_SECONDS, RunFolder
from guard.system.deadline import call_with_timeout
from guard_agents.failover.model_copy import Block
from guard_agents.failover.store import Content, Source, Store
from guard_agents.torch_internals.distributed import default_store

RESCUE_VERSION = 1
SLOTS = ("own 0", "own 1")
_MID_STEP_SLOTS = ("early 0", "early 1")
"""A file of an earlier release may hold these. They were taken inside a step, and are not resumed from."""
_MOST_RANKS = 256
"""All of them write to one store on every step."""
_READ_SECONDS = 1800.0


class TorchrunStore(Store):
    """Small copies go to the key-value store, which torchrun's agent hosts."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._store = default_store()

    @staticmethod
    def is_available(world_size: int) -> bool:
        return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and 1 < world_size <= _MOST_RANKS

    def hand_over(self, label: Label, payload: bytes) -> None:
        self._store.set(_key(*label.place), json.dumps(label).encode() + b"\n" + payload)

    def volunteer(self, label: Label) -> bool:
        return bool(self._store.add(f"guard/donor/{_name(label)}", 1) == 1)

    def rescue(self, label: Label, payload: bytes, block: Block) -> None:
        moment, copies = label.moment, [(label, payload)]
        for key in (_key(moment.start, rank, slot) for rank in range(moment.world_size) for slot in SLOTS):
            if self._store.check([key]):
                fields, _, content = self._store.get(key).partition(b"\n")
                if (other := Label.from_json(json.loads(fields))).moment == moment:
                    copies.append((other, content))
        small, large = b"".join(content for _, content in copies), block.bytes.numpy().data
        header = {
            "version": RESCUE_VERSION,
            "copies": [[each, len(content)] for each, content in copies],
            "crc": zlib.crc32(large, zlib.crc32(small)),
        }
        with self._folder.create(f"rescue/{_name(label)}") as file:
            for part in (json.dumps(header).encode() + b"\n", small, large):
                file.write(part)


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
                self._paths |= {label: path for label, _ in _header(file)[0]}

    def _read(self, path: str) -> dict[Label, Content]:
        with self._files.open(path, "rb") as file:
            copies, crc = _header(file)
            payloads = {label: file.read(length) for label, length in copies}
            block = bytearray(self._files.size(path) - file.tell())
            file.readinto(block)
        if zlib.crc32(block, zlib.crc32(b"".join(payloads.values()))) != crc:
            raise OSError(f"{path} is damaged, or was cut short")
        tensors = torch.frombuffer(block, dtype=torch.uint8)
        return {label: (payload, tensors) for label, payload in payloads.items()}


def _header(file: Any) -> tuple[list[tuple[Label, int]], int | None]:
    """Empty for a file that was cut short, or is of a later release."""
    try:
        header = json.loads(file.readline())
        copies = header["copies"] if header["version"] == RESCUE_VERSION else []
        return [(Label.from_json(fields), int(length)) for fields, length in copies], header["crc"]
    except (ValueError, LookupError, TypeError):
        return [], None


def _key(start: str, rank: int, slot: str) -> str:
    return f"guard/copies/{start}/{rank}/{slot}"


def _name(label: Label) -> str:
    return f"step-{label.moment.step}-{label.moment.start}-{label.moment.serial}-{label.replica}"
