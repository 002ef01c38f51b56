"""Finds tensors in a manifest. A rank that wants its own reads only the parts that list them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import NonNegativeInt

from guard.errors import CheckpointError
from guard.records import Record
from guard_agents.checkpoints.files import CheckpointFiles
from guard_agents.checkpoints.format_1 import Manifest1, chunk_id
from guard_agents.checkpoints.manifest import (
    MANIFEST,
    Chunk,
    Manifest,
    Part,
    Region,
    Shape,
    Share,
    parsed,
    unsealed,
)


class Reference(Record):
    """How a rank's tree names one of its tensors."""

    key: str
    region: Region | None
    """None unless it is a shard."""
    id: str = ""
    part: NonNegativeInt = 0


@dataclass(eq=False)
class StoredTensor:
    """A whole tensor, as the chunks of all ranks make it up."""

    name: str
    """Its key; with `@RANK` if an earlier rank held another value."""
    dtype: str
    shape: Shape
    must_be_finite: bool
    by_region: dict[Region, Chunk] = field(default_factory=dict)
    filled: int = 0
    """The number of elements in its chunks."""

    @property
    def chunks(self) -> list[Chunk]:
        return list(self.by_region.values())

    def accepts(self, chunk: Chunk) -> bool:
        """Whether the chunk fills a gap. An empty shard fits anywhere."""
        if (chunk.dtype, chunk.shape) != (self.dtype, self.shape):
            return False
        size = math.prod(chunk.region.shape)
        return size == 0 or (
            chunk.region not in self.by_region and self.filled + size <= math.prod(self.shape)
        )


def whole_tensors(chunks: Iterable[Chunk]) -> dict[str, StoredTensor]:
    """For each chunk's id, the tensor that it belongs to."""
    owners: dict[str, StoredTensor] = {}
    values: dict[str, list[StoredTensor]] = {}
    for chunk in sorted(chunks, key=lambda chunk: chunk.rank):
        if chunk.id in owners:
            continue
        known = values.setdefault(chunk.key, [])
        rivals = known[:1] if chunk.region.shape == chunk.shape else known  # each rank may have its own
        tensor = next((each for each in rivals if each.accepts(chunk)), None)
        if tensor is None:
            name = f"{chunk.key}@{chunk.rank}" if known else chunk.key
            known.append(tensor := StoredTensor(name, chunk.dtype, chunk.shape, chunk.must_be_finite))
        tensor.by_region[chunk.region] = chunk
        tensor.filled += math.prod(chunk.region.shape)
        owners[chunk.id] = tensor
    return owners


class Index:
    """A checkpoint's manifest, of any version, whose parts are read when they are first needed."""

    def __init__(self, files: CheckpointFiles) -> None:
        self._files = files
        self._parts: dict[int, Part] = {}
        self._chunks: dict[str, Chunk] = {}
        version, content = unsealed(files.folder, MANIFEST)
        if version == 1:
            self.manifest, part = parsed(MANIFEST, content, Manifest1).upgraded()
            self._add(0, part)
        else:
            self.manifest = parsed(MANIFEST, content, Manifest)

    def share(self, rank: int) -> Share:
        number, place = divmod(rank, self.manifest.ranks_per_part)
        shares = self._part(number).shares
        if place >= len(shares):
            raise CheckpointError(f"{MANIFEST} is malformed: it lacks rank {rank}")
        return shares[place]

    def shares(self, rank: int = 0, world_size: int = 1) -> Iterator[Share]:
        """Those that fall to one of `world_size` readers."""
        return map(self.share, range(rank, self.manifest.world_size, world_size))

    def chunk(self, reference: Reference) -> Chunk:
        """What the rank itself held."""
        self._part(reference.part)
        found = self._chunks.get(reference.id or chunk_id(reference.key, reference.region))
        return found or self._chunks[reference.key]

    def whole(self, chunk: Chunk) -> StoredTensor:
        """This reads all parts."""
        return self._owners[chunk.id]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {tensor.name: tensor for tensor in self._owners.values()}

    @cached_property
    def _owners(self) -> dict[str, StoredTensor]:
        return whole_tensors(chunk for share in self.shares() for chunk in share.chunks)

    def _part(self, number: int) -> Part:
        if number not in self._parts:
            if number >= len(self.manifest.parts):
                raise CheckpointError(f"{MANIFEST} is malformed: it lacks part {number}")
            extent = self.manifest.parts[number]
            self._add(number, parsed(extent.file, self._files.read(extent), Part))
        return self._parts[number]

    def _add(self, number: int, part: Part) -> None:
        self._parts[number] = part
        for share in part.shares:
            self._files.expect(share.extents())
            self._chunks.update((chunk.id, chunk) for chunk in share.chunks)
