"""Finds the store that this launch offers, and whatever earlier starts of the run have left."""

import logging
from collections.abc import Callable

from guard.config import GuardConfig
from guard.records.base import new_id
from guard.runs.assignment import Assignment
from guard.runs.run_folder import RunFolder
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.failover.copy_tier import CopyTier
from guard_agents.failover.node_store import NodeStore
from guard_agents.failover.rescue_files import RescueFiles
from guard_agents.failover.store import Source, Store
from guard_agents.failover.torchrun_store import MOST_RANKS, TorchrunStore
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
        heartbeat: Heartbeat,
        *,
        can_resume: bool,
    ) -> None:
        self._files, self._run_id, self._ranks = RescueFiles(folder, ranks.rank), run_id, ranks
        self._left: list[Source] = []
        self.store: Store | None = None
        self.why_no_store: str | None = None
        """Set where the user might count on failover, and this launch has none."""
        self.start = ""
        if not (can_resume and config.failover.enabled):
            return
        if assignment is not None and assignment.supervised:
            self.store = _node_store(assignment, folder, ranks)
            self.start = _new_start(ranks) if self.store else ""
        elif ranks.size > 1 and not TorchrunStore.is_launcher():
            self.why_no_store = "it needs `guard run`, `GuardedTrainer` or torchrun"
        elif ranks.size > MOST_RANKS:
            self.why_no_store = f"a job of more than {MOST_RANKS} ranks needs `guard run` for it"
        elif ranks.size > 1:
            self.start = _new_start(ranks)
            self.store = TorchrunStore(folder, self.start, ranks, heartbeat, config.hang_timeout)

    def tiers(self) -> list[Tier]:
        """To resume from, nearest first."""
        self._left = [self.store] if isinstance(self.store, NodeStore) else []
        if self._ranks.any(self._ranks.rank == 0 and self._files.exist()):
            self._left.append(self._files)
        return [CopyTier(source, self._run_id, self._ranks) for source in self._left]

    def on_checkpoint(self, is_final: bool) -> None:
        """A whole one outdates what earlier starts have left, and a final one this start's copies too."""
        outdated, self._left = self._left, []
        try:
            if self.store is not None:
                self.store.after_checkpoint(self._run_id(), is_final=is_final)
            for source in outdated:
                source.release(self._run_id(), but_start=self.start)
        except Exception as error:  # each fsspec backend has errors of its own
            log.debug("could not let go of older copies of the state: %s", error)


def _new_start(ranks: Collectives) -> str:
    start: str = ranks.reduce(new_id() if ranks.rank == 0 else "")
    return start


def _node_store(assignment: Assignment, folder: RunFolder, ranks: Collectives) -> NodeStore | None:
    if assignment.service is None:
        return None
    store, problem = None, None
    try:
        store = NodeStore(assignment.service, ranks.rank, folder.url)
    except OSError as error:
        problem = f"{ranks.host} has no store for copies of the state ({error})"
    if (problem := ranks.reduce(problem)) and ranks.rank == 0:
        log.warning("%s, so a restart goes back to a checkpoint", problem)
    return None if problem else store
