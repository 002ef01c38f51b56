"""Lets the ranks of a node keep one copy of what they hold alike. Each copies a share that all can read."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from guard_agents.checkpoints.replicas import find_holders, share_out
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.rank_tree import Round
from guard_agents.restore.host_copy import Copies, aligned_size, copy_all, is_strided, view_like
from guard_agents.restore.pinned_memory import pinned
from guard_agents.restore.shared_memory import Segment, memory_domain
from guard_agents.tensors.fingerprint import fingerprints

_WORTH_SPLITTING = 1 << 14
"""Bytes of one tensor."""


class Slot(NamedTuple):
    """Where a tensor lies in the node's segment."""

    offset: int
    holders: int
    is_ours_to_copy: bool


def describe(tensors: dict[int, torch.Tensor], wanted: Collection[int]) -> dict[int, tuple[str, int]]:
    """For those that are `wanted` and worth it, a name that replicas have in common, and the size."""
    chosen = {
        place: tensor
        for place, (identity, tensor) in enumerate(tensors.items())
        if identity in wanted and is_strided(tensor) and aligned_size(tensor) >= _WORTH_SPLITTING
    }
    return {
        id(tensor): (f"{place} {tensor.dtype} {list(tensor.shape)} {fingerprint}", aligned_size(tensor))
        for (place, tensor), fingerprint in zip(chosen.items(), fingerprints(chosen.values()), strict=True)
    }


class ReplicaSplit:
    """One segment of a snapshot, and this rank's tensors in it."""

    def __init__(self, ranks: Collectives, described: dict[int, tuple[str, int]]) -> None:
        self._ranks = ranks
        offer = memory_domain(), list(described.values())
        self._maker, self._is_maker, self._size, slots = ranks.reduce(offer, _Layout())
        self.slots = {key: Slot(*slot) for key, slot in zip(described, slots, strict=True) if slot}
        self.segment: Segment | None = None

    def cost(self, identity: int, size: int) -> int:
        """The bytes of a tensor that count against this rank's budget."""
        return -(-size // self.slots[identity].holders) if identity in self.slots else size

    def fill(self, tensors: dict[int, torch.Tensor], spare: Segment | None = None) -> Copies:
        """The copies are whole once every rank has returned. An OSError comes after the collective."""
        spare = spare if spare is not None and len(spare.bytes) == self._size else None
        try:
            if self._is_maker and self._size:
                self.segment = (
                    spare if spare is not None and spare.is_ours else Segment.create(self._size, "snapshot")
                )
        finally:
            address = self._ranks.reduce([self._maker, self.segment and self.segment.address], _FromMaker())
        if not self.slots:
            return {}
        if address is None:
            raise OSError("another rank could not make shared memory")
        if self.segment is None:
            self.segment = spare if spare and spare.address == address else Segment.open(self._size, address)
        device = tensors[next(iter(self.slots))].device
        self.segment.bytes = pinned(self.segment.bytes, device)
        copies = {
            key: view_like(tensors[key], self.segment.bytes, slot.offset) for key, slot in self.slots.items()
        }
        copy_all((copies[key], tensors[key]) for key, slot in self.slots.items() if slot.is_ours_to_copy)
        return copies


class _Piece(NamedTuple):
    maker: int
    name: str
    length: int


class _InNode(Round):
    """Nothing leaves the node."""

    def in_node(self, values: list[Any]) -> None:
        self._values = values


class _FromMaker(_InNode):
    def for_node(self, answer: None, size: int) -> list[Any]:
        return [self._values[maker][1] for maker, _ in self._values]


class _Layout(_InNode):
    """Gives each rank its segment's maker and size, and a slot for each of its tensors that has a replica."""

    def for_node(self, answer: None, size: int) -> list[Any]:
        domains = [domain for domain, _ in self._values]
        makers = [place if domain is None else domains.index(domain) for place, domain in enumerate(domains)]
        # Ranks that cannot open each other's memory have different makers, and so hold nothing in common.
        pieces = [
            [_Piece(maker, name, length) for name, length in tensors]
            for maker, (_, tensors) in zip(makers, self._values, strict=True)
        ]
        holders = {piece: places for piece, places in find_holders(pieces).items() if len(places) > 1}
        copiers = share_out(holders, {piece: piece.length for piece in holders})
        ends = [0] * size
        offsets = {}
        for piece in holders:
            offsets[piece] = ends[piece.maker]
            ends[piece.maker] += piece.length

        def slot_of(piece: _Piece, place: int) -> Slot | None:
            if piece not in holders:
                return None
            return Slot(offsets[piece], len(holders[piece]), copiers[piece] == place)

        return [
            [maker, maker == place, ends[maker], [slot_of(piece, place) for piece in pieces[place]]]
            for place, maker in enumerate(makers)
        ]
