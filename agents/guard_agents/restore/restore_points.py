"""Both tiers of restore points: frequent ones in memory, and durable ones."""

import logging
import time

from guard.config import GuardConfig
from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState, Kind
from guard_agents.checkpoints.store import CheckpointUnreachable
from guard_agents.control.client import CoordinatorClient
from guard_agents.model.state_tree import Tree
from guard_agents.restore.run_state import RunState
from guard_agents.restore.snapshots import Snapshot, Snapshots, host_copy, size_of
from guard_agents.restore.storage_tier import Durable
from guard_agents.step.runner import Stepper
from guard_agents.tensors.shards import as_shard
from guard_agents.tensors.trees import copy_tree, same

log = logging.getLogger("guard")

MOST_STEPS_BETWEEN_SNAPSHOTS = 1000
_FREE_SECONDS_PER_STEP = 20e-6
_URGENT_TIME_SHARE = 0.05


class RestorePoints:
    def __init__(
        self, state: RunState, stepper: Stepper, config: GuardConfig, coordinator: CoordinatorClient
    ) -> None:
        self._state = state
        self._stepper = stepper
        self._ranks = stepper.ranks
        self._coordinator = coordinator
        self._time_share = config.snapshot.time_share
        self._snapshots = Snapshots(config.snapshot.memory)
        self.durable = Durable(config.checkpoint, stepper.ranks, coordinator)
        self._last_step, self._last_time, self._cost = 0, time.monotonic(), 0.0

    def start_afresh(self) -> None:
        """The model has other parameters now, or the data is other data: nothing older can be restored."""
        self._state.floor, self.durable.last_step = self._state.index, None
        self._stepper.trends.expect_change()  # so that no rise is dated to before here

    def snapshot_is_due(self, urgent: bool) -> bool:
        steps = self._state.index - self._last_step
        share = _URGENT_TIME_SHARE if urgent else self._time_share
        allowance = share * (time.monotonic() - self._last_time) + _FREE_SECONDS_PER_STEP * steps
        return allowance >= self._cost or steps >= MOST_STEPS_BETWEEN_SNAPSHOTS

    def snapshot(self) -> Snapshot | None:
        """None if there is no room."""
        started, tree = time.monotonic(), self._state.capture()
        size = max(self._ranks.gather(size_of(tree)))
        settled = self._stepper.trends.monitor.settled_before
        snapshot = self._snapshots.take(self._state.index, tree, size, settled)
        self._last_step, self._last_time = self._state.index, time.monotonic()
        self._cost = self._last_time - started
        return snapshot

    def save(self, *, wait: bool = False) -> CheckpointReport | None:
        """Begin a durable checkpoint. With `wait` it is the run's last, and is returned once verified."""
        state, durable = self._state, self.durable
        if not wait and not durable.make_way():
            durable.leave_out(state.index)
            return None
        self.collect()
        probe = {
            "probe": state.run_probe(),
            "probe_precision": state.overrides.settings_at(state.index).precision,
        }
        snapshot = self._snapshots.lent = self.snapshot()
        tree = snapshot.tree if snapshot else host_copy(state.capture(), share_host_memory=True)
        tree = {**tree, "run": {**tree["run"], **probe}}
        durable.start(tree, state.index, state.overrides.revision, self._stepper.soundness.exempt, final=wait)
        if wait:
            return self.collect()
        if snapshot is None:  # the tree shares memory with the model, so training cannot go on beside it
            return durable.collect(abandon=not durable.make_way())
        return None

    def collect(self) -> CheckpointReport | None:
        report = self.durable.collect()
        self._snapshots.lent = None
        return report

    def earliest(self) -> int | None:
        if self.durable.make_way():
            self.collect()
        steps = [snapshot.step for snapshot in self._snapshots.kept]
        steps += [report.step for report in self.durable.usable(self._state.overrides)]
        return min((step for step in steps if step >= self._state.floor), default=None)

    def newest_healthy(self) -> int | None:
        usable = self.durable.usable(self._state.overrides)
        return next((report.step for report in usable if report.state is CheckpointState.HEALTHY), None)

    def resume(self) -> Tree | None:
        """Load the newest verified checkpoint. At step 0 nothing is trained, so the script's start wins."""
        self.durable.warn_of_unreadable()
        for report in self.durable.usable(self._state.overrides):
            tree = self._read(report) if report.step > 0 else None
            if tree is None:
                continue
            try:
                self._state.restore(tree)
            except CheckpointError as error:
                raise CheckpointError(
                    f"cannot resume {self._coordinator.folder.url}, since {error}. "
                    "Give a new run another name."
                ) from None
            self.durable.passed(report.step)
            if self._ranks.rank == 0:
                log.info("resuming %s from step %d", self._coordinator.folder.name, report.step)
            return tree
        return None

    def go_back(self, step: int, *, training_only: bool = False) -> Tree | None:
        """Restore the newest sound point at or before `step`. None if there is none."""
        state = self._state
        in_memory = [snapshot for snapshot in self._snapshots.kept if snapshot.step <= step]
        on_disk = [report for report in self.durable.usable(state.overrides) if report.step <= step]
        points: list[Snapshot | CheckpointReport] = [*reversed(in_memory), *on_disk]
        for point in sorted(points, key=lambda point: -point.step):
            tree = self._tree_of(point) if point.step >= self._state.floor else None
            if tree is None:
                continue
            state.restore_training(tree) if training_only else state.restore(tree)
            if isinstance(point, CheckpointReport):
                state.prove(tree)
            soundness = self._stepper.soundness
            if not self._ranks.any(bool(soundness.unsound(soundness.model_tensors()))):
                self._snapshots.forget_from(point.step + 1)
                self._last_step = point.step
                return tree
        return None

    def _tree_of(self, point: Snapshot | CheckpointReport) -> Tree | None:
        try:
            return point.tree if isinstance(point, Snapshot) else self._read(point)
        except CheckpointUnreachable as error:
            self._coordinator.warn(
                Kind.CHECKPOINT_FAILED, point.step, f"a checkpoint is out of reach: {error}"
            )
            return None

    def _read(self, report: CheckpointReport) -> Tree | None:
        return self.durable.read(report, copy_tree(self._state.capture(), as_shard, same))
