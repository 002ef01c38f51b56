"""The records of the checkpoint format, which docs/internals/formats.md specifies."""

import hashlib
import re
from typing import Annotated, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from guard.errors import CheckpointError
from guard.records import CheckpointState, Record
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.exchange import CheckpointUnreachable

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
STATE = "state.json"
FROZEN = "frozen"
"""The folder, beside the checkpoints, of the files that they share."""
FROZEN_SUFFIX = ".tensors"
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

    @property
    def is_frozen(self) -> bool:
        return self.file.endswith(FROZEN_SUFFIX)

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
    """A tensor or a shard of one, and where it is stored."""

    id: str
    """Equal on all ranks that hold these bits under this key."""
    key: str
    dtype: str
    shape: Shape
    region: Region
    must_be_finite: bool
    fingerprint: int
    crc: int
    rank: NonNegativeInt
    """The first that held it."""
    extent: Extent


class Share(Record):
    """What one rank wrote."""

    tree: Extent
    """Its structure and its plain values."""
    chunks: tuple[Chunk, ...]

    def extents(self) -> list[Extent]:
        return [self.tree, *(chunk.extent for chunk in self.chunks)]


class Part(Record):
    """The part of a manifest that one node wrote."""

    shares: Annotated[tuple[Share, ...], Field(min_length=1)]


class Header(Versioned):
    """The part of a manifest that a listing needs."""

    step: int
    revision: int
    time: float
    size: int
    final: bool = False
    """The run ended in this state: it finished, halted, or was stopped or preempted."""
    frozen: tuple[str, ...] = ()
    """The shared files that it refers to."""


class Manifest(Header):
    """Commits a checkpoint. Its parts say where each byte belongs."""

    world_size: PositiveInt
    ranks_per_part: PositiveInt
    parts: tuple[Extent, ...]
    stages: tuple[NonNegativeInt, ...]
    """Of the ranks whose models have the same keys, the first. A pipeline has several."""
    dcp_metadata: Extent | None = None
    """For torch's own tools. It is a pickle, so the guard checks its bytes and never loads it."""


class StateRecord(Versioned):
    """The one file of a checkpoint that changes after the commit."""

    state: CheckpointState
    reason: str = ""
    seconds: float = 0.0


R = TypeVar("R", bound=Record)


def write_sealed(folder: Folder, name: str, record: Versioned) -> None:
    content = record.model_dump_json().encode()
    digest = hashlib.sha256(content).hexdigest().encode()
    folder.replace(name, b'{"sha256":"%s","content":%s}\n' % (digest, content))


def read_sealed(folder: Folder, name: str, kind: type[R]) -> R:
    return parsed(name, unsealed(folder, name)[1], kind)


def unsealed(folder: Folder, name: str) -> tuple[int, bytes]:
    """The version and the content."""
    for _ in range(2):  # as for an extent
        seal = _SEAL.fullmatch(folder.read(name))
        if seal is not None and hashlib.sha256(seal[2]).hexdigest().encode() == seal[1]:
            break
    else:
        raise CheckpointError(f"{name} is damaged or truncated: it fails its checksum")
    version = parsed(name, seal[2], Versioned).version
    if version > FORMAT_VERSION:
        raise NewerFormat(f"{name} has format version {version}: upgrade training-guard to read it")
    return version, seal[2]


def parsed(name: str, content: bytes, kind: type[R]) -> R:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(f"{name} is malformed at {problem['loc']}: {problem['msg']}") from None
