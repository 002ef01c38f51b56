"""Replicas that should be equal on all ranks that hold them, and are not."""

import hashlib
import logging
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch

from guard.records import Incident, Kind
from guard.text.messages import compose
from guard_agents.audits.drift import SKETCH_LENGTH, Drift, odd_ranks, sketch
from guard_agents.comm.collectives import Collectives
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import Placement
from guard_agents.parallel.topology import Topology
from guard_agents.tensors.fingerprint import fingerprints

log = logging.getLogger("guard")

_BUCKETS = 2**16
_TERM_BITS = 52
"""A float64 adds whole numbers of this size exactly."""


class _Replica(NamedTuple):
    fingerprint: int
    first_rank: int
    """Of those that hold it. This names the group."""
    next_rank: int
    holders: int


@dataclass
class LocalTraining:
    """What is known of replicas that the script lets differ. It keeps no model alive."""

    is_seen: bool = False
    differed_at: int | None = None
    """The step of the latest comparison, unless that found them equal."""


class ReplicaCheck:
    """Compares fingerprints of the tensors that several ranks hold.

    The holders of a tensor form a ring. Each adds a hash of the fingerprint with its own rank, and takes
    away one with the next rank's. If the fingerprints are equal, all terms cancel. So a healthy job of any
    size pays for the all-reduce of one number. Only where the bits differ is the difference measured, and
    it is a fault only if rounding cannot explain it.
    """

    def __init__(self, watched: Watched, topology: Topology, ranks: Collectives) -> None:
        self._watched = watched
        self._topology = topology
        self._ranks = ranks
        self._shown_equal: set[str] | None = None
        """Where no collective keeps them so, a replica is what is still equal after some training."""
        self._drifts: dict[str, Drift] = {}
        self._has_told_of_rounding = False
        self.local_training = LocalTraining()

    def compare(self, step: int, agreed_at: int, trained: bool) -> Incident | None:
        """Return an incident if replicas differ by more than rounding. All ranks call this."""
        if self._ranks.size == 1:
            return None
        placed = self._placed()
        if self.local_training.is_seen:
            averaged = {key: (tensor, place) for key, (tensor, place) in placed.items() if place.is_averaged}
            are_equal = self._suspects(self._fingerprinted(averaged)) is None
            self.local_training.differed_at = None if are_equal else step
            return None
        presumed = {key for key, (_, place) in placed.items() if not place.is_averaged}
        is_learning = trained and self._shown_equal is None
        if not is_learning:
            left_out = presumed - (self._shown_equal or set())
            placed = {key: entry for key, entry in placed.items() if key not in left_out}
        tensors = {key: tensor for key, (tensor, _) in placed.items()}
        self._drifts = {key: self._drifts.get(key) or Drift() for key in tensors}
        replicas = self._fingerprinted(placed)
        suspects = self._suspects(replicas)
        if is_learning:
            self._shown_equal = presumed - set(suspects or ())
            suspects = suspects and [key for key in suspects if key not in presumed]
        gaps: dict[str, torch.Tensor | None] = {}
        if suspects is not None:
            sketches = {key: sketch(tensors[key]) for key in suspects}
            gaps = self._gaps(sketches, replicas)
            faulty = [
                key
                for key, gap in gaps.items()
                if gap is None or not self._drifts[key].explains(gap, tensors[key], step, agreed_at)
            ]
            if self._ranks.any(bool(faulty)):
                if self._ranks.any(self._explains_it_by_design(suspects, tensors)):
                    self._accept_local_training(step)
                    return None
                return self._incident(faulty, sketches, replicas, step, agreed_at)
            self._accept_rounding(suspects, presumed)
        for key, tensor in tensors.items():
            self._drifts[key].accept(gaps.get(key), tensor, trained=trained)
        return None

    def _gaps(
        self, sketches: dict[str, torch.Tensor], replicas: dict[str, _Replica]
    ) -> dict[str, torch.Tensor | None]:
        """Return how far each sketch lies from the mean of the other holders', or None if one lacks it."""
        led = [key for key in sketches if replicas[key].first_rank == self._ranks.rank]
        groups = [(key, rank) for rank, keys in enumerate(self._ranks.gather(led)) for key in keys]
        row_of = {group[0]: row for row, group in enumerate(groups) if _holds(replicas, *group)}
        if not groups:
            return dict.fromkeys(sketches)
        # The last column counts the holders.
        table = torch.zeros(len(groups), SKETCH_LENGTH + 1, dtype=torch.float64, device="cpu")
        for key in row_of.keys() & sketches.keys():
            table[row_of[key], :-1] = sketches[key]
            table[row_of[key], -1] = 1
        sums = table.new_tensor(self._ranks.sum(table.flatten().tolist())).view_as(table)
        gaps: dict[str, torch.Tensor | None] = dict.fromkeys(sketches)
        for key, mine in sketches.items():
            holders = replicas[key].holders
            if key in row_of and sums[row_of[key], -1] == holders:
                gaps[key] = mine - (sums[row_of[key], :-1] - mine) / (holders - 1)
        return gaps

    def _explains_it_by_design(self, suspects: list[str], tensors: dict[str, torch.Tensor]) -> bool:
        """A hook that has stopped averaging parts all weights, and a fault under one that averages a few."""
        trained = sum(tensor.requires_grad for tensor in tensors.values())
        is_widespread = 2 * len(suspects) > trained
        return self._topology.has_trained_alone() or (is_widespread and self._topology.may_skip_averaging())

    def _accept_local_training(self, step: int) -> None:
        self.local_training.is_seen = True
        self.local_training.differed_at = step
        if self._ranks.rank == 0:
            text = (
                "step %d: the ranks hold different weights, which is not taken for a fault. The script "
                "updates under `no_sync`, or has a communication hook that need not average, as in local SGD"
            )
            log.warning(text, step)

    def _accept_rounding(self, keys: list[str], presumed: set[str]) -> None:
        if self._shown_equal is not None:
            # With no common gradient, training may amplify a rounding error to any size.
            self._shown_equal -= presumed.intersection(keys)
        if keys and not self._has_told_of_rounding and self._ranks.rank == 0:
            text = "the replicas of %s differ, but by no more than rounding explains. Training goes on"
            log.warning(text, self._watched.label(keys[0]))
            self._has_told_of_rounding = True

    def _incident(
        self,
        faulty: list[str],
        sketches: dict[str, torch.Tensor],
        replicas: dict[str, _Replica],
        step: int,
        agreed_at: int,
    ) -> Incident:
        """Describe the first faulty tensor of the first rank that has one."""
        offer = [faulty[0], replicas[faulty[0]].first_rank, len(faulty)] if faulty else None
        key, first_rank, count = self._ranks.reduce(offer)
        mine = None
        if key in sketches and _holds(replicas, key, first_rank):
            mine = sketches[key].tolist()
        reports = self._ranks.gather([mine, self._ranks.host])
        ranks = odd_ranks({rank: values for rank, (values, _) in enumerate(reports) if values is not None})
        whose = "differs between ranks"
        if ranks:
            whose = f"on rank {', '.join(map(str, ranks))} differs from the others"
        message = compose(
            f"{self._watched.label(key)} {whose} by more than rounding explains",
            evidence=[
                f"{count} tensors differ in all" if count > 1 else "",
                f"the ranks still agreed at step {agreed_at}",
            ],
        )
        return Incident(
            step=step,
            kind=Kind.REPLICA_MISMATCH,
            message=message,
            rank=ranks[0] if ranks else None,
            host=reports[ranks[0]][1] if ranks else None,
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


def _holds(replicas: dict[str, _Replica], key: str, first_rank: int) -> bool:
    """Whether this rank is in the group that holds this tensor and begins with that rank."""
    return key in replicas and replicas[key].first_rank == first_rank


def _hash(key: str, fingerprint: int, rank: int) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((key, fingerprint, rank)).encode(), digest_size=8).digest())


def _bucket(key: str) -> int:
    return zlib.crc32(ascii(key).encode()) % _BUCKETS
