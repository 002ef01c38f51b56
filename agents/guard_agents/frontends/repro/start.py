"""Under `guard repro`, has the script resume from a failed step, in a run folder that is thrown away."""

from guard.errors import CheckpointError, UsageError
from guard.runs.run_folder import RunFolder, RunRecord
from guard_agents.comm.collectives import Collectives
from guard_agents.frontends.repro.saved_step import SavedStep
from guard_agents.model.state_tree import Tree
from guard_agents.restore.run_state import RunState
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.tensors.shards import as_shard
from guard_agents.tensors.trees import copy_tree, same


class ReproStart:
    """A `ResumeSource`, so that a script with several stages passes over the earlier ones."""

    def __init__(
        self, saved: SavedStep, scratch: RunFolder, state: RunState, storage: StorageTier, ranks: Collectives
    ) -> None:
        """Make it before the run is claimed, which is when its overrides are read."""
        self._saved = saved
        self._state = state
        self._storage = storage
        self._ranks = ranks
        self._failed_step: Tree | None = None
        if ranks.rank == 0:  # with no skips, after which a trainer would log and save
            scratch.write_record(RunRecord(overrides=saved.header.overrides.replace(skipped=())))

    def newest(self, since: int) -> Tree:
        with self._saved.ending_on_error():
            tree = self._saved.restore_point(self._like(), self._ranks)
        self._storage.count_from(tree["run"]["index"])  # so that no checkpoint is due
        self._failed_step = tree
        return tree

    def restore(self, tree: Tree) -> None:
        with self._saved.ending_on_error():
            try:
                self._state.restore(tree)
            except CheckpointError as error:
                raise UsageError(f"this is not the script of the run, since {error}") from None

    def has_stage_end(self, stage: int, step: int) -> bool:
        return False

    def stage_end(self, stage: int, step: int) -> Tree | None:
        """The failed step stands in for a state that is gone, since nothing that the script saves is kept."""
        return self._saved.stage_end(stage, step, self._like(), self._ranks) or self._failed_step

    def keep_stage_end(self, stage: int, step: int) -> None:
        """The process ends before any stage does."""

    def _like(self) -> Tree:
        like: Tree = copy_tree(self._state.capture(), as_shard, same)
        return like
