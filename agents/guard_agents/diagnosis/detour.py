"""Runs steps that are no part of the run: on other weights, or from an earlier place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from guard.device_errors import device_error
from guard.records import Overrides
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.earlier_weights import Inconclusive
from guard_agents.diagnosis.replayer import Replayer, Rerun
from guard_agents.model.state_tree import Tree, placed_like
from guard_agents.model.watched import Watched
from guard_agents.restore.host_copy import host_copy, size_of
from guard_agents.restore.memory_limit import host_memory
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.step.changes import ModelChanges
from guard_agents.step.errors import may_be_explained, quoted
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner
from guard_agents.step.undo import Undo

T = TypeVar("T")

_SHARE_OF_FREE_MEMORY = 0.8


class Detour:
    """Neither the loop's body nor a callback sees these steps, and no restore point is made or lost."""

    def __init__(
        self,
        rerun: Rerun,
        runner: StepRunner,
        replayer: Replayer,
        undo: Undo,
        changes: ModelChanges,
        state: RunState,
        points: RestorePoints,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._rerun, self._feed = rerun, rerun.feed
        self._runner = runner
        self._replayer = replayer
        self._undo = undo
        self._changes = changes
        self._state = state
        self._points = points
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._has_moved_the_data = False

    @property
    def can_rewind(self) -> bool:
        return self._feed.can_rewind

    @collective
    @contextmanager
    def coming_back(self) -> Iterator[Tree]:
        """After a step that stands. Gives a copy of the present, which is put back to the bit."""
        parameters, modules = self._watched.parameters, self._watched.modules
        present = self.copy_of_state()
        # A script may add up gradients over several steps.
        gradients = self._copy({key: each.grad for key, each in parameters.items()})
        modes = {key: module.training for key, module in modules.items()}
        self._undo.capture()
        self._has_moved_the_data = False
        try:
            with self._rerun.unseen():
                yield present
        finally:
            if self._has_moved_the_data:
                self._state.restore_more(present, Scope.POSITION)
            self.reset_to(present)
            for key, gradient in gradients.items():
                parameters[key].grad = None if gradient is None else placed_like(gradient, parameters[key])
            for key, is_training in modes.items():
                modules[key].training = is_training
            self._changes.mark()

    def reset_to(self, present: Tree) -> None:
        """Inside `coming_back`. The data stays where it is."""
        self._state.restore(present, Scope.TRAINING)
        self._undo.apply()

    @collective
    def copy_of_state(self) -> Tree:
        return self._copy(self._state.capture())

    @collective
    def restore_point(self, step: int) -> Tree:
        """The newest at or before this step."""
        if (tree := self._points.read(step)) is None:
            raise Inconclusive(f"no restore point is as old as step {step}")
        return tree

    @collective
    def state_at(self, step: int, point: Tree) -> Tree:
        """Trains up from an older restore point, so that it matters not where the snapshots fell."""
        if point["run"]["index"] == step:
            return point
        for _ in self.train(point, step, self._progress.overrides):
            pass
        if self._progress.index < step:
            raise Inconclusive(f"the data ended before step {step}")
        return self.copy_of_state()

    @collective
    def train(
        self, start: Tree, end: int, overrides: Overrides, *, undoable: bool = False
    ) -> Iterator[StepResult]:
        """Up to step `end`, or to the end of the run if that comes first.

        There is no coming back from `undoable` steps, whose cheap copies replace those of the present.
        """
        progress, last = self._progress, self._rerun.steps
        self._has_moved_the_data = True
        self._state.restore(start, Scope.POSITION)
        while progress.index < (end if last is None else min(end, last)):
            if (batch := self.attempt(partial(self._feed.next_unseen, progress.index))) is None:
                return
            settings = self._replayer.arrive(overrides)
            if progress.index not in overrides.skipped and not self._ranks.any(batch.unreadable is not None):
                self._runner.needs_warm_up(progress.updates)  # a wrapper is as new at the first update
                if undoable:
                    self._undo.capture()
                step = partial(self._rerun.step, batch.take())
                yield self._checked(self._runner.run(step, progress.index, settings, is_experiment=True))
                progress.updates += 1
            progress.index += 1

    @collective
    def evaluate(self, batch: Batch, index: int) -> StepResult:
        """Runs the step with its update vetoed."""
        step = partial(self._rerun.step, batch.copy())
        settings = self._progress.overrides.settings_at(index)
        return self._checked(self._runner.run(step, index, settings, veto_all=True, is_experiment=True))

    @collective
    def take_back(self, result: StepResult) -> bool:
        """An `undoable` step. False if its update has landed."""
        if self._ranks.any(self._runner.has_updated(result)):
            return False
        self._undo.apply()
        return True

    @collective
    def attempt(self, work: Callable[[], T]) -> T:
        """If it raises on any rank, as for want of memory, the experiment is inconclusive on all."""
        try:
            result = work()
        except Exception as error:
            self._give_up_on(error)
        self._give_up_on(None)
        return result

    def _copy(self, tree: Tree) -> Tree:
        """Past its limit a process gets no error, and is killed."""
        sharing = self._ranks.gather(self._ranks.host).count(self._ranks.host)
        if self._ranks.any(sharing * size_of(tree) > _SHARE_OF_FREE_MEMORY * host_memory().free):
            raise Inconclusive("the host has no room for a copy of the state")
        return self.attempt(partial(host_copy, tree))

    def _checked(self, result: StepResult) -> StepResult:
        """An error that bad values explain is a result. Any other is the experiment's own."""
        if result.verdict.raised:
            error = result.context.error
            self._give_up_on(error if error and not may_be_explained(error) else None)
        return result

    def _give_up_on(self, error: Exception | None) -> None:
        if error is not None and device_error(error):
            raise error
        if self._ranks.any(error is not None):
            raise Inconclusive(next(filter(None, self._ranks.gather(error and quoted(error)))))
