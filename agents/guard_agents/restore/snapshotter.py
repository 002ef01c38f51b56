"""Takes a snapshot on all ranks or on none, and copies no more than it has to."""

import logging
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from pydantic import ByteSize

from guard.config.schema import SnapshotConfig
from guard.system.device_errors import device_error
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.rank_tree import Reduction
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore.frozen import FrozenTensors
from guard_agents.restore.host_copy import Copies, bytes_of, copy_to_host, held_tensors, host_copy, is_strided
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.restore.memory_limit import spare_addresses
from guard_agents.restore.memory_tier import MOST_SNAPSHOTS, Cost, Image, MemoryTier, Reach, Snapshot
from guard_agents.restore.replica_split import ReplicaSplit, describe
from guard_agents.restore.shared_memory import Segment
from guard_agents.step.errors import quoted

log = logging.getLogger("guard")

T = TypeVar("T")

_AMPLE_BYTES = 1 << 26
"""By default, more snapshots than a rollback needs are kept only while all of them take no more."""
_ALWAYS_SPLIT_BYTES = 1 << 28
"""A smaller state is split only if the budget is tight, since finding the replicas takes a pass over it."""
_LARGEST = Reduction(lambda rows: [max(column) for column in zip(*rows, strict=True)])


class SnapshotFailed(Exception):
    """On every rank: one of them had no memory for it."""


class _CannotShare(SnapshotFailed):
    pass


class Snapshotter:
    """Fills the memory tier, within a budget that is the same on all ranks."""

    def __init__(self, config: SnapshotConfig, watched: Watched, ranks: Collectives) -> None:
        spare_addresses()
        self._ranks = ranks
        self._frozen = FrozenTensors(watched)
        self.time_share = config.time_share
        is_set = config.memory is not None
        self._most_bytes = -self._largest(-int(config.memory or 0) if is_set else -sys.maxsize)[0]
        """What each rank's snapshots may take however much is free."""
        self.tier = MemoryTier(ranks, self._most_bytes if is_set else _AMPLE_BYTES)
        self._may_split = ranks.size > 1 and self._most_bytes > 0
        self._told: set[tuple[int, bool]] = set()

    @property
    def frozen_keys(self) -> set[str]:
        """As of the last `take`, whether or not it had room."""
        return self._frozen.keys

    def take(self, step: int, tree: Tree, reach: Reach, *, is_timed: bool = False) -> Tree | None:
        """Copy a live tree, and return the copy. Returns None if the budget has no room."""
        try:
            try:
                return self._take(step, tree, reach, is_timed)
            except _CannotShare as error:
                log.warning("each rank keeps whole snapshots, since they cannot share memory: %s", error)
                self._may_split = False
            return self._take(step, tree, reach, is_timed)
        except SnapshotFailed:
            # A limit that the budget cannot see, such as that on overcommit, lies at what is held now.
            self.tier.forget_from(step)
            self._most_bytes = self._largest(self.tier.held_bytes // self.tier.ranks_on_node)[0]
            raise

    def _agree_on_budget(self) -> None:
        """Give all ranks the same list of snapshots, and the budget of the rank that has least room."""
        tier = self.tier
        tier.agree()
        share = (tier.held_bytes + MEMORY.room()) // tier.ranks_on_node
        tier.budget = max(0, min(self._most_bytes, -self._largest(-share)[0]))

    def _take(self, step: int, tree: Tree, reach: Reach, is_timed: bool) -> Tree | None:
        self._agree_on_budget()
        tensors, versions = held_tensors(tree), self._on_all(lambda: self._frozen.versions(tree))
        newest = self.tier.kept[-1].image if self.tier.kept else None
        known = newest.frozen if newest else {}
        copied_before = self.tier.kept[-1].cost.frozen_copied if self.tier.kept else 0
        frozen = {version: known[version] for version in versions.values() if version in known}
        del known, newest
        new = _Batch({key: tensors[key] for key, version in versions.items() if version not in frozen})
        own = _Batch({key: tensor for key, tensor in tensors.items() if key not in versions})
        if self._may_split and self._is_worth_splitting(own.cost, new.cost):
            for batch in (own, new):
                described = self._on_all(lambda: describe(tensors, batch.tensors))  # noqa: B023 (called at once)
                batch.split = ReplicaSplit(self._ranks, described)
        own_bytes, frozen_bytes, new_bytes, is_split = self._largest(
            own.cost,
            new.cost + sum(cost for _, cost in frozen.values()),
            new.cost,
            own.is_split or new.is_split,
        )
        cost = Cost(own_bytes, frozen_bytes, copied_before + new_bytes)
        self._tell(cost, is_split=bool(is_split))
        if not self.tier.has_room(cost):
            return None
        if dropped := self.tier.make_room(step, cost, reach, is_timed=is_timed):
            own.spare, own.spare_segment = list(dropped.own), dropped.segment
        del dropped
        for batch in (own, new) if own.split else ():
            self._on_all(batch.copy_shared, _CannotShare)

        def finish() -> Image:
            copies, fresh = own.copy_rest(), new.copy_rest()
            frozen.update({versions[key]: (copy, new.cost_of(key)) for key, copy in fresh.items()})
            copies |= {key: frozen[version][0] for key, version in versions.items()}
            segment = own.split.segment if own.split else None
            return Image(host_copy(tree, copies), frozen, own.private, segment)

        image = self._on_all(finish)
        self.tier.add(Snapshot(step, cost, image, is_timed))
        return image.tree

    def _is_worth_splitting(self, own: int, frozen: int) -> bool:
        is_tight = MOST_SNAPSHOTS * own + frozen > self.tier.budget
        return bool(self._largest(is_tight or own + frozen >= _ALWAYS_SPLIT_BYTES)[0])

    def _largest(self, *numbers: int) -> list[int]:
        largest: list[int] = self._ranks.reduce(list(numbers), _LARGEST)
        return largest

    def _on_all(self, work: Callable[[], T], failure: type[SnapshotFailed] = SnapshotFailed) -> T:
        results, problem = [], None
        try:
            results.append(work())
        except (MemoryError, OSError, RuntimeError) as error:  # torch's allocators raise the last
            if device_error(error):
                raise
            problem = quoted(error)
        if problem := self._ranks.reduce(problem):
            raise failure(problem)
        return results[0]

    def _tell(self, cost: Cost, *, is_split: bool) -> None:
        """Log the choice at the first snapshot, and when the state or the room has made it a new one."""
        budget = self.tier.budget
        fits = cost.own + cost.frozen <= budget
        count = min(self.tier.most_kept(cost), (budget - cost.frozen) // max(cost.own, 1)) if fits else 0
        if self._ranks.rank or (count, is_split) in self._told:
            return
        self._told.add((count, is_split))
        size = f"a snapshot takes {_size(cost.own)} on each rank"
        size += f", beside {_size(cost.frozen)} of frozen tensors that all share" if cost.frozen else ""
        size += ", with replicas split between the ranks of a node" if is_split else ""
        outcome = (
            "checkpoints are written in the background" if fits else "training waits for each checkpoint"
        )
        level = logging.INFO if fits or self._most_bytes == 0 else logging.WARNING
        source = "`snapshot.memory`" if budget == self._most_bytes else "a share of what the job leaves free"
        log.log(level, "%s. A budget of %s (%s) holds %s, so %s", size, _size(budget), source, count, outcome)


class _Batch:
    """Tensors whose copies live equally long, and so may lie in the same blocks of memory."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        self.tensors = tensors
        self.split: ReplicaSplit | None = None
        self.spare: list[torch.Tensor] = []
        self.spare_segment: Segment | None = None
        self.private: list[torch.Tensor] = []
        self._shared: Copies = {}

    @property
    def is_split(self) -> bool:
        return bool(self.split and self.split.slots)

    @property
    def cost(self) -> int:
        return sum(map(self.cost_of, self.tensors))

    def cost_of(self, key: int) -> int:
        size = bytes_of(self.tensors[key])
        return self.split.cost(key, size) if self.split else size

    def copy_shared(self) -> None:
        assert self.split is not None
        spare, self.spare_segment = self.spare_segment, None
        self._shared = self.split.fill(self.tensors, spare)

    def copy_rest(self) -> Copies:
        self.spare_segment = None
        rest = copy_to_host(
            [each for key, each in self.tensors.items() if key not in self._shared], self.spare
        )
        self.private = list(filter(is_strided, rest.values()))
        return self._shared | rest


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
