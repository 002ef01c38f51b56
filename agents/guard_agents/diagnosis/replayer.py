"""Takes the run back to just before a step that failed, as often as the experiments need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from guard.records import Activity
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.feed import Feed
from guard_agents.model.state_tree import Tree
from guard_agents.restore.restore_points import MOST_STEPS_BETWEEN_SNAPSHOTS, RestorePoints
from guard_agents.restore.run_state import RunState
from guard_agents.step.runner import Result, Stepper
from guard_agents.tensors.fingerprint import fingerprints


class NoWayBack(Exception):
    """An update has landed, and no sound restore point is left."""


class Rewinder:
    def __init__(
        self,
        step_fn: Callable[[Any], Any],
        feed: Feed,
        stepper: Stepper,
        state: RunState,
        points: RestorePoints,
        heartbeat: Heartbeat,
    ) -> None:
        self._step_fn = step_fn
        self._feed = feed
        self._stepper = stepper
        self._state = state
        self._points = points
        self._heartbeat = heartbeat
        self._has_side_effects = False
        """The step writes to weights behind autograd's back, as an EMA through `.data` does."""
        self._groups_at: dict[int, list[Any]] = {}

    def note_step(self) -> None:
        """Remember the optimizers' settings, which many loops change in their body, as on a plateau."""
        self._groups_at[self._state.index] = self._stepper.undo.groups
        self._groups_at.pop(self._state.index - MOST_STEPS_BETWEEN_SNAPSHOTS - 1, None)

    def take_back(self, result: Result) -> None:
        """After a veto this is cheap. With a one-shot stream it may end at an earlier step."""
        stepper = self._stepper
        self._heartbeat.enter(Activity.RECOVERING)
        if stepper.ranks.any(self._has_side_effects or not stepper.can_undo(result)):
            self._rewind()
        else:
            stepper.undo.apply()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Proves that the replays inside left every bit as it was, and mends the state if they did not."""
        before = None if self._has_side_effects else self._fingerprints()
        yield
        if before is not None and self._stepper.ranks.any(self._fingerprints() != before):
            self._has_side_effects = True
            self._rewind()

    def _fingerprints(self) -> list[int]:
        watched = self._stepper.watched
        return fingerprints([*watched.parameters.values(), *watched.buffers().values()])

    def _rewind(self) -> None:
        state, stepper = self._state, self._stepper
        goal = state.index
        tree = self._points.go_back(goal, training_only=True)
        if tree is None:
            raise NoWayBack
        if state.index < goal and not self._feed.cursor.can_rewind:
            self._stay_at(tree)
            return
        if state.index < goal:
            self._replay(tree, goal)
        stepper.effects.arrive_at(goal, state.overrides)
        stepper.undo.apply()

    def _stay_at(self, tree: Tree) -> None:
        state, stepper = self._state, self._stepper
        state.restore(tree)
        self._feed.lost_batches = True
        stepper.effects.arrive_at(state.index, state.overrides)
        stepper.undo.capture()

    def _replay(self, tree: Tree, goal: int) -> None:
        """Train from a restore point up to `goal` again, unseen by the user's loop."""
        state, stepper, feed = self._state, self._stepper, self._feed
        start = state.index
        state.seek(tree)
        state.restore_user_state(tree)
        with feed.retracing():
            while state.index < goal and (batch := feed.next(state.index)) is not None:
                settings = stepper.effects.arrive_at(state.index, state.overrides)
                if state.index not in state.overrides.skipped:
                    if stepper.ddp.needs_warming(state.updates):
                        stepper.run(
                            partial(self._step_fn, batch.copy()), state.index, settings, veto_all=True
                        )
                        self._points.go_back(start, training_only=True)
                        self._replay(tree, goal)
                        return
                    stepper.undo.apply_groups(self._groups_at.get(state.index, []))
                    stepper.run(partial(self._step_fn, batch.take()), state.index, settings)
                    state.updates += 1
                state.index = self._heartbeat.step = state.index + 1
            state.index = goal
            stepper.undo.apply(with_rng=False)
            self._points.snapshot()  # so that the next experiment's way back is short
            feed.next(goal)
        self._heartbeat.enter(Activity.RECOVERING)
