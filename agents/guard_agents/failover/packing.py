"""Turns a tree into bytes quickly enough to do it on every step, and back without running code from them.

Plain containers take pickle's fast path. No name is ever looked up but `_Node`, which only holds data.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.flat_state import plain, raw_bytes
from guard_agents.checkpoints.scalars import dtype_name
from guard_agents.checkpoints.values import ABSENT, Decoder, Encoder, is_dense
from guard_agents.restore.host_copy import aligned_size, bytes_of
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import Shard, as_shard


@dataclass(frozen=True, eq=False)
class _Node:
    """Any value but a plain container or number, as a checkpoint would encode it."""

    encoded: Any


class Packer(pickle.Pickler):
    """Packs small trees, with their tensors inside. Equal values give equal bytes."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.fast = True
        self._encoder = Encoder(lambda value, _: self._describe(value))

    def pack(self, tree: Any) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.dump(tree)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if value is _Node:
            return NotImplemented
        value = as_shard(value)
        if is_dense(value.values if type(value) is Shard else value):
            return _Node, ({"tensor": self._describe(value)},)
        return _Node, (self._encoder.encode(value),)

    def _describe(self, value: torch.Tensor | Shard) -> list[Any]:
        tensor = value.values if isinstance(value, Shard) else value
        shard = [value.offset, value.full_shape] if isinstance(value, Shard) else None
        return [dtype_name(tensor.dtype), tuple(tensor.shape), shard, self._place(tensor)]

    def _place(self, tensor: torch.Tensor) -> Any:
        return raw_bytes(plain(tensor)).tobytes()


class DevicePacker(Packer):
    """Packs small trees with no wait. Tensors on an accelerator get places in one block."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pieces: list[torch.Tensor] = []
        self._size = 0

    def block(self) -> torch.Tensor | None:
        """Return a copy of those tensors' bytes, which is still on the device."""
        return torch.cat(self._pieces) if self._pieces else None

    def _place(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cpu or not tensor.numel():
            return super()._place(tensor)
        if padding := -self._size % tensor.element_size():
            self._add(torch.zeros(padding, dtype=torch.uint8, device=self._device))
        offset = self._size
        flat = plain(tensor).contiguous().as_strided((tensor.numel(),), (1,))
        self._add(flat.view(torch.uint8).to(self._device))
        return offset

    def _add(self, piece: torch.Tensor) -> None:
        self._pieces.append(piece)
        self._size += len(piece)


class ModelPacker(Packer):
    """Packs one large tree. Its tensors get places in a block of memory, for the caller to copy them to."""

    def __init__(self, left_out: Mapping[int, int]) -> None:
        """`left_out` has the fingerprint, by id, of each tensor that a new process holds already."""
        super().__init__()
        self._left_out = left_out
        self.placed: dict[int, tuple[torch.Tensor, int]] = {}
        """By id, each tensor and its offset."""
        self.size = 0

    def _place(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in self._left_out:
            return [self._left_out[id(tensor)]]
        if id(tensor) not in self.placed:
            self.placed[id(tensor)] = tensor, self.size
            self.size += aligned_size(tensor)
        return self.placed[id(tensor)][1]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name != _Node.__name__:
            raise CheckpointError(f"a copy of the state names {module}.{name}")
        return _Node


def load_plain(packed: bytes) -> Any:
    """For a tree of plain containers."""
    return _Unpickler(io.BytesIO(packed)).load()


def unpack(packed: bytes, like: Any, block: torch.Tensor | None = None) -> Any:
    """`like` is the live tree, which has whatever could not be packed."""

    def fetch(description: list[Any], _: Any, live: Any) -> torch.Tensor | Shard:
        name, shape, shard, place = description
        tensor = torch.empty(shape, dtype=vars(torch)[name], device="meta")
        if isinstance(place, list):
            tensor = _same_as_then(live, place[0])
        elif not tensor.numel():
            tensor = torch.empty_like(tensor, device="cpu")
        elif isinstance(place, bytes):
            tensor = torch.frombuffer(bytearray(place), dtype=tensor.dtype).view(shape)
        else:
            assert block is not None
            tensor = block[place : place + bytes_of(tensor)].view(tensor.dtype).view(shape)
        return Shard(tensor, *shard) if shard else tensor

    return _resolved(load_plain(packed), like, Decoder(fetch).decode)


def _same_as_then(live: Any, fingerprint: int) -> torch.Tensor:
    tensor = live.values if isinstance(live, Shard) else live
    if not isinstance(tensor, torch.Tensor) or fingerprints([tensor]) != [fingerprint]:
        raise CheckpointError("the script has built other frozen weights than at its last start")
    return tensor.detach()


def _resolved(value: Any, like: Any, decode: Callable[[Any, Any], Any]) -> Any:
    if type(value) is _Node:
        return decode(value.encoded, like)
    if type(value) is dict:
        live = like if isinstance(like, Mapping) else {}
        keyed = ((_resolved(key, ABSENT, decode), item) for key, item in value.items())
        items = ((key, _resolved(item, live.get(key, ABSENT), decode)) for key, item in keyed)
        return {key: item for key, item in items if item is not ABSENT}
    if type(value) in (list, tuple, set, frozenset):
        others = iter(like if isinstance(like, list | tuple) else ())
        members = (_resolved(item, next(others, ABSENT), decode) for item in value)
        return type(value)(None if item is ABSENT else item for item in members)
    return value
