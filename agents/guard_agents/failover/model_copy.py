"""Copies the model into memory that another process can hold on to."""

from collections.abc import Callable

import torch

from guard_agents.checkpoints.flat_state import plain
from guard_agents.failover.digest import quick_digest
from guard_agents.failover.packing import ModelPacker
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import bytes_of, held_tensors, is_strided, view_like
from guard_agents.restore.pinned_memory import pinned
from guard_agents.restore.shared_memory import Segment
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.trees import flatten_all
from guard_agents.torch_internals.tensors import PLAIN_CLASSES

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

    def fill(self, packer: ModelPacker, *, waits: bool) -> None:
        """Copy the packer's tensors in. Unless it `waits`, a GPU's are only queued on the current stream."""
        placed = packer.placed.values()
        layout: list[object] = [(tensor.shape, tensor.dtype) for tensor, _ in placed]
        if layout != self._layout:
            if not waits:  # a rescue goes without, since pinning may wait for a device that is stuck
                for device in {tensor.device for tensor, _ in placed}:
                    self.bytes = pinned(self.bytes, device)
            self._layout = layout
            self._views = [view_like(tensor, self.bytes, offset) for tensor, offset in placed]
        with torch.no_grad():
            for view, (tensor, _) in zip(self._views, placed, strict=True):
                source = tensor if type(tensor) in PLAIN_CLASSES else plain(tensor)
                view.copy_(source, non_blocking=tensor.is_cuda and not waits)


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
        self._frozen_digest: list[int] | None = None
        """Of those weights, when they were last found to be as built."""

    def size_of(self, model: Tree) -> int:
        self._check_frozen(model)
        packer = ModelPacker(self._as_built)
        packer.pack(model)
        return packer.size

    def copy(self, model: Tree) -> tuple[bytes, Block]:
        """Copy into a new block, and wait for that."""
        self._check_frozen(model)
        return self._fill(model, None, waits=True)

    def queue_copy(self, model: Tree, block: Block | None) -> tuple[Callable[[], bytes | None], Block]:
        """Copy into `block` if it is large enough, with no wait for a GPU.

        Once the device is done, the function gives what was packed. It gives None if a weight that was left
        out has changed, which the next copy then holds.
        """
        if self._frozen_digest is None:
            self._check_frozen(model)
        expected = self._frozen_digest
        digest = quick_digest(self._frozen(model).values())
        packed, block = self._fill(model, block, waits=False)

        def result() -> bytes | None:
            if digest() == expected:
                return packed
            self._frozen_digest = None
            return None

        return result, block

    def _fill(self, model: Tree, block: Block | None, *, waits: bool) -> tuple[bytes, Block]:
        packer = ModelPacker(self._as_built)
        packed = packer.pack(model)
        if block is None or block.size < packer.size:
            block = Block(packer.size)
        block.fill(packer, waits=waits)
        return packed, block

    def _frozen(self, model: Tree) -> dict[int, torch.Tensor]:
        if not self._as_built:
            return {}
        return {key: tensor for key, tensor in held_tensors(model).items() if key in self._as_built}

    def _check_frozen(self, model: Tree) -> None:
        """Go by the bits, since a write through `.data` leaves no other trace."""
        frozen = self._frozen(model)
        now = zip(frozen, fingerprints(frozen.values()), strict=True)
        self._as_built = {key: bits for key, bits in now if self._as_built[key] == bits}
        self._frozen_digest = quick_digest(self._frozen(model).values())()
