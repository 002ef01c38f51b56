"""Restore points in host memory, within a budget in bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from guard.records import Overrides
from guard_agents.model.state_tree import Tree
from guard_agents.restore.frozen import Version
from guard_agents.restore.shared_memory import Segment
from guard_agents.restore.tier import RestorePoint, Tier

MOST_SNAPSHOTS = 8


class Cost(NamedTuple):
    """The bytes of a snapshot, on the rank that has most."""

    own: int
    frozen: int = 0
    """It shares these with its neighbours, but for those that changed in between."""
    frozen_copied: int = 0
    """A running total, over this snapshot and those that it descends from."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of the state in host memory."""

    step: int
    tree: Tree
    cost: Cost
    frozen: dict[Version, tuple[torch.Tensor, int]] = field(default_factory=dict)
    """Each copy, and what it costs this rank. Later snapshots share them, so they are never written to."""
    own: list[torch.Tensor] = field(default_factory=list)
    """Once it is dropped, the next snapshot can be written into these and into `segment`."""
    segment: Segment | None = None
    is_timed: bool = False
    """The clock called for it, so another run of the same job has none at this step."""


class MemoryTier(Tier):
    """Snapshots in this process, oldest first. Given the same calls, every rank keeps the same steps."""

    is_trusted = True

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.kept: list[Snapshot] = []
        self.lent: Snapshot | None = None
        """Being written to disk, so its memory is neither free nor reusable."""

    def points(self, overrides: Overrides) -> list[RestorePoint]:
        return [RestorePoint(snapshot.step) for snapshot in reversed(self.kept)]

    def read(self, point: RestorePoint, like: Callable[[], Tree]) -> Tree:
        return next(snapshot.tree for snapshot in self.kept if snapshot.step == point.step)

    def on_restore(self, step: int) -> None:
        self.forget_from(step + 1)

    def shrink(self, step: int) -> None:
        """Some rank had no memory for the snapshot of this step, so the budget is what they all held."""
        self.forget_from(step)
        self.budget = _bytes_of([snapshot.cost for snapshot in self.kept])

    def has_room(self, cost: Cost) -> bool:
        """If all went that may go."""
        return self._held([], cost) <= self.budget

    def make_room(self, step: int, cost: Cost, horizon: int, *, is_timed: bool) -> Snapshot | None:
        """Drop snapshots until the next fits. Returns one that was dropped, whose memory can be reused.

        A snapshot from before step `horizon` is kept for as long as there is room for a second one. Timed
        snapshots displace no other while the budget lasts, so the same steps are kept in every run.
        """
        dropped = [snapshot for snapshot in self.kept if snapshot.step >= step or snapshot.is_timed]
        self.kept = [snapshot for snapshot in self.kept if snapshot not in dropped]
        is_free = is_timed and self._held(self.kept, cost) <= self.budget
        while not is_free and (victim := self._dispensable(step, cost, horizon)) is not None:
            self.kept.remove(victim)
            dropped.append(victim)
        return next((snapshot for snapshot in reversed(dropped) if snapshot is not self.lent), None)

    def _held(self, kept: list[Snapshot], cost: Cost) -> int:
        held = kept if self.lent is None or self.lent in kept else [self.lent, *kept]
        return _bytes_of([*(snapshot.cost for snapshot in held), cost])

    def _dispensable(self, step: int, cost: Cost, horizon: int) -> Snapshot | None:
        """Prefer to keep the oldest that a rollback could need, and the rest ever denser towards now."""
        if len(self.kept) > 2 and self.kept[2].step <= horizon:
            return self.kept[0]
        if len(self.kept) < MOST_SNAPSHOTS and self._held(self.kept, cost) <= self.budget:
            return None
        steps = [snapshot.step for snapshot in self.kept] + [step]

        def gap_it_would_leave(place: int) -> float:
            if place == 0:
                return 0 if steps[1] <= horizon else float("inf")
            return (steps[place + 1] - steps[place - 1]) / (step - steps[place - 1])

        # Dropping a lent snapshot frees no memory. Otherwise the storage's speed must not sway the choice.
        is_full = self._held(self.kept, cost) > self.budget
        places = [place for place, each in enumerate(self.kept) if not (is_full and each is self.lent)]
        return self.kept[min(places, key=gap_it_would_leave)] if places else None

    def forget_before(self, step: int) -> None:
        self.kept = [snapshot for snapshot in self.kept if snapshot.step >= step]

    def forget_from(self, step: int) -> None:
        self.kept = [snapshot for snapshot in self.kept if snapshot.step < step]


def _bytes_of(costs: list[Cost]) -> int:
    chain = sorted(costs, key=lambda cost: cost.frozen_copied)
    changed = (min(b.frozen, b.frozen_copied - a.frozen_copied) for a, b in pairwise(chain))
    return sum(cost.own for cost in costs) + (chain[0].frozen if chain else 0) + sum(changed)
