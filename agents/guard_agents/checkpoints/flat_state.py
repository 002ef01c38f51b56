"""Splits one rank's tree into JSON and tensors, each with an id by which its replicas are found."""

import hashlib
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from guard_agents.checkpoints.manifest import Region, Shape
from guard_agents.checkpoints.scalars import dtype_name
from guard_agents.checkpoints.values import Encoder, TreePath, dotted
from guard_agents.tensors.shards import Shard
from guard_agents.tensors.stored_fingerprint import stored_fingerprint

_WORTH_SHARING = 1 << 16
"""With fewer bytes of frozen tensors than this, a checkpoint holds its own."""


class HeldTensor(NamedTuple):
    """A tensor or a shard that this rank holds."""

    values: torch.Tensor
    id: str
    key: str
    dtype: str
    shape: Shape
    region: Region
    sharded: bool
    must_be_finite: bool
    frozen: bool
    fingerprint: int
    crc: int


class FlatState:
    """One rank's tree, as JSON and the tensors that the JSON refers to by index."""

    def __init__(
        self, tree: Any, may_be_non_finite: Collection[str], frozen: Collection[str], *, compared: bool
    ) -> None:
        self.tensors: list[HeldTensor] = []
        self._exempt, self._frozen = set(may_be_non_finite), set(frozen)
        self._compared = compared
        self._seen: dict[tuple[int, Any], tuple[int, torch.Tensor]] = {}
        self._keys: set[str] = set()
        encoder = Encoder(self._place)
        self.structure = encoder.encode(tree)
        self.left_out = encoder.left_out
        if sum(each.values.nbytes for each in self.tensors if each.frozen) < _WORTH_SHARING:
            self.tensors = [each._replace(frozen=False) for each in self.tensors]

    @property
    def stage(self) -> str:
        """Equal on the ranks whose models have the same keys."""
        return digest_of(sorted(key for key in self._keys if key.startswith("models.")))

    def _place(self, value: torch.Tensor | Shard, path: TreePath) -> int:
        tensor, offset = (value.values, value.offset) if isinstance(value, Shard) else (value, None)
        if (id(tensor), offset) not in self._seen:
            self._seen[id(tensor), offset] = len(self.tensors), tensor  # held, so that its id stays its own
            self.tensors.append(self._describe(value, plain(tensor), path))
        return self._seen[id(tensor), offset][0]

    def _describe(self, value: torch.Tensor | Shard, tensor: torch.Tensor, path: TreePath) -> HeldTensor:
        key = dotted(path).encode(errors="replace").decode()
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        in_model = "/".join(map(str, path[1:3])) if path[:1] == ("models",) else None
        must_be_finite = path[:1] in (("models",), ("optimizers",)) and in_model not in self._exempt
        frozen, dtype = in_model in self._frozen, dtype_name(tensor.dtype)
        region, shape = Region.whole(tuple(tensor.shape)), tuple(tensor.shape)
        if sharded := isinstance(value, Shard):
            region, shape = region.replace(offset=tuple(value.offset)), tuple(value.full_shape)
        bits = digests(tensor) if self._compared or frozen else (stored_fingerprint(tensor.cpu()), 0)
        identity = digest_of([key, dtype, shape, region.offset, region.shape, bits])
        return HeldTensor(tensor, identity, key, dtype, shape, region, sharded, must_be_finite, frozen, *bits)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """It stays on its device, so that a save with no snapshot has one tensor on the host at a time."""
    return tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()


def digests(tensor: torch.Tensor) -> tuple[int, int]:
    """The fingerprint, and a CRC for the changes that it misses, which cancel along rows and columns."""
    on_host = tensor.cpu()  # the device may have no room for the sums
    return stored_fingerprint(on_host), zlib.crc32(raw_bytes(on_host))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the elements in C order, with no copy where they lie so on the host."""
    flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def digest_of(values: list[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
