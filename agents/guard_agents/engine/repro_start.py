"""Under `guard repro`, has the script resume from a failed step, in a run folder that is thrown away."""

import os
from typing import Any

import torch

from guard.errors import CheckpointError, UsageError
from guard.run_folder import RunFolder, RunRecord
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.saved_step import SavedStep
from guard_agents.model.state_tree import Tree
from guard_agents.restore.run_state import RunState
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.tensors.shards import as_shard
from guard_agents.tensors.trees import copy_tree, same


class ReproStart:
    """As a resume, so that a script with several stages passes over the earlier ones."""

    def __init__(
        self, saved: SavedStep, scratch: RunFolder, state: RunState, storage: StorageTier, ranks: Collectives
    ) -> None:
        """Before the run is claimed, which is when its overrides are read."""
        self._saved = saved
        self._state = state
        self._storage = storage
        self._ranks = ranks
        _keep_the_scripts_files()
        if ranks.rank == 0:  # with no skips, after which a trainer would log and save
            scratch.write_record(RunRecord(overrides=saved.header.overrides.replace(skipped=())))

    @collective
    def resume(self) -> Tree:
        with self._saved.ending_on_error():
            tree = self._saved.restore_point(copy_tree(self._state.capture(), as_shard, same), self._ranks)
            try:
                self._state.restore(tree)
            except CheckpointError as error:
                raise UsageError(f"this is not the script of the run, since {error}") from None
        self._storage.count_from(tree["run"]["index"])  # so that no checkpoint is due
        return tree


def _keep_the_scripts_files() -> None:
    """A stage that is passed over would save the failed step's weights over its own."""
    save = torch.save

    def save_if_new(obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
        if not (isinstance(f, str | os.PathLike) and os.path.exists(f)):  # noqa: PTH110
            save(obj, f, *arguments, **options)

    torch.save = save_if_new
