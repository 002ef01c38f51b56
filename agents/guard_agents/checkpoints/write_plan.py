"""Decides which rank writes which tensor, so that what is equal on several ranks is stored once."""

import math
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from guard.records import Record
from guard_agents.checkpoints.manifest import Region, Shape
from guard_agents.checkpoints.scalars import dtype_name
from guard_agents.checkpoints.values import Encoder, TreePath, dotted
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import Shard


class TensorInfo(Record):
    """A tensor or a shard that one rank holds."""

    key: str
    dtype: str
    shape: Shape
    region: Region
    sharded: bool
    must_be_finite: bool
    fingerprint: int
    crc: int
    """A second digest: the fingerprint misses changes that cancel along rows and columns."""


class FlatState:
    """One rank's tree, split into JSON and the tensors that the JSON refers to by index."""

    def __init__(self, tree: Any, may_be_non_finite: Collection[str], *, compared: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        self.infos: list[TensorInfo] = []
        self._exempt = set(may_be_non_finite)
        self._compared = compared
        self._seen: dict[tuple[int, Any], tuple[int, torch.Tensor]] = {}
        self._keys: set[str] = set()
        encoder = Encoder(self._place)
        self.structure = encoder.encode(tree)
        self.left_out = encoder.left_out

    def _place(self, value: torch.Tensor | Shard, path: TreePath) -> int:
        tensor, offset = (value.values, value.offset) if isinstance(value, Shard) else (value, None)
        if (id(tensor), offset) not in self._seen:
            self._seen[id(tensor), offset] = len(self.tensors), tensor  # held, so that its id stays its own
            plain = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
            self.tensors.append(plain)
            self.infos.append(self._info(value, plain, path))
        return self._seen[id(tensor), offset][0]

    def _info(self, value: torch.Tensor | Shard, tensor: torch.Tensor, path: TreePath) -> TensorInfo:
        key = dotted(path).encode(errors="replace").decode()
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        region = Region.whole(tuple(tensor.shape))
        exempt = path[:1] == ("models",) and "/".join(map(str, path[1:3])) in self._exempt
        return TensorInfo(
            key=key,
            dtype=dtype_name(tensor.dtype),
            shape=value.full_shape if isinstance(value, Shard) else region.shape,
            region=region.replace(offset=tuple(value.offset)) if isinstance(value, Shard) else region,
            sharded=isinstance(value, Shard),
            must_be_finite=path[:1] in (("models",), ("optimizers",)) and not exempt,
            fingerprint=fingerprints([tensor])[0],
            crc=zlib.crc32(raw_bytes(tensor)) if self._compared else 0,
        )


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


@dataclass
class Piece:
    """One chunk to be written."""

    info: TensorInfo
    holders: dict[int, int] = field(default_factory=dict)
    """For each rank that has these very bits, their index in its FlatState."""
    writer: int = 0


@dataclass
class Variant:
    """One value of a key. A key has several when the ranks differ."""

    first: TensorInfo
    pieces: dict[Region, Piece] = field(default_factory=dict)

    def accepts(self, info: TensorInfo) -> bool:
        if (info.dtype, info.shape, info.sharded) != (
            self.first.dtype,
            self.first.shape,
            self.first.sharded,
        ):
            return False
        rival = self.pieces.get(info.region)
        return rival is None or (rival.info.fingerprint, rival.info.crc) == (info.fingerprint, info.crc)


class WritePlan:
    """Every rank computes the same one from the tensors that all ranks hold."""

    def __init__(self, infos: list[list[TensorInfo]]) -> None:
        self.variants: dict[str, Variant] = {}
        self.stored_keys: list[list[str]] = [[] for _ in infos]
        """For each rank, the stored key of each tensor in its FlatState."""
        self._names: dict[str, list[str]] = {}
        for rank, held in enumerate(infos):
            for index, info in enumerate(held):
                name = self._variant_for(info, rank)
                self.stored_keys[rank].append(name)
                self.variants[name].pieces.setdefault(info.region, Piece(info)).holders[rank] = index
        self._spread(len(infos))

    def pieces(self) -> list[tuple[str, Piece]]:
        return [(key, piece) for key, variant in self.variants.items() for piece in variant.pieces.values()]

    def _variant_for(self, info: TensorInfo, rank: int) -> str:
        names = self._names.setdefault(info.key, [])
        for name in names:
            if self.variants[name].accepts(info):
                return name
        name = info.key
        while name in self.variants:
            name += f"@{rank}"
        names.append(name)
        self.variants[name] = Variant(info)
        return name

    def _spread(self, world_size: int) -> None:
        """What only one rank can write goes first; then the largest, each to the least loaded holder."""
        loads = [0] * world_size
        sized = [(piece, math.prod(piece.info.region.shape)) for _, piece in self.pieces()]
        for piece, size in sorted(sized, key=lambda item: (len(item[0].holders), -item[1])):
            piece.writer = min(piece.holders, key=loads.__getitem__)
            loads[piece.writer] += size
