"""Finds out, by the bits, which ranks can stand in for which, and who has to copy the model."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from guard.config import GuardConfig
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.failover.state_parts import StateParts
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore.memory_limit import host_memory

log = logging.getLogger("guard")

_GROWTH = 16
"""The first update is surveyed, then the 16th, the 256th and so on."""
_SHARE_OF_LIMIT, _SHARE_OF_FREE = 1 / 4, 1 / 2
_SLOTS = 2


class _Holding(NamedTuple):
    bits: str
    host: str
    size: int
    room: float


class ReplicaSurvey:
    """It waits for an update, since before one all ranks may look alike."""

    def __init__(self, config: GuardConfig, parts: StateParts, watched: Watched, ranks: Collectives) -> None:
        self._may_be_alike = ranks.size > 1 and config.check_replicas and not watched.engines
        self._has_memory = config.snapshot.memory != 0
        self._is_steady = None if config.pruning is None else False
        self._parts = parts
        self._ranks = ranks
        self._updates, self._last_count, self._next = 0, -1, 1
        self._bits: str | None = None
        self.replica = ""
        self.has_replicas = self.may_copy = self.holds_model = self.is_on_one_host = False
        self.size = 0

    @property
    def may_donate(self) -> bool:
        """Not if steps write to the model before their update, as pruning and a momentum encoder do."""
        return self.has_replicas and self._is_steady is True

    @collective
    def before_step(self, updates: int, size_of: Callable[[Tree], int]) -> bool:
        """Returns whether it has made the first survey."""
        self._updates += self._last_count not in (-1, updates)
        self._last_count, self._bits = updates, None
        if self._updates < self._next:
            return False
        self._next *= _GROWTH
        ranks, is_first, room = self._ranks, not self.replica, -1.0
        try:
            self._parts.reassess()
            model, memory = self._parts.model(), host_memory()
            self.size, self._bits = size_of(model), self._parts.replica(model) if self._may_be_alike else None
            if self._has_memory:
                room = min(_SHARE_OF_LIMIT * memory.limit, _SHARE_OF_FREE * memory.free)
        except Exception as error:
            log.debug("the state cannot be surveyed: %r", error)
        mine = _Holding(self._bits or f"rank {ranks.rank}", ranks.host, self.size, room)
        found = [_Holding(*each) for each in ranks.gather(mine)]
        alike = {rank: each.host for rank, each in enumerate(found) if each.bits == mine.bits}
        self.replica, self.has_replicas = f"like-{min(alike)}", len(alike) > 1
        self.holds_model = min(rank for rank, host in alike.items() if host == mine.host) == ranks.rank
        self.is_on_one_host = set(alike.values()) == {mine.host}
        if is_first:  # later, the copies count as memory in use
            self.may_copy = _fits(found)
            if not self.may_copy and self._has_memory and ranks.rank == 0:
                log.info("the hosts have no room for copies of the model beside the snapshots")
        return is_first

    def before_update(self) -> None:
        if self._bits is not None and self.has_replicas and self._is_steady is not False:
            self._is_steady = self._parts.replica(self._parts.model()) == self._bits
        self._bits = None


def _fits(found: list[_Holding]) -> bool:
    """A host has one copy of each model of its own in each slot, and as much for its neighbour."""
    models = {(each.bits, each.host): each.size for each in found}
    hosts_of, needed = Counter(bits for bits, _ in models), Counter[str]()
    has_neighbour = len({host for _, host in models}) > 1
    for (bits, host), size in models.items():
        needed[host] += _SLOTS * size * (2 if has_neighbour and hosts_of[bits] == 1 else 1)
    return all(needed[each.host] <= each.room for each in found)
