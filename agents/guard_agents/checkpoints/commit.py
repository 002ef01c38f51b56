"""Writes the manifest: each node's leader its part, and then rank 0 the file that commits the checkpoint."""

import time
from collections.abc import Callable
from typing import Any

from guard_agents.checkpoints import dcp_files
from guard_agents.checkpoints.index import whole_tensors
from guard_agents.checkpoints.manifest import MANIFEST, Extent, Manifest, Part, parsed, write_sealed
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.rank_tree import RankTree, Round

_MOST_CHUNKS_FOR_DCP = 20_000
"""torch's index lists every chunk in one file, which rank 0 has to build. One node always gets it."""

Summary = dict[str, Any]
"""Of the nodes so far: their `parts`, `frozen` files, `stages`, `size` and number of `chunks`."""


class Commit(Round):
    """Each rank gives what `CheckpointWriter.write_share` returned. `io` runs what touches storage."""

    def __init__(
        self, folder: Folder, ranks: RankTree, header: dict[str, Any], io: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._folder, self._ranks, self._header, self._io = folder, ranks, header, io

    def in_node(self, values: list[Any]) -> Summary:
        name = f"part-{self._ranks.rank // self._ranks.ranks_per_node}.json"
        content = f'{{"shares":[{",".join(each["share"] for each in values)}]}}'.encode()
        part: Extent = self._io(lambda: dcp_files.write_bytes(self._folder, name, content))
        summary = self.merge(values)
        return summary | {"parts": [part.model_dump()], "size": summary["size"] + part.length}

    def merge(self, values: list[Summary]) -> Summary:
        return {
            "parts": [part for each in values for part in each.get("parts", ())],
            "frozen": [name for each in values for name in each["frozen"]],
            "stages": {stage: rank for each in reversed(values) for stage, rank in each["stages"].items()},
            "size": sum(each["size"] for each in values),
            "chunks": sum(each["chunks"] for each in values),
        }

    def answer(self, value: Summary) -> None:
        self._io(lambda: self._write_manifest(value))

    def _write_manifest(self, summary: Summary) -> None:
        parts = tuple(map(Extent.model_validate, summary["parts"]))
        is_small = len(parts) == 1 or summary["chunks"] <= _MOST_CHUNKS_FOR_DCP
        metadata = self._write_dcp_index(parts) if is_small else None
        manifest = Manifest(
            **self._header,
            time=time.time(),
            size=summary["size"] + (metadata.length if metadata else 0),
            frozen=summary["frozen"],
            world_size=self._ranks.size,
            ranks_per_part=self._ranks.ranks_per_node,
            parts=parts,
            stages=tuple(sorted(summary["stages"].values())),
            dcp_metadata=metadata,
        )
        write_sealed(self._folder, MANIFEST, manifest)

    def _write_dcp_index(self, parts: tuple[Extent, ...]) -> Extent:
        shares = (
            share for part in parts for share in parsed(part.file, part.read(self._folder), Part).shares
        )
        tensors = whole_tensors(chunk for share in shares for chunk in share.chunks).values()
        return dcp_files.write_metadata(self._folder, {tensor.name: tensor for tensor in tensors})
