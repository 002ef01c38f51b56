"""Finds the store that this launch offers, and whatever earlier starts of the run have left."""

import logging
from collections.abc import Callable

from guard.config import GuardConfig
from guard.records.base import new_id
from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder
from guard_agents.comm.collectives import Collectives
from guard_agents.failover.copy_tier import CopyTier
from guard_agents.failover.node_store import NodeStore
from guard_agents.failover.rescue_files import RescueFiles, TorchrunStore
from guard_agents.failover.store import Source, Store
from guard_agents.restore.tier import Tier

log = logging.getLogger("guard")


class Sources:
    """All ranks have the same ones."""

    def __init__(
        self,
        config: GuardConfig,
        assignment: Assignment | None,
        folder: RunFolder,
        run_id: Callable[[], str],
        ranks: Collectives,
        *,
        can_resume: bool,
    ) -> None:
        self._files, self._run_id, self._ranks = RescueFiles(folder, ranks.rank), run_id, ranks
        self._left: list[Source] = []
        self.store = _store_for(assignment, folder, ranks) if can_resume and config.failover.enabled else None
        self.start: str = ranks.reduce(new_id() if ranks.rank == 0 else "") if self.store else ""

    def tiers(self) -> list[Tier]:
        """To resume from, nearest first."""
        self._left = [self.store] if isinstance(self.store, NodeStore) else []
        if self._ranks.any(self._ranks.rank == 0 and self._files.exist()):
            self._left.append(self._files)
        return [CopyTier(source, self._run_id, self._ranks) for source in self._left]

    def on_checkpoint(self, is_final: bool) -> None:
        """A whole one outdates what earlier starts have left, and a final one this start's copies too."""
        outdated, self._left = self._left, []
        if is_final and isinstance(self.store, NodeStore) and self.store not in outdated:
            outdated.append(self.store)
        for source in outdated:
            try:
                source.release(self._run_id(), but_start=None if is_final else self.start)
            except Exception as error:  # each fsspec backend has errors of its own
                log.debug("could not let go of older copies of the state: %s", error)


def _store_for(assignment: Assignment | None, folder: RunFolder, ranks: Collectives) -> Store | None:
    if assignment is None or not assignment.supervised:
        return TorchrunStore(folder) if TorchrunStore.is_available(ranks.size) else None
    if assignment.service is None:
        return None
    store, problem = None, None
    try:
        store = NodeStore(assignment.service, ranks.rank)
    except OSError as error:
        problem = f"{ranks.host} has no store for copies of the state ({error})"
    if (problem := ranks.reduce(problem)) and ranks.rank == 0:
        log.warning("%s, so a restart goes back to a checkpoint", problem)
    return None if problem else store
