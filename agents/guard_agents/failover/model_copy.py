"""Copies the model into memory that another process can hold on to."""

import torch

from guard_agents.checkpoints.flat_state import plain
from guard_agents.failover.packing import ModelPacker
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import bytes_of, copy_all, held_tensors, is_strided, view_like
from guard_agents.restore.pinned_memory import pinned
from guard_agents.restore.shared_memory import Segment
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.trees import flatten_all

_WORTH_LEAVING_OUT = 2**20
"""Bytes of one tensor. Smaller frozen ones are often random, and then differ from start to start."""


class Block:
    """A segment, with the places in it that the last copy's tensors had."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.segment = Segment.create(max(size, 1), "copy")
        self.bytes = self.segment.bytes.zero_()  # so that no copy pays for the pages
        self._layout: list[object] = []
        self._views: list[torch.Tensor] = []

    def fill(self, packer: ModelPacker) -> None:
        placed = packer.placed.values()
        layout: list[object] = [(tensor.shape, tensor.dtype) for tensor, _ in placed]
        if layout != self._layout:
            for device in {tensor.device for tensor, _ in placed}:
                self.bytes = pinned(self.bytes, device)
            self._layout, self._views = layout, [view_like(each, self.bytes, at) for each, at in placed]
        sources = (plain(tensor) for tensor, _ in placed)
        copy_all(zip(self._views, sources, strict=True))


class ModelCopier:
    """Leaves out frozen weights that are as the script built them, and so will be in the next process too."""

    def __init__(self, watched: Watched) -> None:
        """Before any resume."""
        frozen = flatten_all([each for each in watched.parameters.values() if not each.requires_grad])
        large = {
            key: tensor
            for key, tensor in held_tensors(frozen).items()
            if is_strided(tensor) and bytes_of(tensor) >= _WORTH_LEAVING_OUT
        }
        self._as_built = dict(zip(large, fingerprints(large.values()), strict=True))

    def size_of(self, model: Tree) -> int:
        return self._plan(model)[1].size

    def copy(self, model: Tree, block: Block | None) -> tuple[bytes, Block]:
        """Into `block`, if it is large enough."""
        packed, packer = self._plan(model)
        block = block if block is not None and block.size >= packer.size else Block(packer.size)
        block.fill(packer)
        return packed, block

    def _plan(self, model: Tree) -> tuple[bytes, ModelPacker]:
        if self._as_built:  # by the bits, since a write through `.data` leaves no other trace
            held = {key: tensor for key, tensor in held_tensors(model).items() if key in self._as_built}
            now = zip(held, fingerprints(held.values()), strict=True)
            self._as_built = {key: bits for key, bits in now if self._as_built[key] == bits}
        packer = ModelPacker(self._as_built)
        return packer.pack(model), packer
