"""Replicas that should be equal on all ranks that hold them, and are not."""

import hashlib
import zlib
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from guard.records import Incident, Kind
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import Placement
from guard_agents.parallel.topology import Topology
from guard_agents.tensors.fingerprint import fingerprints

_BUCKETS = 2**16
_TERM_BITS = 52
"""A float64 adds whole numbers of this size exactly."""
_SUSPECTS_SENT = 4


class _Replica(NamedTuple):
    fingerprint: int
    first_rank: int
    """Of those that hold it. This names the group."""
    next_rank: int
    holders: int


class ReplicaCheck:
    """Compares fingerprints of the tensors that several ranks hold.

    The holders of a tensor form a ring. Each adds a hash of the fingerprint with its own rank, and takes
    away one with the next rank's. If the fingerprints are equal, all terms cancel. So a healthy job of any
    size pays for the all-reduce of one number.
    """

    def __init__(self, watched: Watched, topology: Topology, ranks: Collectives) -> None:
        self._watched = watched
        self._topology = topology
        self._ranks = ranks
        self._shown_equal: set[str] | None = None
        """Where no collective keeps them so, a replica is what is still equal after some training."""

    @collective
    def compare(self, step: int, agreed_at: int, trained: bool) -> Incident | None:
        if self._ranks.size == 1:
            return None
        placed = self._placed()
        presumed = {key for key, (_, place) in placed.items() if not place.is_averaged}
        is_learning = trained and self._shown_equal is None
        left_out = set() if is_learning else presumed - (self._shown_equal or set())
        replicas = self._fingerprinted({key: each for key, each in placed.items() if key not in left_out})
        suspects = self._suspects(replicas)
        if is_learning:
            self._shown_equal = presumed - set(suspects or ())
            suspects = suspects and [key for key in suspects if key not in presumed]
        if suspects is None:
            return None
        mine = [[key, *replicas[key]] for key in suspects[:_SUSPECTS_SENT]]
        sent, counts, hosts = zip(*self._ranks.gather([mine, len(suspects), self._ranks.host]), strict=True)
        if (odd := _odd_one(sent)) is None:
            return None
        key, ranks = odd
        whose = (
            f"on rank {', '.join(map(str, ranks))} differs from the others"
            if ranks
            else "differs between ranks"
        )
        more = f", as do {max(counts) - 1} more tensors" if max(counts) > 1 else ""
        return Incident(
            step=step,
            kind=Kind.REPLICA_MISMATCH,
            message=f"{self._watched.label(key)} {whose}{more}; they were equal at step {agreed_at}",
            rank=ranks[0] if ranks else None,
            host=hosts[ranks[0]] if ranks else None,
            where=self._watched.where(key),
        )

    def _placed(self) -> dict[str, tuple[torch.Tensor, Placement]]:
        """The tensors that other ranks hold too."""
        places, parameters = self._topology.placements(), self._watched.parameters
        if not any(place.is_averaged and len(place.replicas) > 1 for place in places.values()):
            places = dict.fromkeys(parameters, Placement(self._topology.peers, is_averaged=False)) | places
        placed = {key: (parameters[key], place) for key, place in places.items() if len(place.replicas) > 1}
        for found in user_masks(self._watched):
            if found.key in placed and places[found.key].is_averaged:
                placed[found.key.removesuffix("_orig") + "_mask"] = found.mask, places[found.key]
        return placed

    def _fingerprinted(self, placed: dict[str, tuple[torch.Tensor, Placement]]) -> dict[str, _Replica]:
        groups = {id(place.replicas): place.replicas for _, place in placed.values()}
        rings = {
            name: (group[0], group[(group.index(self._ranks.rank) + 1) % len(group)], len(group))
            for name, group in groups.items()
        }
        prints = fingerprints(tensor for tensor, _ in placed.values())
        return {
            key: _Replica(value, *rings[id(place.replicas)])
            for value, (key, (_, place)) in zip(prints, placed.items(), strict=True)
        }

    def _suspects(self, replicas: dict[str, _Replica]) -> list[str] | None:
        """This rank's keys that differ in some group, or share a bucket with one. None if all are equal."""
        rank, modulus = self._ranks.rank, 2 ** (_TERM_BITS - self._ranks.size.bit_length())
        terms = {
            key: _hash(key, each.fingerprint, rank) - _hash(key, each.fingerprint, each.next_rank)
            for key, each in replicas.items()
        }
        if not self._ranks.sum([sum(terms.values()) % modulus])[0] % modulus:
            return None
        buckets = [0] * _BUCKETS
        for key, term in terms.items():
            buckets[_bucket(key)] += term
        sums = self._ranks.sum([each % modulus for each in buckets])
        return [key for key in terms if sums[_bucket(key)] % modulus]


def _hash(key: str, fingerprint: int, rank: int) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((key, fingerprint, rank)).encode(), digest_size=8).digest())


def _bucket(key: str) -> int:
    return zlib.crc32(ascii(key).encode()) % _BUCKETS


def _odd_one(sent: tuple[list[Any], ...]) -> tuple[str, list[int]] | None:
    """The first tensor that differs, with the ranks outside the majority if there is one."""
    groups: dict[tuple[str, int, int], dict[int, int]] = defaultdict(dict)
    for rank, suspects in enumerate(sent):
        for key, fingerprint, first_rank, _, holders in suspects:
            groups[key, first_rank, holders][rank] = fingerprint
    for (key, _, holders), values in groups.items():
        usual, count = Counter(values.values()).most_common(1)[0]
        if count < holders:
            return key, [rank for rank in values if values[rank] != usual] if 2 * count > holders else []
    return None
