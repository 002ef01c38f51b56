"""Decides which rank writes which tensor, so that what is equal on several ranks is stored once.

A node's leader compares its ranks' tensors one by one. It then sorts them into bundles, of which other nodes
are likely to hold all or none, and nodes compare one digest for each bundle.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from guard_agents.checkpoints.flat_state import HeldTensor, digest_of
from guard_agents.checkpoints.frozen_files import is_packed
from guard_agents.checkpoints.replicas import find_holders, share_out
from guard_agents.comm.rank_tree import Round

_SMALL_BYTES = 1 << 16
"""What differs between replicas, such as the statistics of a norm, is usually smaller."""
_MOST_WRITING_NODES = 8
"""For one bundle. A rank that resumes reads the part of each."""

Holders = dict[str, list[int]]
"""For a bundle's digest, the first rank that holds it in each of the first nodes that do."""


class Offer(NamedTuple):
    """What a leader has to know of a tensor."""

    id: str
    size: int
    kind: int
    packed: bool

    @classmethod
    def of(cls, held: HeldTensor) -> "Offer":
        size = held.values.nbytes
        kind = held.sharded + 2 * held.must_be_finite + 4 * (size < _SMALL_BYTES)
        return cls(held.id, size, kind, is_packed(held))


class Assignment(NamedTuple):
    """What a rank is told of one of its tensors."""

    writes: bool
    part: int
    """The node that writes it."""
    first_holder: int


@dataclass
class _Piece:
    offer: Offer
    holders: list[int]
    part: int = 0
    first_holder: int = 0
    writer: int | None = None


class WritePlan(Round):
    """Each rank gives its offers, and gets an assignment for each."""

    def __init__(self, rank: int, ranks_per_node: int) -> None:
        self._rank, self._ranks_per_node = rank, ranks_per_node
        self._held: list[list[_Piece]] = []
        self._bundles: dict[str, list[_Piece]] = {}

    def in_node(self, values: list[Any]) -> Holders:
        offers = [[Offer(*fields) for fields in held] for held in values]
        holders = find_holders(([offer.id for offer in held] for held in offers), self._rank)
        pieces: dict[str, _Piece] = {}
        for held in offers:
            self._held.append(
                [pieces.setdefault(offer.id, _Piece(offer, holders[offer.id])) for offer in held]
            )
        bundles = defaultdict(list)
        for piece in sorted(pieces.values(), key=lambda piece: (-piece.offer.size, piece.offer.id)):
            bundles[piece.offer.kind, *piece.holders].append(piece)
        self._bundles = {
            digest_of([(piece.offer.id, piece.offer.packed) for piece in bundle]): bundle
            for bundle in bundles.values()
        }
        return {
            digest: bundle[0].holders[:1]
            for digest, bundle in self._bundles.items()
            if sum(piece.offer.size for piece in bundle) >= _SMALL_BYTES
        }

    def merge(self, values: list[Holders]) -> Holders:
        merged: Holders = {}
        for holders in values:
            common = merged.keys() & holders.keys()
            joined = {digest: (merged[digest] + holders[digest])[:_MOST_WRITING_NODES] for digest in common}
            merged |= holders
            merged |= joined
        return merged

    def answer(self, value: Holders) -> Holders:
        return {digest: holders for digest, holders in value.items() if len(holders) > 1}

    def narrow(self, answer: Holders, value: Holders) -> Holders:
        return {digest: answer[digest] for digest in answer.keys() & value.keys()}

    def for_node(self, answer: Holders, size: int) -> list[Any]:
        ours = []
        for digest, bundle in self._bundles.items():
            holders = answer.get(digest, bundle[0].holders[:1])
            for place, piece in enumerate(bundle):
                holder = holders[0 if piece.offer.packed else place % len(holders)]
                piece.part, piece.first_holder = holder // self._ranks_per_node, holders[0]
                if piece.part == self._rank // self._ranks_per_node:
                    ours.append(piece)
        _spread(ours)
        return [
            [Assignment(piece.writer == rank, piece.part, piece.first_holder) for piece in held]
            for rank, held in enumerate(self._held, self._rank)
        ]


def _spread(pieces: list[_Piece]) -> None:
    """Give each piece a writer. Packed tensors always go to the same rank, or their file would change."""
    candidates = {
        piece.offer.id: piece.holders[:1] if piece.offer.packed else piece.holders for piece in pieces
    }
    writers = share_out(candidates, {piece.offer.id: piece.offer.size for piece in pieces})
    for piece in pieces:
        piece.writer = writers[piece.offer.id]
