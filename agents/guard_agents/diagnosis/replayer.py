"""Takes the run back to just before a step that failed, as often as the experiments need."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from guard.records import Activity, Overrides, Settings
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.batch import Batch
from guard_agents.data.feed import Feed
from guard_agents.data.trail import Trail
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.restore.restore_points import NoRestorePoint, RestorePoints
from guard_agents.restore.run_state import Scope
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner
from guard_agents.step.undo import Undo
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.trees import tensors_in

log = logging.getLogger("guard")


class Rerun(NamedTuple):
    """What a front end hands in if its step can be run again."""

    step: Callable[[Any], Any]
    feed: Feed
    steps: int | None = None
    """Where the run ends, if the data does not say."""
    unseen: Callable[[], AbstractContextManager[None]] = nullcontext
    """Around further runs of a step that stands. Keeps what the front end has yet to report of it."""
    stride: int = 1
    """How many steps in a row train on one buffered rollout. Another batch lies that far ahead."""


class Replayer:
    """Undoes a step: from the cheap copies after a veto, and else by training up from a restore point."""

    def __init__(
        self,
        rerun: Rerun,
        runner: StepRunner,
        undo: Undo,
        applier: SettingsApplier,
        points: RestorePoints,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
        heartbeat: Heartbeat,
    ) -> None:
        self._step_fn, self._feed = rerun.step, rerun.feed
        self._runner = runner
        self._undo = undo
        self._applier = applier
        self._points = points
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._has_side_effects = False
        """The step writes to weights behind autograd's back, as an EMA through `.data` does."""
        self._groups_at = Trail[list[Any]]()

    def note_step(self, batch: Batch) -> None:
        """Remember the optimizers' settings, which many loops change in their body, as on a plateau."""
        self._feed.note_use(batch, self._points.newest_step)
        self._groups_at.add(self._progress.index, self._undo.groups, self._points.newest_step)

    def arrive(self, overrides: Overrides) -> Settings:
        """Before a step of a detour, make the changes that the guard and the loop's body made there."""
        index = self._heartbeat.step = self._progress.index
        self._undo.apply_groups(self._groups_at.get(index) or [])
        return self._applier.arrive_at(index, overrides)

    @collective
    def warm_up(self, batch: Batch) -> None:
        """Run a throwaway step, if the layout needs one for the real step to have the right bits."""
        if self._runner.needs_warm_up(self._progress.updates):
            with self.leaving_no_trace():
                self.take_back(self._throw_away(batch.copy()))

    @collective
    def can_rehearse(self, batch: Batch) -> bool:
        """Whether this step can be run and taken back with no restore point."""
        is_cheap = self._undo.suffices and bool(self._watched.optimizers) and not self._has_side_effects
        return not self._ranks.any(batch.unreadable is not None or not is_cheap)

    @collective
    def has_way_back(self) -> bool:
        """To this very step, should the cheap copies turn out not to suffice."""
        return self._points.newest_step == self._progress.index or (
            self._feed.can_rewind and self._points.earliest(self._progress.index) is not None
        )

    @collective
    def rehearse(self, argument: Callable[[], Any], times: int) -> list[list[float]]:
        """Run the step with no update. Returns this rank's own loss and gradient norms, for each run."""
        own = []
        with self.leaving_no_trace():
            for _ in range(times):
                result = self._throw_away(argument())
                own.append([result.context.loss, *self._runner.own_gradient_norms(result.context)])
                self.take_back(result)
        return own

    @collective
    def take_back(self, result: StepResult, *, spoilt: bool = False) -> None:
        """With a one-shot stream this may end at an earlier step. `spoilt`: the caller changed the state."""
        self._heartbeat.enter(Activity.RECOVERING)
        is_cheap = not (spoilt or self._has_side_effects or self._runner.has_updated(result))
        if self._ranks.any(not (is_cheap and self._undo.suffices)):
            self._rewind()
        else:
            self._undo.apply()

    @collective
    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Proves that the replays inside left every bit as it was, and repairs the state if they did not."""
        before = None if self._has_side_effects else self._fingerprints()
        self._heartbeat.is_opaque = True  # a step under the probe takes many times as long
        try:
            yield
        finally:
            self._heartbeat.is_opaque = False
        # There may be more now: an optimizer makes its state at first use.
        if before is not None and self._ranks.any(not before.items() <= self._fingerprints().items()):
            self._has_side_effects = True
            self._rewind()

    @collective
    def keep_step_before(self) -> None:
        """Make a restore point just before the last update, for a run which that update has broken."""
        if self._feed.can_rewind:
            self._rewind(self._progress.index - 1)

    def _fingerprints(self) -> dict[str, int]:
        watched = self._watched
        states = {
            name: [getattr(optimizer, "state", {}).get(each) for each in parameters_of(optimizer)]
            for name, optimizer in watched.optimizers.items()
        }
        tensors = dict(tensors_in([watched.parameters, watched.buffers(), states]))
        return dict(zip(tensors, fingerprints(tensors.values()), strict=True))

    def _throw_away(self, argument: Any) -> StepResult:
        step, progress = partial(self._step_fn, argument), self._progress
        return self._runner.run(step, progress.index, progress.settings, veto_all=True, is_experiment=True)

    def _is_readable(self, batch: Batch) -> bool:
        if batch.unreadable is not None:
            text = "the batch of step %d loaded before, but not for a replay, and is left out: %r"
            log.warning(text, self._progress.index, batch.unreadable.error)
        return not self._ranks.any(batch.unreadable is not None)

    def _rewind(self, by_way_of: int | None = None) -> None:
        progress, goal = self._progress, self._progress.index
        tree = self._points.go_back(goal if by_way_of is None else by_way_of, Scope.TRAINING)
        if tree is None:
            raise NoRestorePoint
        if progress.index < goal and not self._feed.can_rewind:
            self._points.restore_more(tree, Scope.HISTORY)
            self._runner.prepare(progress.index, progress.overrides)
            return
        if progress.index < goal:
            self._replay(tree, goal, by_way_of)
        self._applier.arrive_at(goal, progress.overrides)
        self._undo.apply()

    def _replay(self, tree: Tree, goal: int, by_way_of: int | None) -> None:
        """Train from a restore point up to `goal` again, unseen by the user's loop."""
        progress, feed, start = self._progress, self._feed, self._progress.index
        self._points.restore_more(tree, Scope.POSITION)
        with feed.retracing():
            while progress.index < goal and (batch := feed.next(progress.index)) is not None:
                settings = self._applier.arrive_at(progress.index, progress.overrides)
                if progress.index not in progress.overrides.skipped and self._is_readable(batch):
                    if self._runner.needs_warm_up(progress.updates):
                        self._throw_away(batch.copy())
                        self._points.go_back(start, Scope.TRAINING)
                        self._replay(tree, goal, by_way_of)
                        return
                    self._undo.apply_groups(self._groups_at.get(progress.index) or [])
                    self._runner.run(partial(self._step_fn, batch.take()), progress.index, settings)
                    progress.updates += 1
                progress.index = self._heartbeat.step = progress.index + 1
                if progress.index == by_way_of:
                    self._points.snapshot()
            progress.index = goal
            self._undo.apply(with_rng=False)
            self._points.snapshot()  # so that the next experiment's way back is short
            feed.next(goal)
        self._heartbeat.enter(Activity.RECOVERING)
