"""Takes a snapshot on all ranks or on none, and copies no more than it has to."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from pydantic import ByteSize

from guard.config.schema import SnapshotConfig
from guard.device_errors import device_error
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.rank_tree import Reduction
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore.frozen import FrozenTensors
from guard_agents.restore.host_copy import Copies, bytes_of, copy_to_host, held_tensors, host_copy, is_strided
from guard_agents.restore.memory_limit import host_memory
from guard_agents.restore.memory_tier import MOST_SNAPSHOTS, Cost, MemoryTier, Snapshot
from guard_agents.restore.replica_split import ReplicaSplit, describe
from guard_agents.restore.shared_memory import Segment
from guard_agents.step.errors import quoted

log = logging.getLogger("guard")

T = TypeVar("T")

_SHARE_OF_LIMIT, _SHARE_OF_FREE = 1 / 4, 1 / 2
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
        self._ranks = ranks
        self._frozen = FrozenTensors(watched)
        self.time_share = config.time_share
        budget, self._budget_source = (
            _default_budget(ranks) if config.memory is None else (int(config.memory), "`snapshot.memory`")
        )
        self.tier = MemoryTier(-self._largest(-budget)[0])
        self._may_split = ranks.size > 1 and self.tier.budget > 0
        self._told: tuple[int, bool] | None = None

    @property
    def frozen_keys(self) -> set[str]:
        """As of the last `take`, whether or not it had room."""
        return self._frozen.keys

    def take(self, step: int, tree: Tree, horizon: int, *, is_timed: bool = False) -> Snapshot | None:
        """Copy a live tree. None if the budget has no room."""
        try:
            try:
                return self._take(step, tree, horizon, is_timed)
            except _CannotShare as error:
                log.warning("each rank keeps whole snapshots, since they cannot share memory: %s", error)
                self._may_split = False
            return self._take(step, tree, horizon, is_timed)
        except SnapshotFailed:
            self.tier.shrink(step)
            raise

    def _take(self, step: int, tree: Tree, horizon: int, is_timed: bool) -> Snapshot | None:
        tensors, versions = held_tensors(tree), self._on_all(lambda: self._frozen.versions(tree))
        known = self.tier.kept[-1].frozen if self.tier.kept else {}
        copied_before = self.tier.kept[-1].cost.frozen_copied if self.tier.kept else 0
        frozen = {version: known[version] for version in versions.values() if version in known}
        del known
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
        if dropped := self.tier.make_room(step, cost, horizon, is_timed=is_timed):
            own.spare, own.spare_segment = list(dropped.own), dropped.segment
        del dropped
        for batch in (own, new) if own.split else ():
            self._on_all(batch.copy_shared, _CannotShare)

        def finish() -> Snapshot:
            copies, fresh = own.copy_rest(), new.copy_rest()
            frozen.update({versions[key]: (copy, new.cost_of(key)) for key, copy in fresh.items()})
            copies |= {key: frozen[version][0] for key, version in versions.items()}
            segment = own.split.segment if own.split else None
            return Snapshot(step, host_copy(tree, copies), cost, frozen, own.private, segment, is_timed)

        self.tier.kept.append(self._on_all(finish))
        return self.tier.kept[-1]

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
        """At the first snapshot, and when the state has grown so that the choice is another."""
        budget = self.tier.budget
        fits = cost.own + cost.frozen <= budget
        count = min(MOST_SNAPSHOTS, (budget - cost.frozen) // max(cost.own, 1)) if fits else 0
        told, self._told = self._told, (count, is_split)
        if self._ranks.rank or told == self._told:
            return
        size = f"a snapshot takes {_size(cost.own)} on each rank"
        size += f", beside {_size(cost.frozen)} of frozen tensors that all share" if cost.frozen else ""
        size += ", with replicas split between the ranks of a node" if is_split else ""
        outcome = (
            "checkpoints are written in the background" if fits else "training waits for each checkpoint"
        )
        level = logging.INFO if fits or budget == 0 else logging.WARNING
        log.log(
            level,
            "%s. A budget of %s (%s) holds %s, so %s",
            size,
            _size(budget),
            self._budget_source,
            count,
            outcome,
        )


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


def _default_budget(ranks: Collectives) -> tuple[int, str]:
    memory, sharing = host_memory(), ranks.gather(ranks.host).count(ranks.host)
    budget = int(min(_SHARE_OF_LIMIT * memory.limit, _SHARE_OF_FREE * memory.free) / sharing)
    source = f"from the node's {_size(memory.limit)}, of which {_size(memory.free)} were free"
    return budget, source + (f", for {sharing} ranks" if sharing > 1 else "")


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
