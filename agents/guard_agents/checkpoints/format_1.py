"""Gives a checkpoint of format 1, whose manifest lists every tensor, as one of today's with a single part."""

from typing import Annotated

from pydantic import Field

from guard.records import Record
from guard_agents.checkpoints.manifest import Chunk, Extent, Header, Manifest, Part, Region, Shape, Share


class _Chunk(Record):
    region: Region
    extent: Extent
    fingerprint: int


class _Tensor(Record):
    dtype: str
    shape: Shape
    must_be_finite: bool
    chunks: tuple[_Chunk, ...]


class Manifest1(Header):
    tensors: dict[str, _Tensor]
    trees: Annotated[tuple[Extent, ...], Field(min_length=1)]
    dcp_metadata: Extent

    def upgraded(self) -> tuple[Manifest, Part]:
        ranks = range(len(self.trees))
        writers = {f"__{rank}_0.distcp": rank for rank in ranks}
        written: list[list[Chunk]] = [[] for _ in ranks]
        for key, tensor in self.tensors.items():
            described = tensor.model_dump(exclude={"chunks"})
            for chunk in tensor.chunks:
                region = None if chunk.region == Region.whole(tensor.shape) else chunk.region
                written[writers.get(chunk.extent.file, 0)].append(
                    Chunk(id=chunk_id(key, region), key=key, crc=0, rank=0, **described, **dict(chunk))
                )
        manifest = Manifest(
            **self.model_dump(exclude={"tensors", "trees"}),
            world_size=len(ranks),
            ranks_per_part=len(ranks),
            parts=(),
            stages=tuple(ranks),
        )
        shares = (Share(tree=tree, chunks=tuple(written[rank])) for rank, tree in enumerate(self.trees))
        return manifest, Part(shares=tuple(shares))


def chunk_id(key: str, region: Region | None) -> str:
    """Format 1 has no ids: its keys tell the ranks' values apart."""
    return key if region is None else f"{key} {region.offset} {region.shape}"
