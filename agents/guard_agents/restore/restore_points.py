"""Makes restore points, and goes back to the best one that any tier has."""

import time
from collections.abc import Callable, Sequence

from guard.detectors.horizons import RECENT_STEPS
from guard.records import Kind
from guard.text.messages import compose
from guard_agents.checkpoints.disk_budget import Worth
from guard_agents.checkpoints.store import CheckpointUnreachable
from guard_agents.comm.barrier import Agreed, Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.model.state_tree import Tree
from guard_agents.restore.host_copy import uncopied
from guard_agents.restore.memory_tier import Reach
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.restore.schedule import SnapshotSchedule
from guard_agents.restore.snapshotter import SnapshotFailed, Snapshotter
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.restore.tier import RestorePoint, Tier
from guard_agents.restore.verification import Verifier
from guard_agents.step.detectors import Detectors
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.progress import Progress
from guard_agents.tensors.shards import as_shard
from guard_agents.tensors.trees import copy_tree, same

SNAPSHOTS = Part("taking of snapshots", "A rollback goes to a checkpoint, and training waits for each save")
CHECKPOINTS = Part("writing of checkpoints", "The guard saves nothing more, so a restart goes back further")


class NoRestorePoint(Agreed):
    """An update has landed, and no sound restore point is left."""


class RestorePoints:
    """The run's snapshots and checkpoints, whichever tier holds them."""

    def __init__(
        self,
        barrier: Barrier,
        storage: StorageTier,
        state: RunState,
        verifier: Verifier,
        progress: Progress,
        detectors: Detectors,
        finiteness: FinitenessCheck,
        coordinator: CoordinatorClient,
        ranks: Collectives,
        snapshotter: Snapshotter,
        left_by_earlier_starts: Callable[[], Sequence[Tier]],
    ) -> None:
        self._barrier = barrier
        self._left_by_earlier_starts = left_by_earlier_starts
        self._snapshotter, self._memory = snapshotter, snapshotter.tier
        self._storage = storage
        storage.on_close = self._memory.clear
        self._tiers: Sequence[Tier] = (self._memory, storage)
        """Nearest first."""
        self._state = state
        self._verifier = verifier
        self._progress = progress
        self._detectors = detectors
        self._finiteness = finiteness
        self._coordinator = coordinator
        self._ranks = ranks
        self._schedule = SnapshotSchedule(snapshotter.time_share)
        self._timed_checkpoints: set[int] = set()
        """The steps of the checkpoints that the clock called for, which lie elsewhere in another run."""
        self._scripts_save = 0
        """The step of the last checkpoint that a script which owns its loop has written on this rank."""
        self._horizon = 0
        """A restore point at or before this step is kept, however many later ones there are."""

    @property
    def newest_step(self) -> int:
        return self._memory.kept[-1].step if self._memory.kept else self._storage.saved_step

    def start_afresh(self) -> None:
        """The model has other parameters now, or the data is other data: nothing older can be restored."""
        self._progress.floor = self._progress.index
        self._storage.start_afresh()
        self._detectors.expect_change()  # so that no rise is dated to before here

    @property
    def snapshot_is_due(self) -> bool:
        """Whether the schedule has a snapshot before the next step. All ranks get the same answer."""
        return self._schedule.is_due_at(self._progress.index)

    @property
    def checkpoint_is_scheduled(self) -> bool:
        """Whether `checkpoint.every` has one before the next step. All ranks get the same answer."""
        return self._storage.is_due(self._progress.index) and self._barrier.is_on(CHECKPOINTS)

    @property
    def checkpoint_is_due(self) -> bool:
        """Whether one is scheduled, or this rank's clock calls for one."""
        return self.checkpoint_is_scheduled or self._storage.time_is_up

    @property
    def is_half_restored(self) -> bool:
        """Whether a restore has raised, and left the state a mixture of two steps."""
        return self._state.is_half_restored

    @property
    def has_time_for_snapshot(self) -> bool:
        """Whether `snapshot.time_share` has room for one, by this rank's clock."""
        return not self._state.goes_forward and self._schedule.has_time(self._progress.index)

    def snapshot(self, *, is_timed: bool = False) -> Tree | None:
        """Copy the state to host memory, if there is room. One that `is_timed` lasts until the next."""
        return self._barrier.together(SNAPSHOTS, self._snapshot, is_timed)

    def _snapshot(self, is_timed: bool) -> Tree | None:
        started, step = time.monotonic(), self._progress.index
        detectors = self._detectors
        onset = detectors.rising_since
        if onset is not None:  # the point before a first rise is kept anyway, as the last settled one
            onset = detectors.second_onset(onset, step) or onset
        reach = Reach(self._progress.floor, self._horizon, detectors.settled_before, onset)
        try:
            snapshot = self._snapshotter.take(step, self._state.capture(), reach, is_timed=is_timed)
        except SnapshotFailed as problem:
            text = compose(
                f"no snapshot could be taken in memory ({problem})",
                action="fewer are kept from now on, so a rollback may lose more steps",
                advice="free some host memory, or lower `snapshot.memory`",
            )
            self._coordinator.warn(Kind.CHECKPOINT_FAILED, step, text, topic="snapshot")
            snapshot = None
        self._memory.forget_before(self._progress.floor)
        self._schedule.note_snapshot(step, time.monotonic() - started)
        return snapshot

    def save(self, *, final: bool = False, is_timed: bool = False) -> bool:
        """Begin a checkpoint. A `final` one is waited for. Returns whether one is known to be whole."""
        return bool(self._barrier.together(CHECKPOINTS, self._save, final, is_timed))

    def _save(self, final: bool, is_timed: bool) -> bool:
        progress, storage = self._progress, self._storage
        if not final and not storage.make_way():
            storage.leave_out(progress.index)
            return False
        self.collect()
        if is_timed:
            self._timed_checkpoints.add(progress.index)
        proof = self._verifier.entries()
        snapshot = self.snapshot(is_timed=is_timed)
        if snapshot is not None and not final and self._snapshot_is_enough():
            storage.count_from(progress.index)
            return False
        tree = snapshot or uncopied(self._state.capture())
        self._start_writing({**tree, "run": {**tree["run"], **proof}}, progress.index, final=final)
        if snapshot is not None:
            self._memory.lend_newest(None if final else storage.call_off)
        if final:
            return self.collect()
        # With no snapshot the tree shares memory with the model, so training cannot go on beside it.
        return snapshot is None and storage.collect(abandon=not storage.make_way())

    def _snapshot_is_enough(self) -> bool:
        """Tell whether nothing would read a checkpoint, as the script resumes from its own files."""
        if not self._state.goes_forward or self._storage.is_asked_for:
            return False
        self.note_scripts_save(max(self._ranks.gather(self._scripts_save)))
        return self._storage.last_step is None or self._scripts_save > 0

    def note_scripts_save(self, step: int) -> None:
        """A script that owns its loop has saved this step itself. Any one rank may call this."""
        self._scripts_save = step
        self._storage.count_as_safe(step)

    def _start_writing(self, tree: Tree, step: int, *, final: bool) -> None:
        exempt, frozen = self._finiteness.exempt, self._snapshotter.frozen_keys
        # A script that owns its loop resumes from its own files, so ours serve only rollbacks until it ends.
        worth = Worth.WAY_BACK if self._state.goes_forward and not final else Worth.LAST
        revision = self._progress.overrides.revision
        self._storage.start(tree, step, revision, exempt, frozen, final=final, worth=worth)

    def save_from_before(self, onset: int) -> None:
        """Write the last snapshot from before a rise to storage, so that a restart can still go back there.

        Every rank calls this, when the script or its trainer has saved during that rise.
        """
        self._barrier.together(CHECKPOINTS, self._save_from_before, onset)

    def _save_from_before(self, onset: int) -> None:
        if not self._storage.make_way():
            return
        self.collect()
        older = self._points_up_to(onset)
        if not older:
            return
        tier, point = older[0]
        if any(saved.step >= point.step for saved in self._storage.points(self._progress.overrides)):
            return
        tree = self._read(tier, point)
        if tree is not None:
            self._start_writing(tree, point.step, final=False)
            self._storage.collect(abandon=not self._storage.make_way())

    def newest_healthy(self) -> int | None:
        """Return the step that an operator's rollback goes to, unless it names one."""
        if not self._state.goes_forward or self._storage.is_asked_for:
            return self._storage.newest_healthy(self._progress.overrides)
        settled = self._detectors.settled_before
        older = self._points_up_to(settled) if settled else []
        return older[0][1].step if older else None

    def collect(self) -> bool:
        """End the save in flight. Returns whether there was one, and it is whole."""
        is_whole = self._storage.collect()
        self._memory.take_back_lent()
        return is_whole

    def review(self, settled_before: int | None = None) -> None:
        """Let go of what no rollback will need, and call healthy what training has stayed well after."""
        settled = self._detectors.settled_before if settled_before is None else settled_before
        self._horizon = max(self._horizon, self._detectors.settled_before - RECENT_STEPS)
        self._storage.review(self._progress.overrides, settled)

    def earliest(self, onset: int) -> int | None:
        """How far back the policy may send a run whose fault began at `onset`.

        Older snapshots are there by luck of timing, and to count on them would make the remedy depend on it.
        """
        if self._storage.make_way():
            self.collect()
        oldest = min((point.step for _, point in self._points()), default=None)
        horizon = max(self._horizon, self._memory.thinned_before)
        return None if oldest is None else max(oldest, min(horizon, onset))

    def resume(self, since: int) -> Tree | None:
        """Read the newest sound restore point from that step on. At step 0 the script's own start wins."""
        self._storage.warn_of_unreadable()
        for tier, point in self._points(self._left_by_earlier_starts()):
            if point.step < max(since, 1) or (tree := tier.read(point, self._like)) is None:
                continue
            self._storage.resume_at(point.step, is_saved=tier is self._storage)
            return tree
        return None

    def go_back(self, step: int, scope: Scope = Scope.HISTORY) -> Tree | None:
        """Restore the newest sound point at or before `step`. None if there is none."""
        # A replay trains up to the same bits from any point.
        for tier, point in self._points_up_to(step, takes_timed=scope is not Scope.HISTORY):
            if (tree := self._read(tier, point)) is None:
                continue
            self._state.restore(tree, scope)
            if not tier.is_trusted:
                self._verifier.verify(tree)
            if not self._ranks.any(not self._finiteness.model_is_finite()):
                for each in self._tiers:
                    each.on_restore(point.step)
                if scope is Scope.HISTORY:
                    self._storage.count_from(point.step)
                self._schedule.note_restore(point.step)
                return tree
        return None

    def read(self, step: int) -> Tree | None:
        """The newest point at or before `step`, without going back to it."""
        trees = (self._read(tier, point) for tier, point in self._points_up_to(step))
        return next(filter(None, trees), None)

    def restore_more(self, tree: Tree, scope: Scope) -> None:
        """After `go_back` to a smaller scope."""
        self._state.restore_more(tree, scope)

    def _points(self, more: Sequence[Tier] = ()) -> list[tuple[Tier, RestorePoint]]:
        """Newest first, and of equal ones the nearest."""
        found = [
            (tier, point) for tier in (*more, *self._tiers) for point in tier.points(self._progress.overrides)
        ]
        usable = [(tier, point) for tier, point in found if point.step >= self._progress.floor]
        return sorted(usable, key=lambda pair: -pair[1].step)

    def _points_up_to(self, step: int, *, takes_timed: bool = False) -> list[tuple[Tier, RestorePoint]]:
        """Newest first. Timed ones come last, or a fault's outcome would depend on the machine's speed."""
        older = [(tier, point) for tier, point in self._points() if point.step <= step]
        if takes_timed:
            return older
        timed: set[tuple[Tier, int]] = {
            (self._memory, each.step) for each in self._memory.kept if each.is_timed
        }
        # An operator may ask for the very step of a checkpoint.
        timed |= {(self._storage, each) for each in self._timed_checkpoints if each != step}
        return sorted(older, key=lambda pair: (pair[0], pair[1].step) in timed)

    def _read(self, tier: Tier, point: RestorePoint) -> Tree | None:
        try:
            return tier.read(point, self._like)
        except CheckpointUnreachable as error:
            text = compose(f"a checkpoint cannot be read: {error}", advice="check the run's storage")
            self._coordinator.warn(Kind.CHECKPOINT_FAILED, point.step, text)
            return None

    def _like(self) -> Tree:
        like: Tree = copy_tree(self._state.capture(), as_shard, same)
        return like
