"""Brings back what an earlier start of the run saved."""

import logging
from collections.abc import Callable
from typing import Any

from guard.records import Kind, Outcome
from guard_agents.audits.state import StateAudit
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.engine.claim import Claim
from guard_agents.model.hyperparameters import Hyperparameters, describe
from guard_agents.model.state_tree import Tree
from guard_agents.restore.run_state import RunState
from guard_agents.restore.verification import Verifier
from guard_agents.step.progress import Progress

log = logging.getLogger("guard")


class Resumer:
    """Restores twice: at once, so that the script sees its run, and again just before training."""

    def __init__(
        self,
        claim: Claim,
        state: RunState,
        verifier: Verifier,
        state_audit: StateAudit,
        hyperparameters: Hyperparameters,
        progress: Progress,
        coordinator: CoordinatorClient,
        ranks: Collectives,
        resume: Callable[[], Tree | None],
    ) -> None:
        """`resume` restores the state to go on from, if there is any, and returns it."""
        self._claim = claim
        self._resume = resume
        self._state = state
        self._verifier = verifier
        self._state_audit = state_audit
        self._hyperparameters = hyperparameters
        self._progress = progress
        self._coordinator = coordinator
        self._ranks = ranks
        self._resumed: Tree | None = None

    @collective
    def start(self) -> None:
        """Claim the run, and resume it. Register all state first."""
        self._claim.take()
        try:
            self._resumed = self._resume()
        except BaseException:
            self._claim.release(Outcome.FAILED)
            raise
        if self._resumed is not None and self._ranks.rank == 0:
            # A warning, since logging shows no less by default, and a resume may come as a surprise.
            log.warning("resuming %s from step %d", self._claim.name, self._progress.index)

    def resumed_entry(self, name: str) -> Any:
        """Of the checkpoint that this run was resumed from, until it trains on."""
        return self._resumed["run"].get(name) if self._resumed else None

    @collective
    def restore_again(self) -> None:
        """What the script did since `start` is already part of the saved state."""
        if self._resumed is not None:
            self._state.restore(self._resumed)

    @collective
    def finish_resuming(self) -> None:
        """Just before training."""
        self.restore_again()
        tree, self._resumed = self._resumed, None
        if tree is None:
            return
        step, then, now = self._progress.index, tree["run"]["world_size"], self._ranks.size
        self._verifier.verify(tree)
        self._state_audit.trust(step)
        if edits := self._ranks.gather(describe(self._hyperparameters.edits))[0]:
            self._coordinator.warn(Kind.SETTING_CHANGED, step, edits, topic=edits)
        if then != now:
            text = (
                f"the run was saved by {then} workers and goes on with {now}. "
                "Each carries on at the same batch number of its new share, "
                "so in this epoch some samples are seen twice and some not at all"
            )
            self._coordinator.warn(Kind.RESIZED, step, text)
