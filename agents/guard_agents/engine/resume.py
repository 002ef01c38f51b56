"""Brings back what an earlier start of the run saved."""

import logging
from typing import Any, Protocol

from guard.errors import CheckpointError
from guard.records import Kind, Outcome
from guard.text.messages import compose
from guard_agents.audits.state import StateAudit
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.engine.claim import Claim
from guard_agents.model.hyperparameters import Hyperparameters, describe
from guard_agents.model.state_adapters import GeneratorState
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched
from guard_agents.parallel.topology import Topology
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.restore.verification import Verifier
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.tensors.shards import as_shard
from guard_agents.tensors.trees import copy_tree, same

log = logging.getLogger("guard")


class ResumeSource(Protocol):
    """Where a start gets its states from. Every rank makes the same calls."""

    def newest(self, since: int) -> Tree | None:
        """Return the state to go on from, or None if there is none from step `since` or later."""

    def restore(self, tree: Tree) -> None:
        """Put a state in place, or say why it does not fit the script."""

    def has_stage_end(self, stage: int, step: int) -> bool:
        """Return whether the state is kept in which that stage ended, at that step."""

    def stage_end(self, stage: int, step: int) -> Tree | None:
        """Return that state, if it can be read."""

    def keep_stage_end(self, stage: int, step: int) -> None:
        """Keep the checkpoint that was just saved at that step."""


class SavedRun:
    """The run's own restore points."""

    def __init__(self, points: RestorePoints, storage: StorageTier, state: RunState) -> None:
        self._points = points
        self._storage = storage
        self._state = state

    def newest(self, since: int) -> Tree | None:
        return self._points.resume(since)

    def restore(self, tree: Tree) -> None:
        try:
            self._state.restore(tree)
        except CheckpointError as error:
            raise CheckpointError(
                f"cannot resume {self._storage.run_url}, since {error}. Give a new run another name."
            ) from None

    def has_stage_end(self, stage: int, step: int) -> bool:
        return self._storage.stage_end(stage, step) is not None

    def stage_end(self, stage: int, step: int) -> Tree | None:
        point = self._storage.stage_end(stage, step)
        if point is None:
            return None
        return self._storage.read(point, lambda: copy_tree(self._state.capture(), as_shard, same))

    def keep_stage_end(self, stage: int, step: int) -> None:
        self._storage.keep_as_stage_end(stage, step)


class Resumer:
    """Lets the script set itself up as at its first start, and restores the run when training begins."""

    def __init__(
        self,
        claim: Claim,
        state: RunState,
        watched: Watched,
        verifier: Verifier,
        state_audit: StateAudit,
        hyperparameters: Hyperparameters,
        detectors: Detectors,
        progress: Progress,
        coordinator: CoordinatorClient,
        topology: Topology,
        ranks: Collectives,
        source: ResumeSource,
    ) -> None:
        self._claim = claim
        self._source = source
        self._state = state
        self._watched = watched
        self._verifier = verifier
        self._state_audit = state_audit
        self._hyperparameters = hyperparameters
        self._detectors = detectors
        self._progress = progress
        self._coordinator = coordinator
        self._topology = topology
        self._ranks = ranks
        self._resumed: Tree | None = None

    def disregard_settings(self) -> None:
        """The objects have their settings from a checkpoint, so no difference is an edit of the script."""
        self._hyperparameters.forget()

    def start(self, loaded_step: int = 0) -> None:
        """Claim the run, and restore only its position and `run.state`. Register all state first.

        `loaded_step` is that of a sound save of this run which the script has loaded. It beats an older
        state, unless the run has had a remedy, whose state only the guard saves.
        """
        self._claim.take()
        known = len(self._coordinator.incidents)
        try:
            self._resumed = self._source.newest(0 if self._progress.overrides.remedies else loaded_step)
            self.restore_position()
        except BaseException:
            self._claim.release(Outcome.FAILED)
            raise
        if self._ranks.rank:
            return
        # Warnings, since logging shows no less by default, and either may come as a surprise.
        if self._resumed is not None:
            log.warning("resuming %s from step %d", self._claim.name, self._progress.index)
        elif any(found.kind is Kind.CHECKPOINT_DAMAGED for found in self._coordinator.incidents[known:]):
            log.warning("%s has no good checkpoint left, so it starts again from step 0", self._claim.name)

    def resumed_entry(self, name: str) -> Any:
        """Return an entry of the checkpoint that this run was resumed from, until it trains on."""
        return self._resumed["run"].get(name) if self._resumed else None

    def restore_position(self) -> None:
        """Have the run's index, epoch and `state` say where training will go on."""
        if self._resumed is not None:
            self._progress.index = self._resumed["run"]["index"]
            self._state.restore_more(self._resumed, Scope.POSITION)

    def has_ended(self, stage: int) -> bool:
        """Return whether the resumed state is the one in which the script left that stage's loop."""
        return self._source.has_stage_end(stage, self._progress.index)

    def restore_result(self, *, must_fit: bool) -> None:
        """Restore the watched objects but no generator, for a script that may never train again.

        Unless it `must_fit`, a state is left out whose layers or groups the script has yet to add.
        """
        tree = self._resumed
        assert tree is not None
        live = self._state.capture()
        if not must_fit and _group_counts(tree) != _group_counts(live):
            return
        generators = {
            name: live["objects"][name]
            for name, thing in self._watched.others.items()
            if isinstance(thing, GeneratorState)
        }
        run = {**tree["run"], "rng": None}
        try:
            self._source.restore({**tree, "run": run, "objects": tree["objects"] | generators})
        except CheckpointError:
            if must_fit:
                self._claim.release(Outcome.FAILED)
                raise

    def restore_newest(self) -> None:
        """What the script did since `start` is already part of the saved state."""
        if self._resumed is not None:
            self._source.restore(self._resumed)

    def keep_stage_end(self, stage: int) -> None:
        """Call it after the last checkpoint of a call of `train`."""
        self._source.keep_stage_end(stage, self._progress.index)

    def pass_over(self, stage: int, ended_at: int | None) -> None:
        """Give the code after a finished stage the state in which that stage ended.

        `ended_at` is None if an earlier release trained the stage, which kept no such state.
        """
        now = self._progress.index
        if ended_at is None:
            self.restore_newest()
            text = compose(
                "a call of `train` is skipped, since an earlier release of the guard had finished it",
                action=f"the code after it, and whatever that saves, has the weights of step {now}",
                advice="check any file that the script saves between its calls of `train`",
            )
            self._coordinator.warn(Kind.INEXACT_RESUME, now, text, topic="stage")
            return
        tree = self._source.stage_end(stage, ended_at)
        if tree is None:
            raise CheckpointError(
                f"cannot resume {self._claim.name}: its call of `train` that ended at step {ended_at} has no "
                f"checkpoint left, so the code after that call would get the weights of step {now}. Give "
                "each call `steps` or `epochs`, and leave out the finished ones along with what they save, "
                f"as with `if run.index < {ended_at}:`"
            )
        self._source.restore(tree)

    def finish_resuming(self) -> None:
        """Restore everything. Call it just before training."""
        self.restore_newest()
        tree = self._resumed
        self._resumed = None
        if tree is None:
            return
        step = self._progress.index
        self._verifier.verify(tree)
        self._state_audit.trust(step)
        if edits := self._ranks.gather(describe(self._hyperparameters.edits))[0]:
            self._coordinator.warn(Kind.SETTING_CHANGED, step, edits, topic=edits)
            if self._ranks.any(self._hyperparameters.has_new_rate):
                self._detectors.expect_new_rate()
        if reason := next(filter(None, self._ranks.gather(self._topology.why_resume_is_inexact())), None):
            text = compose(reason, action="training goes on, but not with the bits of an unbroken run")
            self._coordinator.warn(Kind.INEXACT_RESUME, step, text)
        if tree["run"]["world_size"] != self._ranks.size:
            text = compose(
                f"the run was saved by {tree['run']['world_size']} workers "
                f"and goes on with {self._ranks.size}",
                action=(
                    "each worker continues at the same batch number of its new shard, so in this epoch some "
                    "samples are seen twice and some not at all"
                ),
                advice="if the global batch size has changed, check that the learning rate still suits it",
            )
            self._coordinator.warn(Kind.RESIZED, step, text)

    def report_other_data(self, text: str) -> None:
        """Record that the data did not come back as it was. Every rank calls this."""
        step = self._progress.index
        advice = (
            "for an exact resume, seed the data's order, or give the data `state_dict` and `load_state_dict`"
        )
        self._coordinator.warn(Kind.DATA_CHANGED, step, compose(text, advice=advice))


def _group_counts(tree: Tree) -> dict[str, int]:
    return {name: len(state["param_groups"]) for name, state in tree["optimizers"].items()}
