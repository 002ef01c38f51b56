"""Runs steps again: a failed one as often as the experiments need, and earlier ones for a trial."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from guard.records import Activity, Overrides
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.batch import Batch
from guard_agents.data.feed import Feed
from guard_agents.diagnosis.obstacles import Inconclusive, Interrupted, attempt, give_up_on, heed_sigterm
from guard_agents.diagnosis.repeat_check import RepeatCheck
from guard_agents.diagnosis.sandbox import SparedState, StepSandbox, copy_if_room
from guard_agents.diagnosis.train_forward import TrainForward
from guard_agents.model.first_pass import BeforeFirstPass, undo_initialisation
from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.restore.restore_points import NoRestorePoint, RestorePoints
from guard_agents.restore.run_state import RunState, Scope
from guard_agents.step.errors import may_be_explained
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner
from guard_agents.step.undo import Undo, is_light
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.trees import tensors_in
from guard_agents.torch_internals.compiler import has_compiled_code

_MOST_STEPS_TO_A_START = 100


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
    may_skip_ahead: bool = False
    """Between two steps the front end does nothing that a run which goes on from a race's lap would miss."""


class Replayer:
    """Undoes a step from the cheap copies after a veto, and else by training up from a restore point.

    Every rank makes the same calls. Neither the loop's body nor a callback sees the steps that it runs.
    Until a run is shown to be faulty, its step is run again only if `may_repeat`.
    """

    def __init__(
        self,
        rerun: Rerun,
        check: RepeatCheck,
        runner: StepRunner,
        undo: Undo,
        applier: SettingsApplier,
        state: RunState,
        points: RestorePoints,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
        heartbeat: Heartbeat,
    ) -> None:
        self._rerun = rerun
        self._feed = rerun.feed
        self._check = check
        self._runner = runner
        self._undo = undo
        self._applier = applier
        self._state = state
        self._points = points
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._forward = TrainForward(self._step, runner, undo, applier, progress, ranks, heartbeat)
        self._has_side_effects = False
        """The step writes to weights behind autograd's back, as an EMA through `.data` does."""
        self._has_had_a_fault = False
        self._is_cheap_to_undo = len(watched.optimizers) < 2 and all(map(is_light, watched.others.values()))
        self._may_skip_ahead = False
        self._state_of_the_run: Tree = {}
        self._before_first_pass: list[BeforeFirstPass] = []
        self._spared: SparedState | None = None
        runner.on_suspicion = self._spare_state
        check.follow(rerun.step)

    @property
    def may_repeat(self) -> bool:
        """Whether a further run of the step would leave the script's own state alone."""
        return self._check.is_safe

    @property
    def may_race(self) -> bool:
        """Whether it would if its counters were held still, as `excursion` and `sandbox` can do."""
        return self._check.is_safe_but_for_counters

    @property
    def may_veto_on_suspicion(self) -> bool:
        """Whether a vetoed step that proves healthy can be run after all, with no batch lost."""
        is_cheap = self._is_cheap_to_undo and not self._runner.step_writes_weights
        return self.may_repeat and (is_cheap or self._can_rewind_exactly())

    @property
    def can_rewind(self) -> bool:
        return self._feed.can_rewind

    def note_step(self, batch: Batch) -> None:
        """Remembers what it takes to train this accepted step again."""
        self._before_first_pass = []
        self._spared = None
        self._feed.note_use(batch, self._points.newest_step)
        self._forward.note_step(self._points.newest_step)

    def note_first_pass(self) -> None:
        """Call this before each step until one is accepted, since layers may initialise themselves in it."""
        self._before_first_pass = list(map(BeforeFirstPass, self._watched.modules.values()))

    def note_fault(self) -> None:
        """The step has failed, and is run again whatever else it does."""
        self._has_had_a_fault = True

    def warm_up(self, batch: Batch) -> None:
        """Runs a throwaway step, if the layout needs one for the real step to have the right bits."""
        if self._runner.needs_warm_up(self._progress.updates) and (self.may_repeat or self._has_had_a_fault):
            with self.leaving_no_trace():
                self.take_back(self._forward.throw_away(batch.copy()))

    @contextmanager
    def sandbox(self, *, holds_counters: bool = False) -> Iterator[StepSandbox]:
        """Put this around `run`, after a step that stands."""
        if not (self.may_race if holds_counters else self.may_repeat):
            raise Inconclusive("running the step again could change the script's own state")
        sandbox = StepSandbox(self._state, self._undo, self._watched, self._ranks)
        with self._rerun.unseen(), sandbox, self._check.holding_counters():
            yield sandbox

    @contextmanager
    def excursion(self) -> Iterator[Tree]:
        """Put this around `train_to` in a run that may be healthy, before a fetch. Yields the present state.

        All is put back afterwards, the place in the data too.
        """
        groups = [
            group for each in self._watched.optimizers.values() for group in getattr(each, "param_groups", ())
        ]
        if self._ranks.any(has_compiled_code() or any(group.get("capturable") for group in groups)):
            raise Inconclusive("running the step again could change how compiled code or a CUDA graph runs")
        if self._ranks.any(not self._check.may_read_again(self._feed)):
            raise Inconclusive("the data may give different batches if it is read again")
        progress = self._progress
        floors = progress.floor, progress.replay_floor
        with self.sandbox(holds_counters=True) as sandbox:
            self._may_skip_ahead = self._rerun.may_skip_ahead and not sandbox.present["run"].get("state")
            self._state_of_the_run = sandbox.present
            try:
                with self._check.preserving_script():
                    yield sandbox.present
            finally:
                self._state_of_the_run = {}
                progress.floor, progress.replay_floor = floors
                self._state.restore(sandbox.present, Scope.POSITION)
                self._undo.capture()  # the sandbox applies these copies last, and the laps have made others
                self._heartbeat.step = sandbox.present["run"]["index"]

    def exact_state_at(self, step: int) -> Tree:
        """Return `state_at`, inside an `excursion`, if the steps from there on may be trained again."""
        point = self._points.read(step)
        if point is None or step - point["run"]["index"] > _MOST_STEPS_TO_A_START:
            raise Inconclusive(f"no snapshot or checkpoint is near step {step}")
        if point["run"]["index"] < self._progress.replay_floor:
            raise Inconclusive("the loop's body writes to the weights")
        if self._ranks.any(not self._check.may_repeat_from(point["run"]["index"])):
            raise Inconclusive("one of the steps printed or wrote something, and would again")
        return self.state_at(step)

    def copy_to_go_on_from(self) -> Tree | None:
        """Return the state at the end of a lap, if the loop would have got there by itself.

        It would not have if its body moves a schedule on, or keeps anything in `run.state`.
        """
        state = self._state.capture()
        run = self._state_of_the_run
        is_alike = self._may_skip_ahead and _are_equal(state["objects"], run["objects"])
        state["run"]["rng"] = run["run"]["rng"]  # the loop's body may have drawn after the last step
        return None if self._ranks.any(not is_alike) else copy_if_room(state, self._ranks)

    def go_on_from(self, state: Tree) -> None:
        """Make the end of a lap the run's own state, and its newest restore point."""
        self._state.restore(state, Scope.POSITION)
        self._heartbeat.step = self._progress.index
        self._points.snapshot()

    def run(self, batch: Batch, index: int, prepare: Callable[[], object]) -> StepResult:
        """Inside the `sandbox`, calls `prepare` and then runs the step of `index` with its update vetoed."""
        heed_sigterm(self._ranks)
        attempt(prepare, self._ranks)
        step = partial(self._step, batch.copy())
        settings = self._progress.overrides.settings_at(index)
        return self._checked(self._runner.run(step, index, settings, veto_all=True, is_experiment=True))

    def train_to(self, start: Tree, end: int, overrides: Overrides) -> Iterator[StepResult]:
        """Trains from `start` to before step `end`, or to the run's end. Only a rollback leads back."""
        self._state.restore(start, Scope.POSITION)
        return self.train_on(end, overrides)

    def train_on(
        self, end: int, overrides: Overrides, share_of_rate: Callable[[int], float] = lambda step: 1.0
    ) -> Iterator[StepResult]:
        """Go on from where `train_to` has ended."""

        def fetch(index: int) -> Batch | None:
            return attempt(partial(self._feed.next_unseen, index), self._ranks)

        end = end if self._rerun.steps is None else min(end, self._rerun.steps)
        for batch in self._forward.batches_to(end, overrides, fetch):
            self._runner.needs_warm_up(self._progress.updates)  # a wrapper is as new at the first update
            self._undo.capture()
            share = share_of_rate(self._progress.index)
            yield self._checked(self._forward.train(batch, is_experiment=True, share_of_rate=share))

    def undo_if_vetoed(self, result: StepResult) -> bool:
        """Takes back the last step of `train_to`. Returns False if its update has landed."""
        if self._ranks.any(self._runner.has_updated(result)):
            return False
        self._undo.apply()
        return True

    def state_at(self, step: int) -> Tree:
        """Trains up from the newest restore point before `step`. Only a rollback leads back."""
        if (point := self._points.read(step)) is None:
            raise Inconclusive(f"no snapshot or checkpoint is as old as step {step}")
        if point["run"]["index"] == step:
            return point
        for _ in self.train_to(point, step, self._progress.overrides):
            pass
        if self._progress.index < step:
            raise Inconclusive(f"the data ended before step {step}")
        return copy_if_room(self._state.capture(), self._ranks)

    def can_rehearse(self, batch: Batch) -> bool:
        """Whether this step can be run and taken back with no restore point."""
        is_cheap = self._undo.suffices and bool(self._watched.optimizers) and not self._has_side_effects
        return not self._ranks.any(batch.unreadable is not None or not is_cheap)

    def has_way_back(self) -> bool:
        """To this very step, should the cheap copies turn out not to suffice."""
        return self._points.newest_step == self._progress.index or (
            self._feed.is_known_to_rewind and self._points.earliest(self._progress.index) is not None
        )

    def rehearse(self, argument: Callable[[], Any], times: int) -> list[list[float]]:
        """Run the step with no update. Returns this rank's own loss and gradient norms, for each run."""
        own = []
        with self.leaving_no_trace():
            for _ in range(times):
                heed_sigterm(self._ranks)
                result = self._forward.throw_away(argument())
                own.append([result.context.loss, *self._runner.own_gradient_norms(result.context)])
                self.take_back(result)
        return own

    def take_back(self, result: StepResult, *, spoilt: bool = False) -> None:
        """With a one-shot stream this may end at an earlier step. `spoilt`: the caller changed the state."""
        self._heartbeat.enter(Activity.RECOVERING)
        has_updated = self._runner.has_updated(result)
        if not has_updated:
            undo_initialisation(self._before_first_pass)
        is_cheap = not (spoilt or self._has_side_effects or has_updated)
        if self._runner.has_written_weights_in(self._progress.index) and self._can_rewind_exactly():
            is_cheap = False  # the write may be mere rounding, which is worth no lost step
        if self._ranks.any(not (is_cheap and self._undo.suffices)):
            self._rewind()
            return
        if self._spared is not None and self._spared.step is self._runner.real_context:
            self._spared.put_back()
        self._undo.apply()

    def _spare_state(self) -> None:
        """Copy it if no replay could take back what the rest of the step writes to it."""
        step = self._runner.real_context
        is_first = self._spared is None or self._spared.step is not step
        if is_first and not self._can_rewind_exactly():
            self._spared = None  # so that an older copy is freed first
            self._spared = SparedState(self._watched, step)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Proves that the replays inside left every bit as it was, and repairs the state if they did not."""
        before = None if self._has_side_effects else self._fingerprints()
        self._heartbeat.is_opaque = True  # a step under the probe takes many times as long
        index = self._progress.index
        try:
            yield
        except Interrupted:
            if self._progress.index == index:  # else the run is at a restore point
                self._repair_traces(before)
            raise
        finally:
            self._heartbeat.is_opaque = False
        self._repair_traces(before)

    def keep_step_before(self) -> None:
        """Make a restore point just before the last update, for a run which that update has broken."""
        if self._feed.can_rewind:
            self._rewind(self._progress.index - 1)

    def _step(self, argument: Any) -> Any:
        self._check.before_repeat()
        return self._rerun.step(argument)

    def _can_rewind_exactly(self) -> bool:
        """Tell whether a replay leads back to this step's bits. It repeats no write of the loop's body."""
        newest = self._points.newest_step
        if newest < self._progress.replay_floor:
            return False
        return newest == self._progress.index or self._feed.is_known_to_rewind

    def _repair_traces(self, before: dict[str, int] | None) -> None:
        # There may be more now: an optimizer makes its state at first use.
        if before is not None and self._ranks.any(not before.items() <= self._fingerprints().items()):
            self._has_side_effects = True
            self._rewind()

    def _checked(self, result: StepResult) -> StepResult:
        """An error that bad values explain is a result. Any other is the experiment's own."""
        if result.verdict.raised:
            error = result.context.error
            give_up_on(error if error and not may_be_explained(error) else None, self._ranks)
        return result

    def _fingerprints(self) -> dict[str, int]:
        watched = self._watched
        states = {
            name: [getattr(optimizer, "state", {}).get(each) for each in parameters_of(optimizer)]
            for name, optimizer in watched.optimizers.items()
        }
        tensors = dict(tensors_in([watched.parameters, watched.buffers(), states]))
        return dict(zip(tensors, fingerprints(tensors.values()), strict=True))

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
        """Trains from a restore point up to `goal` again. After a SIGTERM it leaves the run at that point."""
        progress, feed, start = self._progress, self._feed, self._progress.index
        if start < progress.replay_floor and progress.inexact_since is None:
            progress.inexact_since = start
        self._points.restore_more(tree, Scope.POSITION)
        with feed.retracing():
            try:
                if by_way_of is not None and by_way_of > start:
                    self._retrain_to(by_way_of, start)
                    self._points.snapshot()
                    start = progress.index
                self._retrain_to(goal, start)
            except Interrupted:
                self._points.go_back(start)
                raise
            progress.index = goal
            self._undo.apply(with_rng=False)
            self._points.snapshot()  # so that the next experiment's way back is short
            feed.next(goal)
        self._heartbeat.enter(Activity.RECOVERING)

    def _retrain_to(self, end: int, start: int) -> None:
        for batch in self._forward.batches_to(end, self._progress.overrides, self._feed.next):
            if self._runner.needs_warm_up(self._progress.updates):
                self._forward.throw_away(batch.copy())
                self._points.go_back(start, Scope.POSITION)
                self._retrain_to(end, start)
                return
            self._forward.train(batch)


def _are_equal(left: Any, right: Any) -> bool:
    """Tell whether two trees hold the same plain values and tensors."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_are_equal(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_are_equal, left, right))
    if type(left) is type(right) is torch.Tensor:
        return torch.equal(left.cpu(), right.cpu())
    return isinstance(left, int | float | str | None) and type(left) is type(right) and left == right
