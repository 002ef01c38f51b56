"""The records of the checkpoint format, which docs/checkpoints.md specifies."""

import hashlib
import re
from collections.abc import Iterator
from typing import Annotated, TypeVar

from pydantic import Field, NonNegativeInt, ValidationError

from guard.errors import CheckpointError
from guard.records import CheckpointState, Record
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.exchange import CheckpointUnreachable

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"
_SEAL = re.compile(rb'\{"sha256":"([0-9a-f]{64})","content":(.*)\}\n', re.DOTALL)

Shape = tuple[NonNegativeInt, ...]


class NewerFormat(CheckpointError):
    """A later release wrote it."""


class Versioned(Record):
    version: int = FORMAT_VERSION


class Extent(Record):
    """A run of bytes in one file. Each byte of a checkpoint's files is in exactly one."""

    file: Annotated[str, Field(pattern=r"^\.?\w[\w.-]*$")]
    start: NonNegativeInt
    length: NonNegativeInt
    sha256: str

    def read(self, folder: Folder) -> bytes:
        for _ in range(2):  # bytes that went wrong on the way say nothing against the file
            content = folder.read_range(self.file, self.start, self.length)
            if hashlib.sha256(content).hexdigest() == self.sha256:
                return content
        end = self.start + self.length
        if len(content) < self.length and folder.size(self.file) >= end:
            raise CheckpointUnreachable(f"a read of {folder / self.file} ended early")
        raise CheckpointError(f"{self.file} is damaged: bytes {self.start} to {end} fail their checksum")


class Region(Record):
    """A box inside a tensor."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls(offset=(0,) * len(shape), shape=shape)


class Chunk(Record):
    """A region of a tensor, and where it is stored."""

    region: Region
    extent: Extent
    fingerprint: int


class StoredTensor(Record):
    dtype: str
    shape: Shape
    must_be_finite: bool
    chunks: tuple[Chunk, ...]


class Header(Versioned):
    """The part of a manifest that a listing needs."""

    step: int
    revision: int
    time: float
    size: int
    final: bool = False
    """The run ended in this state: it finished, halted, or was stopped or preempted."""


class Manifest(Header):
    """Commits a checkpoint, and says where each of its bytes belongs."""

    tensors: dict[str, StoredTensor]
    trees: Annotated[tuple[Extent, ...], Field(min_length=1)]
    """The structure and the plain values of each rank."""
    dcp_metadata: Extent
    """For torch's own tools. It is a pickle, so the guard checks its bytes and never loads it."""

    def extents(self) -> Iterator[Extent]:
        yield from self.trees
        yield self.dcp_metadata
        for tensor in self.tensors.values():
            yield from (chunk.extent for chunk in tensor.chunks)

    def file_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for extent in self.extents():
            sizes[extent.file] = max(sizes.get(extent.file, 0), extent.start + extent.length)
        return sizes


class StateRecord(Versioned):
    """The one file of a checkpoint that changes after the commit."""

    state: CheckpointState
    reason: str = ""
    seconds: float = 0.0


R = TypeVar("R", bound=Versioned)


def write_sealed(folder: Folder, name: str, record: Versioned) -> None:
    content = record.model_dump_json().encode()
    digest = hashlib.sha256(content).hexdigest().encode()
    folder.replace(name, b'{"sha256":"%s","content":%s}\n' % (digest, content))


def read_sealed(folder: Folder, name: str, kind: type[R]) -> R:
    for _ in range(2):  # as for an extent
        seal = _SEAL.fullmatch(folder.read(name))
        if seal is not None and hashlib.sha256(seal[2]).hexdigest().encode() == seal[1]:
            break
    else:
        raise CheckpointError(f"{name} is damaged or truncated: it fails its checksum")
    try:
        version = Versioned.model_validate_json(seal[2]).version
        if version > FORMAT_VERSION:
            raise NewerFormat(f"{name} has format version {version}: upgrade training-guard to read it")
        return kind.model_validate_json(seal[2])
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(f"{name} is malformed at {problem['loc']}: {problem['msg']}") from None
