"""Replicas that should be equal on all ranks, and are not."""

import zlib
from collections import Counter
from typing import Any

import torch

from guard.records import Incident, Kind
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.parallel.layout import Placement
from guard_agents.parallel.topology import Topology
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import is_sharded


class ReplicaCheck:
    """Compares fingerprints of the tensors that several ranks hold."""

    def __init__(self, watched: Watched, topology: Topology, ranks: Collectives) -> None:
        self._watched = watched
        self._topology = topology
        self._ranks = ranks
        self._shown_equal: set[str] | None = None
        """With no layout to say so, a replica is what is still equal after some training."""

    @collective
    def compare(self, step: int, agreed_at: int, trained: bool) -> Incident | None:
        if self._ranks.size == 1:
            return None
        declared = {key: place for key, place in self._topology.placements().items() if not place.is_shard}
        if not (declared or trained):
            return None
        tensors, peers = self._declared(declared) if declared else self._presumed()
        prints = dict(zip(tensors, fingerprints(tensors.values()), strict=True))
        digests = self._ranks.gather([peers, zlib.crc32(repr(prints).encode())])
        odd: dict[str, list[int] | None] = {}
        if any(digests[peer][1] != digest for group, digest in digests for peer in group):
            odd = _odd_ones(self._ranks.gather(prints), [group for group, _ in digests])
        if not declared and self._shown_equal is None:
            self._shown_equal, odd = set(tensors) - set(odd), {}
        if not odd:
            return None
        key, ranks = next(iter(odd.items()))
        hosts = self._ranks.gather(self._ranks.host)
        whose = (
            f"on rank {', '.join(map(str, ranks))} differs from the others"
            if ranks
            else "differs between ranks"
        )
        more = f", as do {len(odd) - 1} more tensors" if len(odd) > 1 else ""
        return Incident(
            step=step,
            kind=Kind.REPLICA_MISMATCH,
            message=f"{self._watched.label(key)} {whose}{more}; they were equal at step {agreed_at}",
            rank=ranks[0] if ranks else None,
            host=hosts[ranks[0]] if ranks else None,
            where=self._watched.where(key),
        )

    def _declared(self, placements: dict[str, Placement]) -> tuple[dict[str, torch.Tensor], list[int]]:
        """The tensors, and the ranks that hold the same ones."""
        peers = next(iter(placements.values())).replicas
        parameters = self._watched.parameters
        tensors = {key: parameters[key] for key, place in placements.items() if place.replicas == peers}
        for found in user_masks(self._watched):
            if found.key in tensors:
                tensors[found.key.removesuffix("_orig") + "_mask"] = found.mask
        return tensors, list(peers)

    def _presumed(self) -> tuple[dict[str, torch.Tensor], list[int]]:
        known = self._shown_equal
        tensors = {
            key: tensor
            for key, tensor in self._watched.parameters.items()
            if not is_sharded(tensor) and (known is None or key in known)
        }
        return tensors, list(range(self._ranks.size))


def _odd_ones(prints: list[dict[str, Any]], groups: list[list[int]]) -> dict[str, list[int] | None]:
    """Each tensor that differs, with the ranks outside the majority if there is one."""
    odd: dict[str, list[int] | None] = {}
    for group in dict.fromkeys(map(tuple, groups)):
        for key in dict.fromkeys(key for rank in group for key in prints[rank]):
            values = {rank: prints[rank].get(key) for rank in group}
            usual, count = Counter(values.values()).most_common(1)[0]
            if count < len(group):
                odd[key] = (
                    [rank for rank in group if values[rank] != usual] if 2 * count > len(group) else None
                )
    return odd
