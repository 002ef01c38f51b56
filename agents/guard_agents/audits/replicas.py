"""Replicas that should be equal on all ranks, and are not."""

import zlib
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from guard.records import Incident, Kind
from guard_agents.model.user_masks import user_masks
from guard_agents.step.runner import Stepper
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import is_sharded


class Replicas:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._ranks = stepper.ranks
        self.agreed_at = 0
        self._shown_equal: set[str] | None = None
        """With no DDP wrapper to say so, a replica is what is still equal after some training."""

    def compare(self, step: int, trained: bool) -> Incident | None:
        stepper = self._stepper
        if self._ranks.size == 1 or not (stepper.ddp.wrappers or trained):
            return None
        tensors, peers = self._replicated()
        prints = dict(zip(tensors, fingerprints(tensors.values()), strict=True))
        digests = self._ranks.gather([peers, zlib.crc32(repr(prints).encode())])
        odd: dict[str, list[int] | None] = {}
        if any(digests[peer][1] != digest for group, digest in digests for peer in group):
            odd = _odd_ones(self._ranks.gather(prints), [group for group, _ in digests])
        if not stepper.ddp.wrappers and self._shown_equal is None:
            self._shown_equal, odd = set(tensors) - set(odd), {}
        if not odd:
            self.agreed_at = step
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
            message=f"{stepper.watched.label(key)} {whose}{more}; they were equal at step {self.agreed_at}",
            rank=ranks[0] if ranks else None,
            host=hosts[ranks[0]] if ranks else None,
            where=stepper.watched.where(key),
        )

    def _replicated(self) -> tuple[dict[str, torch.Tensor], list[int]]:
        """The tensors, and the ranks that hold the same ones."""
        watched, wrappers = self._stepper.watched, self._stepper.ddp.wrappers
        if not wrappers:
            plain = {key: tensor for key, tensor in watched.parameters.items() if not is_sharded(tensor)}
            known = self._shown_equal
            return {key: plain[key] for key in plain if known is None or key in known}, list(
                range(self._ranks.size)
            )
        wrapped = {
            id(parameter)
            for wrapper in wrappers
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore and wrapper.process_group is wrappers[0].process_group
        }
        tensors = {
            key: each
            for key, each in watched.parameters.items()
            if id(each) in wrapped and not is_sharded(each)
        }
        for found in user_masks(watched):
            if found.key in tensors:
                tensors[found.key.removesuffix("_orig") + "_mask"] = found.mask
        return tensors, dist.get_process_group_ranks(wrappers[0].process_group)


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
