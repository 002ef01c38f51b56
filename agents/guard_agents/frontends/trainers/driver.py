"""A trainer's epochs and steps, in a loop that can go back as well as forward."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any

from guard.endings import Halted, RestartRequested
from guard.records import Activity, Incident
from guard.text.messages import SAFE_CHECKPOINT
from guard_agents.data.batch import Batch
from guard_agents.data.cursor import SavedPosition
from guard_agents.data.feed import Feed
from guard_agents.data.window import MicroBatches, Window
from guard_agents.data.window_cursor import Source, WindowCursor
from guard_agents.diagnosis.replayer import Rerun
from guard_agents.engine.assembly import Parts
from guard_agents.engine.outcomes import RolledBack, Skipped, StepOutcome
from guard_agents.frontends.resumes.check import Resume, ResumeCheck
from guard_agents.frontends.resumes.ledger import Ledger
from guard_agents.frontends.trainers.adapter import Adapter
from guard_agents.model.state_tree import placed_as_now
from guard_agents.restore.run_state import Scope
from guard_agents.restore.trainer_checkpoints import TrainerCheckpoints

log = logging.getLogger("guard")


class Driver:
    """Calls the session and, through its adapter, the trainer."""

    def __init__(
        self, parts: Parts, position: SavedPosition, adapter: Adapter, on_step: Callable[[int, int], None]
    ) -> None:
        self._session, self._claim, self._resumer, self._controls, self._between, state = parts[:6]
        self._ranks, self._device, self._heartbeat = parts.ranks, parts.device, parts.heartbeat
        self._position, self._adapter, self._on_step = position, adapter, on_step
        self._epoch_entered: int | None = None
        self._has_run = False
        self.has_begun_a_step = False
        self.checkpoints = TrainerCheckpoints(self._controls, self._ranks, self._provide_for_a_restart)
        self._points = parts.points
        self._resumes = ResumeCheck(
            Ledger(parts.folder), parts.controls, parts.watched, parts.ranks, parts.barrier
        )
        state.register("data", position.save, position.load, Scope.POSITION)
        self._subclass = subclass = adapter.subclass_state
        if subclass is not None:
            load = partial(subclass.load_state_dict, device=self._device)
            state.register("subclass", lambda: subclass.state_dict(self._session.index), load)
        adapter.connect(parts.metrics)
        parts.trackers.prefer(adapter.trackers())
        loaded_step = 0
        if adapter.has_own_resume:
            self._resumer.disregard_settings()
            resume = self._resumes.recognise()
            loaded_step = resume.step if resume.is_sound else 0
        self._resumer.start(loaded_step)
        # The trainer has yet to set up what this is loaded into.
        state.register("surroundings", self._save, self._load, Scope.HISTORY)
        self.is_resumed = position.restored is not None
        """From a state of the guard's, and not from the trainer's own checkpoint."""

    def running(self) -> AbstractContextManager[None]:
        return self._claim.training(lambda: self._session.is_stopped)

    def open_data(self, source: Source, index: int, epoch: int, offset: int, *, read: bool = True) -> None:
        """The numbers say where the trainer is, which may be at a checkpoint of its own."""
        self._cursor = self._position.cursor = WindowCursor(
            source, self._ranks, self._device, self._heartbeat, self._resumer.report_other_data
        )
        if not self.is_resumed:
            self._controls.start_at(index)
            resume = self._resumes.recognise()
            if resume.saved_step == index:
                self._resumes.carry_on(Resume(index, trends=resume.trends))
            self._cursor.begin(epoch)
            self._cursor.pass_over(offset, read=read)

    def begin_epoch(self, epoch: int) -> None:
        self._heartbeat.enter(Activity.USER_CODE)
        self._adapter.begin_epoch(epoch)
        self._epoch_entered = epoch
        self._between.request_snapshot()

    def drive(self) -> None:
        """To the end of training."""
        self._resumer.finish_resuming()
        if self.is_resumed:
            self._adapter.forget_missing_checkpoints()
        self._feed = Feed(self._cursor, self._device, self._heartbeat, on_pass=self._pass_over)
        stride = self._subclass.stride if self._subclass else 1
        rerun = Rerun(self._step, self._feed, self._adapter.max_steps, self._adapter.unseen, stride=stride)
        first = self._session.index
        with self._session.replaying(rerun), closing(self._cursor):
            try:
                while self._train_to_the_end():
                    self._follow_rollback()
                    self._name_safe_checkpoint()
            except Halted as halt:  # it may come after a rollback, and so may a restart
                self._follow_rollback()
                halt.incident = self._name_safe_checkpoint() or halt.incident
                raise
            except RestartRequested:
                self._follow_rollback()
                raise
        self.checkpoints.close()
        has_stood_still = self._session.index == first and not self._session.is_stopped
        if self.is_resumed and has_stood_still and self._ranks.rank == 0:
            log.warning(
                "%s has finished this training already, at step %d. To go on, raise the trainer's steps or "
                "epochs; to start anew, use another name or delete the run's folder",
                self._controls.name,
                first,
            )

    def _train_to_the_end(self) -> RolledBack | None:
        cursor, session = self._cursor, self._session
        while not (
            session.is_stopped or self._adapter.is_done or (cursor.epoch_closed and not cursor.batches_read)
        ):
            if cursor.epoch_closed:
                self.begin_epoch(cursor.epoch + 1)
                self._heartbeat.enter(Activity.FETCHING)
                cursor.begin(cursor.epoch + 1)
            elif self._epoch_entered != cursor.epoch:
                # After a restore. The epoch's hooks run again, but the state already holds what they do.
                with session.without_trace():
                    self.begin_epoch(cursor.epoch)
            self._on_step(session.index, self._adapter.global_step)
            if isinstance(outcome := session.between_steps() or self._take_step(), RolledBack):
                return outcome
        self._end_epoch()
        return session.finish(save_again=True)

    def _take_step(self) -> StepOutcome | None:
        window, adapter = self._feed.next_in_epoch(self._session.index), self._adapter
        if not isinstance(window, Window):
            self._close_epoch()
            return None
        self.has_begun_a_step = True
        adapter.held_logs.clear()
        adapter.before_step(window)
        if self._subclass is not None:
            self._subclass.begin(self._session.index)
        self._window, self._has_run = window, False
        if isinstance(outcome := self._session.run_step(window), RolledBack):
            return outcome
        self._heartbeat.enter(Activity.USER_CODE)
        if skipped := isinstance(outcome, Skipped):
            self._skip(window)
        else:
            for log in adapter.held_logs:
                log()
        if adapter.after_step(skipped=skipped) or window.ends_epoch:
            self._close_epoch()
        return outcome

    def _skip(self, window: Window) -> None:
        window.complete()
        subclass = self._subclass
        if subclass is not None:
            # It was skipped before a restore. Later steps may train on a rollout that it makes.
            if not self._has_run and self._ranks.any(not subclass.is_empty):
                self._has_run = True
                self._session.run_skipped(window)
            if self._ranks.any(subclass.was_cut_short and not subclass.is_empty):
                subclass.forget_outcome()
                with self._adapter.without_loss():  # so that the trainer moves its counters on by itself
                    self._session.run_skipped(window)
            subclass.skip()
        self._adapter.skip(window)

    def _pass_over(self, window: Batch) -> None:
        assert isinstance(window, Window)
        window.complete()
        self._adapter.skip(window)

    def _step(self, batches: MicroBatches) -> Any:
        self._adapter.is_rerun, self._has_run = self._has_run, True
        if self._adapter.is_rerun:  # what stands, if anything, is not the run that logged these
            self._adapter.held_logs.clear()
        index, is_own = self._controls.index, batches.window is self._window
        try:
            with self._subclass.running(index, is_own) if self._subclass else nullcontext():
                return self._adapter.step(batches, index)
        finally:
            self._adapter.is_rerun = False

    def _close_epoch(self) -> None:
        self._cursor.epoch_closed = True
        self._end_epoch()

    def _end_epoch(self) -> None:
        if self._epoch_entered is not None:
            self._heartbeat.enter(Activity.USER_CODE)
            self._epoch_entered = None
            self._adapter.end_epoch()

    def _follow_rollback(self) -> None:
        self.checkpoints.set_aside_after(self._session.index)
        self._adapter.forget_missing_checkpoints()

    def _name_safe_checkpoint(self) -> Incident | None:
        path = self.checkpoints.newest()
        if path is None:
            return None
        text = f"{SAFE_CHECKPOINT} {path}."
        if self._ranks.rank == 0:
            log.warning("the %s", text)
        return self._controls.name_checkpoint(f"The {text}")

    def _provide_for_a_restart(self) -> None:
        """The trainer has saved. A start from that checkpoint must be able to see a rise, and to undo it."""
        self._resumes.mark()
        if (onset := self._controls.rising_since) is not None:
            self._points.save_from_before(onset)

    def _save(self) -> dict[str, Any]:
        return {"trainer": self._adapter.history.state_dict(), "shelf": self.checkpoints.state_dict()}

    def _load(self, saved: dict[str, Any]) -> None:
        history = self._adapter.history
        history.load_state_dict(placed_as_now(saved["trainer"], history.state_dict()))
        self._adapter.note_restore()
        self.checkpoints.load_state_dict(saved["shelf"])
