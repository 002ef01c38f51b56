"""A trainer's epochs and steps, driven by the guard's loop so that they can go back as well as forward."""

import time
from collections.abc import Callable
from typing import Any

from guard.records import Activity
from guard_agents.data.window import Turn, Window
from guard_agents.data.window_cursor import Source, WindowCursor, WindowFeed
from guard_agents.engine.assembly import Agent
from guard_agents.engine.lifecycle import guarding
from guard_agents.frontends.loop import Loop
from guard_agents.frontends.trainers.adapter import Adapter
from guard_agents.restore.trainer_checkpoints import Shelf


class Driver:
    def __init__(self, agent: Agent, adapter: Adapter, step_seen: Callable[[int, int], None]) -> None:
        self.agent = agent
        self.shelf = Shelf(agent)
        self._adapter = adapter
        self._state = agent.state
        self._step_seen = step_seen
        self._epoch_entered: int | None = None
        self._rollbacks = 0
        self.is_resumed = agent.state.position is not None
        """From a checkpoint of the guard's, which then counts for more than the trainer's own."""
        agent.state.surroundings = self

    def state_dict(self) -> dict[str, Any]:
        return {"trainer": self._adapter.state_dict(), "shelf": self.shelf.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adapter.load_state_dict(state["trainer"])
        self._adapter.note_restore()
        self.shelf.load_state_dict(state["shelf"])

    def open_data(self, source: Source, index: int, epoch: int, offset: int, *, read: bool = True) -> None:
        """The numbers say where the trainer stands, which may be at a checkpoint of its own."""
        state = self._state
        self._cursor = state.cursor = WindowCursor(source, self.agent)
        if not self.is_resumed:
            state.index = state.updates = state.floor = index
            self._cursor.begin(epoch)
            self._cursor.pass_over(offset, read=read)

    def begin_epoch(self, epoch: int) -> None:
        self.agent.heartbeat.enter(Activity.USER_CODE)
        self._adapter.begin_epoch(epoch)
        self._epoch_entered, self.agent.upkeep.snapshot_soon = epoch, True

    def drive(self) -> None:
        """To the end of training."""
        agent = self.agent
        agent.finish_resuming(for_good=True)
        if self.is_resumed:
            self._adapter.forget_missing_checkpoints()
        self._feed = WindowFeed(self._cursor, agent.stepper.watched.device, agent)
        self._loop = Loop(agent, self._step, self._feed, None)
        with guarding(agent):
            try:
                while not self._advance():
                    self._catch_up_with_rollback()
            finally:
                self._catch_up_with_rollback()
        self.shelf.close()

    def _advance(self) -> bool:
        """One move of the loop. Returns whether training is over."""
        cursor, upkeep = self._cursor, self.agent.upkeep
        is_dry = cursor.epoch_closed and not cursor.batches_read
        if upkeep.stopped or is_dry or self._adapter.is_done:
            self._end_epoch()
            return self.agent.recovery.rollbacks == self._rollbacks and self._loop.finish(save_again=True)
        if cursor.epoch_closed:
            self.begin_epoch(cursor.epoch + 1)
            self.agent.heartbeat.enter(Activity.FETCHING)
            cursor.begin(cursor.epoch + 1)
        elif self._epoch_entered != cursor.epoch:
            self._enter_epoch_midway()
        self._take_step()
        return False

    def _take_step(self) -> None:
        agent, adapter, index = self.agent, self._adapter, self._state.index
        started, agent.heartbeat.step = time.monotonic(), index
        self._step_seen(index, adapter.global_step)
        agent.heartbeat.enter(Activity.SAVING)
        agent.upkeep.before_step()
        if agent.upkeep.stopped or agent.recovery.rollbacks != self._rollbacks:
            return
        if (window := self._feed.next_in_epoch(index)) is None:
            self._close_epoch()
            return
        adapter.before_step(window)
        adapter.is_first_attempt = True
        step = self._loop.take(window, started)
        if agent.recovery.rollbacks == self._rollbacks and self._state.index == index + 1:
            self._follow_step(window, skipped=step is None)

    def _step(self, turn: Turn) -> Any:
        index = self.agent.stepper.shown_index
        assert index is not None
        try:
            return self._adapter.step(turn, index)
        finally:
            self._adapter.is_first_attempt = False

    def _follow_step(self, window: Window, *, skipped: bool) -> None:
        self.agent.heartbeat.enter(Activity.USER_CODE)
        if skipped:
            window.complete()
            self._adapter.skip(window)
        if self._adapter.after_step(skipped=skipped) or window.ends_epoch:
            self._close_epoch()

    def _close_epoch(self) -> None:
        self._cursor.epoch_closed = True
        self._end_epoch()

    def _end_epoch(self) -> None:
        if self._epoch_entered is not None:
            self.agent.heartbeat.enter(Activity.USER_CODE)
            self._epoch_entered = None
            self._adapter.end_epoch()

    def _enter_epoch_midway(self) -> None:
        """After a restore. Hooks hear of the epoch again, but what they do to the state is in it already."""
        undo = self.agent.stepper.undo
        undo.capture()
        self.begin_epoch(self._cursor.epoch)
        undo.apply()

    def _catch_up_with_rollback(self) -> None:
        if self.agent.recovery.rollbacks != self._rollbacks:
            self._rollbacks = self.agent.recovery.rollbacks
            self.shelf.set_aside_after(self._state.index)
            self._adapter.forget_missing_checkpoints()
