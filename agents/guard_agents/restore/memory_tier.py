"""Restore points in host memory: which are kept, and which go first when the job needs the room."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from guard.records import Overrides
from guard_agents.checkpoints.retention import needed
from guard_agents.comm.collectives import Collectives
from guard_agents.model.state_tree import Tree
from guard_agents.restore.frozen import Version
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.restore.shared_memory import Segment
from guard_agents.restore.tier import RestorePoint, Tier

MOST_SNAPSHOTS = 8
NEEDED_SNAPSHOTS = 3
"""The most that the retention rule asks for."""


class Cost(NamedTuple):
    """The bytes of a snapshot, on the rank that has most."""

    own: int
    frozen: int = 0
    """It shares these with its neighbours, but for those that changed in between."""
    frozen_copied: int = 0
    """A running total, over this snapshot and those that it descends from."""


class Reach(NamedTuple):
    """How far back a rollback may go, in steps."""

    floor: int = 0
    """It never goes to before this one."""
    horizon: int = 0
    """It may go back to here, if a fault keeps coming back."""
    settled_before: int = 0
    """No fault is expected to have begun before this one."""
    rising_since: int | None = None
    """The onset of a rise of the loss that has had no verdict yet."""


@dataclass(frozen=True)
class Image:
    """A copy of the state in host memory."""

    tree: Tree
    frozen: dict[Version, tuple[torch.Tensor, int]] = field(default_factory=dict)
    """Each copy, and what it costs this rank. Later snapshots share them, so they are never written to."""
    own: list[torch.Tensor] = field(default_factory=list)
    """Once it is dropped, the next snapshot can be written into these and into `segment`."""
    segment: Segment | None = None


@dataclass(eq=False)
class Snapshot:
    """An entry in the tier's list, which is the same on all ranks."""

    step: int
    cost: Cost
    image: Image | None
    """None once this rank has given it up for lack of memory, which another thread may do at any time."""
    is_timed: bool = False
    """The clock called for it, so another run of the same job has none at this step."""


class MemoryTier(Tier):
    """Snapshots in this process, oldest first. Given the same calls, every rank lists the same steps.

    A rank that runs short of memory frees images at once. The list stays as it is until all ranks `agree`.
    """

    is_trusted = True

    def __init__(self, ranks: Collectives, ample_bytes: int) -> None:
        """Snapshots beyond those that a rollback needs are kept only while all take `ample_bytes` or less."""
        self._ranks = ranks
        self._ample_bytes = ample_bytes
        self._reach = Reach()
        self._lent: Snapshot | None = None
        self._recall: Callable[[], None] | None = None
        self.ranks_on_node = ranks.gather(ranks.host).count(ranks.host)
        self.budget = 0
        """What the snapshots of each rank may take, as the ranks last agreed."""
        self.kept: list[Snapshot] = []

    def points(self, overrides: Overrides) -> list[RestorePoint]:
        self.agree()
        return [RestorePoint(snapshot.step) for snapshot in reversed(self.kept)]

    def read(self, point: RestorePoint, like: Callable[[], Tree]) -> Tree | None:
        image = next(snapshot.image for snapshot in self.kept if snapshot.step == point.step)
        if self._ranks.any(image is None):
            return None
        assert image is not None
        return image.tree

    def on_restore(self, step: int) -> None:
        self.forget_from(step + 1)

    def agree(self) -> None:
        """Forget on all ranks the snapshots that any has given up. This is a collective."""
        if self.kept:
            losses = self._ranks.sum([snapshot.image is None for snapshot in self.kept])
            self.kept = [snapshot for snapshot, lost in zip(self.kept, losses, strict=True) if not lost]

    @property
    def held_bytes(self) -> int:
        held = [snapshot for snapshot in self._with_lent(self.kept) if snapshot.image is not None]
        return self.ranks_on_node * _bytes_of([snapshot.cost for snapshot in held])

    def give_way(self) -> bool:
        """Free the image that is needed least. The oldest and then the newest that are needed go last.

        After those, a write to storage is called off for the sake of the image that it holds.
        """
        held = [snapshot for snapshot in self.kept if snapshot.image is not None]
        needed_steps = self._needed_steps([snapshot.step for snapshot in held])
        order = [snapshot for snapshot in held if snapshot.step not in needed_steps]
        wanted = [snapshot for snapshot in held if snapshot.step in needed_steps]
        order += [*wanted[1:-1], *wanted[:1], *wanted[-1:]]
        for snapshot in order:
            if snapshot is not self._lent:
                snapshot.image = None
                return True
        lent, recall = self._lent, self._recall
        if lent is None or lent.image is None or recall is None:
            return False
        lent.image = None
        recall()
        return True

    @property
    def thinned_before(self) -> int:
        """The oldest snapshot, where only a few are kept. A rollback takes no margin beyond it."""
        fixed = [snapshot for snapshot in self.kept if not snapshot.is_timed]
        if fixed and self.most_kept(fixed[-1].cost) < MOST_SNAPSHOTS:
            return fixed[0].step
        return 0

    def most_kept(self, cost: Cost) -> int:
        """Return how many snapshots of this size are kept where the budget has room for them."""
        return min(max(self._ample_bytes // max(cost.own, 1), NEEDED_SNAPSHOTS), MOST_SNAPSHOTS)

    def has_room(self, cost: Cost) -> bool:
        """Return whether a snapshot would fit if all went that may go."""
        return self._held([], cost) <= self.budget

    def make_room(self, step: int, cost: Cost, reach: Reach, *, is_timed: bool) -> Image | None:
        """Drop snapshots until the next fits. Returns the image of one, whose memory can be reused.

        Timed snapshots displace no other while the budget lasts, so the same steps are kept in every run.
        """
        self._reach = reach
        dropped = [each for each in self.kept if each.is_timed or not reach.floor <= each.step < step]
        self.kept = [snapshot for snapshot in self.kept if snapshot not in dropped]
        is_free = is_timed and self._held(self.kept, cost) <= self.budget
        while not is_free and (victim := self._dispensable(step, cost)) is not None:
            self.kept.remove(victim)
            dropped.append(victim)
        return next((snapshot.image for snapshot in reversed(dropped) if snapshot is not self._lent), None)

    def add(self, snapshot: Snapshot) -> None:
        self.kept.append(snapshot)
        MEMORY.add(self)

    def lend_newest(self, recall: Callable[[], None] | None = None) -> None:
        """Keep the newest snapshot's memory from being reused during a write, which `recall` ends."""
        self._recall = recall
        self._lent = self.kept[-1]

    def take_back_lent(self) -> None:
        self._lent = None

    def forget_before(self, step: int) -> None:
        self.kept = [snapshot for snapshot in self.kept if snapshot.step >= step]

    def forget_from(self, step: int) -> None:
        self.kept = [snapshot for snapshot in self.kept if snapshot.step < step]

    def clear(self) -> None:
        """Free all snapshots, since training has ended."""
        self.kept = []
        self._lent = None
        MEMORY.remove(self)

    def _with_lent(self, kept: list[Snapshot]) -> list[Snapshot]:
        lent = self._lent
        return list(kept) if lent is None or lent in kept else [lent, *kept]

    def _held(self, kept: list[Snapshot], cost: Cost) -> int:
        return _bytes_of([*(snapshot.cost for snapshot in self._with_lent(kept)), cost])

    def _needed_steps(self, steps: list[int]) -> list[int]:
        reach = self._reach
        settled = sum(step <= reach.settled_before for step in steps)
        next_in_line = settled
        if reach.rising_since is not None:  # the last before the onset is the one to compare with and go to
            next_in_line = max(settled, sum(step <= reach.rising_since for step in steps) - 1)
        return needed(steps[:settled], steps[next_in_line:])

    def _dispensable(self, step: int, cost: Cost) -> Snapshot | None:
        """Prefer to keep the oldest that a rollback could need, and the rest ever denser towards now."""
        horizon = self._reach.horizon
        if len(self.kept) > 2 and self.kept[2].step <= horizon:
            return self.kept[0]
        most = self.most_kept(cost)
        is_full = self._held(self.kept, cost) > self.budget
        if len(self.kept) < most and not is_full:
            return None
        steps = [snapshot.step for snapshot in self.kept] + [step]

        def gap_it_would_leave(place: int) -> float:
            if place == 0:
                return 0 if steps[1] <= horizon else float("inf")
            return (steps[place + 1] - steps[place - 1]) / (step - steps[place - 1])

        # Dropping a lent snapshot frees no memory. Otherwise the storage's speed must not sway the choice.
        places = [place for place, each in enumerate(self.kept) if not (is_full and each is self._lent)]
        if len(self.kept) < MOST_SNAPSHOTS:  # with so few, the gaps alone would let none grow old enough
            needed_steps = self._needed_steps(steps)
            places = [place for place in places if steps[place] not in needed_steps] or places
        return self.kept[min(places, key=gap_it_would_leave)] if places else None


def _bytes_of(costs: list[Cost]) -> int:
    chain = sorted(costs, key=lambda cost: cost.frozen_copied)
    changed = (min(b.frozen, b.frozen_copied - a.frozen_copied) for a, b in pairwise(chain))
    return sum(cost.own for cost in costs) + (chain[0].frozen if chain else 0) + sum(changed)
