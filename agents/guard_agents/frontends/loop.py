"""`guard.watch`: the front end for a step that the user hands over as a function."""

import contextlib
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import Any

from guard.config import ConfigSource
from guard.endings import Halted, RestartRequested
from guard.errors import UsageError
from guard.records import Activity, Step
from guard.runs.assignment import Assignment
from guard_agents.comm.barrier import SUPERVISION
from guard_agents.data.cursor import Cursor, SavedPosition
from guard_agents.data.feed import Feed
from guard_agents.data.fetcher import Fetcher
from guard_agents.diagnosis.replayer import Rerun
from guard_agents.diagnosis.script_state import state_of_data
from guard_agents.engine.assembly import Parts
from guard_agents.engine.outcomes import Committed, Stopped
from guard_agents.frontends import accelerate
from guard_agents.frontends.leftovers import expect_leftovers, free_leftovers
from guard_agents.frontends.repro.entry import assemble_or_reproduce
from guard_agents.frontends.run import Run, note_call_by_script
from guard_agents.frontends.saving import watch_saves
from guard_agents.frontends.stages import Limits, Stages
from guard_agents.restore.run_state import Scope

log = logging.getLogger("guard")

_LEAVING_TOGETHER_SECONDS = 10.0


def watch(
    *objects: Any,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    config: ConfigSource = None,
) -> Run:
    """Put training state under guard, and return the run. Every rank calls this.

    - `objects` are modules, optimizers, schedulers, a `GradScaler`, generators and anything else with
      `state_dict` and `load_state_dict`. Models may be compiled or sharded. To name the objects, pass one
      mapping such as `{"G": g, "D": d}`, whose names then prefix `Incident.where`.
    - `name` and `dir` identify the run, and the same pair resumes it. With no name a run is new.
    - `dir` is a folder that all ranks share, or an fsspec URL. It is `runs` by default.
    - `config` is a `GuardConfig`, a mapping, or the path of a YAML, JSON or TOML file.
    """
    note_call_by_script()
    free_leftovers()  # a model that was copied or unpickled has registered no parameter
    watch_saves()
    assignment = Assignment.from_environment()
    return WatchedRun(assemble_or_reproduce(accelerate.watchable(objects), name, dir, config, assignment))


class WatchedRun(Run):
    """Its `train` is the loop."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(None)
        self._session, self._claim, self._resumer, controls, self._between, state = parts[:6]
        self._ranks, self._device, self._heartbeat = parts.ranks, parts.device, parts.heartbeat
        self._barrier = parts.barrier
        self._state_of = partial(state_of_data, parts.watched)
        self._stages = Stages()
        self._was_left = False
        self._has_script_ended = False
        self._loop: weakref.ref[Generator[Step]] | None = None
        self._begin(controls, SavedPosition())
        state.register("data", self._position.save, self._position.load, Scope.POSITION)
        # Not a method of ours, which would keep the run alive.
        state.register("stage", self._stages.state_dict)
        self._resumer.start()
        weakref.finalize(self, self._claim.abandon)
        saved = self._resumer.resumed_entry("stage")
        # An earlier release did not record whether its last call had ended.
        if saved and ("finished" not in saved or self._resumer.has_ended(saved["number"])):
            self._resumer.restore_result(must_fit=saved["number"] == 1)

    def train(
        self,
        step_fn: Callable[[Any], Any],
        data: Iterable[Any] | Callable[[int], Iterable[Any]],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        start: int = 0,
        accumulate: int = 1,
        on_epoch_end: Callable[[int], object] | None = None,
    ) -> Iterator[Step]:
        if not callable(step_fn):
            raise UsageError(f"step_fn should be a function of the batch, not {type(step_fn).__name__}")
        for name, value, least in (("steps", steps, 0), ("epochs", epochs, 0), ("accumulate", accumulate, 1)):
            if not ((value is None and least == 0) or (isinstance(value, Integral) and value >= least)):
                raise UsageError(f"{name} should be a whole number of at least {least}, not {value!r}")
        if not (isinstance(start, Integral) and start >= 0):
            raise UsageError(f"start should be a whole number of at least 0, not {start!r}")
        self._close_loop()
        report = self._resumer.report_other_data
        cursor = Cursor(data, accumulate, self._ranks, self._device, self._heartbeat, report, self._state_of)
        step_fn = accelerate.syncing_once(step_fn, accumulate)
        loop = self._train(step_fn, cursor, steps, epochs, int(start), on_epoch_end)
        self._loop = weakref.ref(loop)
        return loop

    def _close_loop(self) -> None:
        if self._loop is not None and (unfinished := self._loop()) is not None:
            unfinished.close()

    def _close_loop_at_exit(self) -> None:
        """Save when the script ends. After a `break`, a variable or a progress bar may keep the loop open."""
        run = weakref.ref(self)
        owner = os.getpid()

        def close() -> None:
            if os.getpid() == owner and (self := run()) is not None:  # a forked worker has a copy
                self._has_script_ended = True
                self._close_loop()

        if threading.current_thread() is threading.main_thread():
            # A handler of `atexit` comes too late to save, since thread pools take no more work by then.
            threading._register_atexit(close)  # type: ignore[attr-defined]  # noqa: SLF001

    def _train(
        self,
        step_fn: Callable[[Any], Any],
        cursor: Cursor,
        steps: int | None,
        epochs: int | None,
        start: int,
        on_epoch_end: Callable[[int], object] | None,
    ) -> Generator[Step]:
        previous = self._position.cursor
        is_other_data = previous is not None and previous.data is not cursor.data
        if is_other_data:
            self._require_room(steps, epochs)
        stages = self._stages
        limits = Limits(_plain(steps), _plain(epochs))
        stages.begin(limits, self.index, takes_up_last=self._was_left and not is_other_data)
        resumed = self._resumer.resumed_entry("stage")
        self._resumer.restore_position()
        if previous is None and self._position.restored is None:
            self._start_at(start)
        with self._claim.training(lambda: self._session.is_stopped):
            first = self.index
            if resumed and (finished := stages.as_finished(resumed, self.index, self.epoch)):
                self._resumer.pass_over(*finished)
                return
            if limits.are_spent(self.index, self.epoch):
                self._resumer.restore_newest()
                if resumed or start:
                    self._say_complete()
                return
            if resumed:
                stages.resume(resumed, self.index)
            self._resumer.finish_resuming()
            cursor, self._was_left = self._placed(cursor), True
            if epochs is not None and cursor.epoch >= epochs:  # `start` lies beyond them
                self._say_complete()
                return
            if steps is None and epochs is None:
                begins_epoch = previous is not None and cursor.epoch_closed
                epochs = (resumed and resumed["epochs"]) or cursor.epoch + 1 + begins_epoch
                stages.last_epoch = epochs
            feed = Feed(cursor, self._device, self._heartbeat, epochs, on_epoch_end, self._after_epoch_end)
            fetcher = Fetcher(self._barrier, feed, cursor, epochs, on_epoch_end)
            rerun = Rerun(step_fn, feed, steps, may_skip_ahead=on_epoch_end is None)
            self._close_loop_at_exit()
            with self._session.replaying(rerun), contextlib.closing(cursor):
                try:
                    yield from self._steps(fetcher, steps, save_again=on_epoch_end is not None)
                except GeneratorExit:
                    self._leave(save_again=on_epoch_end is not None)
                    raise
                except Halted:  # the script may catch it, and go on to another stage
                    self._resumer.keep_stage_end(stages.number)
                    raise
                finally:
                    expect_leftovers()
            self._resumer.keep_stage_end(stages.number)
            self._was_left = False
            if (resumed or start) and self.index == first and not self._session.is_stopped:
                self._say_complete()

    def _start_at(self, start: int) -> None:
        if len(starts := set(self._ranks.gather(start))) > 1:
            raise UsageError(f"start should be the same on all ranks, not {min(starts)} and {max(starts)}")
        if start:
            self._begun().start_at(start)

    def _say_complete(self) -> None:
        if self._ranks.rank == 0:
            log.warning(
                "%s has finished this training already, at step %d. To go on, raise `steps` or `epochs`; "
                "to start anew, use another name or delete the run's folder",
                self.name,
                self.index,
            )

    def _steps(self, fetcher: Fetcher, limit: int | None, *, save_again: bool) -> Iterator[Step]:
        session = self._session
        while True:
            batch = None
            if limit is not None and session.index >= limit:
                fetcher.close_epoch_if_over()
            elif not isinstance(session.between_steps(), Stopped):
                batch = fetcher.next(session.index)
            if batch is None:
                if session.finish(save_again=save_again) is None:
                    return
            elif isinstance(outcome := session.run_step(batch), Committed):
                self._heartbeat.enter(Activity.USER_CODE)
                yield outcome.step

    def _after_epoch_end(self) -> None:
        self._barrier.essential(SUPERVISION, self._between.after_epoch_end, lambda: None)

    def _require_room(self, steps: int | None, epochs: int | None) -> None:
        for name, limit, done in (("steps", steps, self.index), ("epochs", epochs, self.epoch + 1)):
            if limit is not None and 0 < limit <= done:
                raise UsageError(
                    f"{name}={limit} leaves nothing to do: {name} count from the start of the run, "
                    f"so for {limit} more, pass {name}={done + limit}"
                )

    def _leave(self, *, save_again: bool) -> None:
        """A `break` and an exception in the loop's body look alike, and may be on one rank only."""
        if sys.is_finalizing():
            return
        if not self._ranks.all_arrive(_LEAVING_TOGETHER_SECONDS):
            if self._has_script_ended:
                log.warning("step %d is not saved: call `close()` on the loop when you leave it", self.index)
            return
        # An average may be swapped in, and after its loop a script may have done anything to the model.
        if self._between.weights_were_written_to(or_replaced=self._has_script_ended):
            log.warning("step %d is not saved: the script has changed the weights since then", self.index)
            return
        with contextlib.suppress(Halted, RestartRequested):  # they are logged, and no one could catch them
            self._session.finish(save_again=save_again)
            self._resumer.keep_stage_end(self._stages.number)

    def _placed(self, cursor: Cursor) -> Cursor:
        """The same data goes on where it stood. Other data begins a new epoch, which no rollback crosses."""
        previous, restored = self._position.cursor, self._position.restored
        if previous is not None and previous.data is cursor.data:
            previous.accumulate = cursor.accumulate
            return previous
        self._position.cursor = cursor
        if previous is not None:
            cursor.begin(previous.epoch + 1)
            self._between.start_afresh()
        elif restored is not None:
            cursor.seek(restored)
        else:
            cursor.begin_at(self.index)
        return cursor


def _plain(limit: int | None) -> int | None:
    """A checkpoint is to hold no integer of NumPy's."""
    return None if limit is None else int(limit)
