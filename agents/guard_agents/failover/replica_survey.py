"""Finds out, by the bits, which ranks can stand in for which, and who has to copy the model."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from guard.config import GuardConfig
from guard_agents.checkpoints.replicas import find_holders
from guard_agents.comm.collectives import Collectives
from guard_agents.failover.state_parts import StateParts
from guard_agents.failover.store import Role
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.restore import host_copy

log = logging.getLogger("guard")

_GROWTH = 16
"""The first update is surveyed, then the 16th, the 256th, and so on up to the longest interval."""
_LONGEST_INTERVAL = 256
"""Replicas that round differently may part at any time, and then each has to copy its own model."""
SLOTS = 2
"""Copies take turns in this many, since a death may fall inside one."""


class _Holding(NamedTuple):
    bits: str
    host: str
    size: int
    may_copy: bool


class ReplicaSurvey:
    """It waits for an update, since before one all ranks may look alike."""

    def __init__(
        self,
        config: GuardConfig,
        parts: StateParts,
        watched: Watched,
        ranks: Collectives,
        *,
        copies_outlive_ranks: bool,
        trains_alone: Callable[[], bool],
    ) -> None:
        """`trains_alone` tells whether this rank has updated without averaging, as in local SGD."""
        self._trains_alone = trains_alone
        self._found: list[_Holding] = []
        self._copies_outlive_ranks = copies_outlive_ranks
        self._may_be_alike = ranks.size > 1 and config.check_replicas and not watched.engines
        self._has_memory = config.snapshot.memory != 0
        self._parts = parts
        self._ranks = ranks
        self._updates_seen = 0
        self._last_count: int | None = None
        self._due_at = 1
        self.count = 0
        """Of the surveys made so far."""
        self.role = Role()
        self.may_copy = False
        self._state_bytes = 0
        self.size = 0
        self.bytes_on_host = 0
        """What the copies of all ranks take on this rank's host."""

    def before_step(self, updates: int, size_of: Callable[[Tree], int]) -> bool:
        """Make a survey if one is due, and return whether the role may be new. All ranks call this."""
        if self._last_count not in (None, updates):
            self._updates_seen += 1
        self._last_count = updates
        has_parted = self._may_be_alike and self._trains_alone()
        self._may_be_alike &= not has_parted
        if self._updates_seen < self._due_at:
            if has_parted and self._found:  # each rank can tell that by itself
                self._assign([each._replace(bits=_alone(rank)) for rank, each in enumerate(self._found)])
            return has_parted and bool(self._found)
        self.count += 1
        self._due_at = min(self._due_at * _GROWTH, self._due_at + _LONGEST_INTERVAL)
        self._assign([_Holding(*fields) for fields in self._ranks.gather(self._holding(size_of))])
        return True

    def _assign(self, found: list[_Holding]) -> None:
        self._found = found
        mine = found[self._ranks.rank]
        replicas = find_holders([holding.bits] for holding in found)[mine.bits]
        on_this_host = [rank for rank in replicas if found[rank].host == mine.host]
        self.size = mine.size
        beside_rank_0 = [rank for rank, holding in enumerate(found) if holding.host == found[0].host]
        elsewhere = [rank for rank in replicas if rank not in beside_rank_0]
        is_on_one_host = on_this_host == replicas
        # Where a copy dies with its rank, and no other host has the model, a second rank keeps one too.
        holders = 2 if is_on_one_host and not self._copies_outlive_ranks else 1
        self.role = Role(
            has_replicas=len(replicas) > 1,
            holds_model=self._ranks.rank in on_this_host[:holders],
            is_on_one_host=is_on_one_host,
            every_model_has_replicas=min(Counter(holding.bits for holding in found).values()) > 1,
            stands_in_for=tuple(beside_rank_0) if self._ranks.rank in elsewhere[:1] else (),
            state_bytes=self._state_bytes,
        )
        self.may_copy = all(holding.may_copy for holding in found)
        self.bytes_on_host = _bytes_on(mine.host, found, self._copies_outlive_ranks)

    def _holding(self, size_of: Callable[[Tree], int]) -> _Holding:
        holding = _Holding(_alone(self._ranks.rank), self._ranks.host, self.size, may_copy=False)
        try:
            self._parts.reassess()
            model = self._parts.model()
            self._state_bytes = host_copy.size_of(model)
            holding = holding._replace(size=size_of(model))
            if self._may_be_alike:
                holding = holding._replace(bits=self._parts.digest(model))
            holding = holding._replace(may_copy=self._has_memory)
        except Exception as error:
            log.debug("the state cannot be surveyed: %r", error)
        return holding


def _alone(rank: int) -> str:
    """Return what stands for the bits of a rank that is nobody's replica."""
    return f"rank {rank}"


def _bytes_on(host: str, found: list[_Holding], copies_outlive_ranks: bool) -> int:
    """A model that no other host has takes twice the room: for a neighbour's, or for a second rank's copy."""
    models = {(each.bits, each.host): each.size for each in found}
    hosts_of = Counter(bits for bits, _ in models)
    has_neighbour = len({place for _, place in models}) > 1
    total = 0
    for (bits, place), size in models.items():
        if place == host:
            is_doubled = hosts_of[bits] == 1 and (has_neighbour or not copies_outlive_ranks)
            total += SLOTS * size * (2 if is_doubled else 1)
    return total
