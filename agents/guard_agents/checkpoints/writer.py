"""Writes one checkpoint on all ranks, commits it, and reads it back."""

import json
import time
from collections.abc import Collection
from typing import Any

from guard.errors import CheckpointError
from guard_agents.checkpoints import dcp_files
from guard_agents.checkpoints.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Chunk,
    Extent,
    Manifest,
    StoredTensor,
    write_sealed,
)
from guard_agents.checkpoints.reader import CheckpointReader, only_proven_damage
from guard_agents.checkpoints.storage import Folder
from guard_agents.checkpoints.write_plan import FlatState, TensorInfo, WritePlan
from guard_agents.comm.exchange import CheckpointUnreachable


class CheckpointWriter:
    """One rank's part in a save. The store calls the stages in order, and exchanges what they return."""

    def __init__(self, folder: Folder, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._world_size = folder, rank, world_size
        self._plan: WritePlan
        self._flat_state: FlatState

    @property
    def left_out(self) -> dict[str, str]:
        return self._flat_state.left_out

    def flatten(self, tree: Any, may_be_non_finite: Collection[str]) -> list[Any]:
        self._flat_state = FlatState(tree, may_be_non_finite, compared=self._world_size > 1)
        return [info.model_dump() for info in self._flat_state.infos]

    def write_share(self, infos: list[Any]) -> list[Any]:
        """Returns the extent of this rank's tree, then those of the pieces that it wrote."""
        plan = self._plan = WritePlan([[TensorInfo.model_validate(each) for each in held] for held in infos])
        rank, flat_state = self._rank, self._flat_state
        references = [
            {"key": key, "region": info.region.model_dump() if info.sharded else None}
            for key, info in zip(plan.stored_keys[rank], flat_state.infos, strict=True)
        ]
        document = {"version": FORMAT_VERSION, "tensors": references, "tree": flat_state.structure}
        content = json.dumps(document, separators=(",", ":")).encode()
        extents = [dcp_files.write_bytes(self._folder, f"rank-{rank}.json", content)]
        if mine := [flat_state.tensors[p.holders[rank]] for _, p in plan.pieces() if p.writer == rank]:
            extents += dcp_files.write_tensors(self._folder, rank, mine)
        return [extent.model_dump() for extent in extents]

    def commit(self, written: list[Any], step: int, revision: int, final: bool) -> None:
        extents = [map(Extent.model_validate, share) for share in written]
        trees = tuple(next(share) for share in extents)
        tensors = {
            key: StoredTensor(
                dtype=variant.first.dtype,
                shape=variant.first.shape,
                must_be_finite=variant.first.must_be_finite,
                chunks=tuple(
                    Chunk(
                        region=region, extent=next(extents[piece.writer]), fingerprint=piece.info.fingerprint
                    )
                    for region, piece in variant.pieces.items()
                ),
            )
            for key, variant in self._plan.variants.items()
        }
        metadata = dcp_files.write_metadata(self._folder, tensors)
        size = metadata.length + sum(extent["length"] for share in written for extent in share)
        manifest = Manifest(
            step=step,
            revision=revision,
            final=final,
            time=time.time(),
            size=size,
            tensors=tensors,
            trees=trees,
            dcp_metadata=metadata,
        )
        write_sealed(self._folder, MANIFEST, manifest)

    def verify_share(self) -> str:
        """Why the checkpoint is unfit; empty when this rank's share of it is sound."""
        try:
            with only_proven_damage(self._folder):
                CheckpointReader(self._folder).verify(self._rank, self._world_size)
        except CheckpointUnreachable:
            raise
        except CheckpointError as error:
            return str(error)
        return ""
