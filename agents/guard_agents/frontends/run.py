"""`guard.watch`, and the run that it returns."""

import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from numbers import Integral
from typing import Any, SupportsFloat

from guard.config import ConfigSource
from guard.errors import Halted, RestartRequested, UsageError
from guard.records import Action, Incident, Kind, Step
from guard_agents.data.cursor import Cursor
from guard_agents.data.feed import Feed
from guard_agents.engine.assembly import Agent
from guard_agents.engine.lifecycle import abandon, guarding, opened
from guard_agents.frontends import accelerate as accelerated
from guard_agents.frontends.loop import Loop
from guard_agents.restore.run_state import Stage

log = logging.getLogger("guard")

_LEAVING_TOGETHER_SECONDS = 10.0


def watch(
    *objects: Any,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    config: ConfigSource = None,
) -> "Run":
    """Put training state under guard. The same `name` and `dir` resume a run; with no name a run is new.

    `objects` are modules, optimizers, schedulers, a GradScaler and anything else with `state_dict` and
    `load_state_dict`, or one mapping of names to them. Every rank calls this.
    """
    return Run(Agent(accelerated.watchable(objects), name, dir, config))


class Run:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._was_left = False
        self._loop: weakref.ref[Generator[Step]] | None = None
        weakref.finalize(self, abandon, agent, os.getpid())

    @property
    def name(self) -> str:
        return self._agent.folder.name

    @property
    def index(self) -> int:
        """Inside the step, its position in the data stream. Outside, that of the next step."""
        shown = self._agent.stepper.shown_index
        return self._agent.state.index if shown is None else shown

    @property
    def epoch(self) -> int:
        state = self._agent.state
        return state.cursor.epoch if state.cursor else state.position["epoch"] if state.position else 0

    @property
    def state(self) -> dict[str, Any]:
        """Saved and restored with the run. It is copied on every step, so keep it small."""
        return self._agent.stepper.user_state

    @property
    def incidents(self) -> list[Incident]:
        """Oldest first, those of earlier starts included."""
        return list(self._agent.coordinator.incidents)

    def report(self, **metrics: SupportsFloat) -> None:
        """Give validation results, from any rank. While they are not finite, no checkpoint is healthy."""
        try:
            self._agent.upkeep.report({name: float(value) for name, value in metrics.items()})
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"run.report takes one number for each name: {error}") from None

    def expect_change(self, reason: str) -> None:
        """Announce an intended shift in the loss, from any rank. The baselines start again."""
        log.info("step %d: expecting a change: %s", self.index, reason)
        self._agent.upkeep.expects_change = True

    def reset_optimizer(self, *names: str) -> None:
        """Clear the optimizers' state for these modules or parameters, or for all. Every rank calls this."""
        agent = self._agent
        if agent.stepper.shown_index is not None:
            raise UsageError("call run.reset_optimizer between steps, not inside one")
        agent.upkeep.notice_outside_changes()
        watched = agent.stepper.watched
        if unknown := [name for name in names if not watched.keys_at([name])]:
            raise UsageError(f"no watched module or parameter is called {unknown[0]!r}")
        agent.stepper.effects.reset_optimizers(watched.keys_at(names or ["*"]))
        agent.upkeep.snapshot_soon = agent.upkeep.expects_change = True
        text = f"the script reset the optimizer's state for {', '.join(names) or 'all parameters'}"
        agent.coordinator.warn(Kind.COMMAND, self.index, text, actions=(Action.RESET_OPTIMIZER,))

    def probe(self, outputs: Callable[[], Any]) -> None:
        """Record `outputs()` with each checkpoint, and refuse a restore after which it gives other tensors.

        It runs on every rank, without gradients and in evaluation mode, and catches state that `state_dict`
        misses.
        """
        self._agent.state.probe = outputs

    def train(
        self,
        step_fn: Callable[[Any], Any],
        data: Iterable[Any] | Callable[[int], Iterable[Any]],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        accumulate: int = 1,
        on_epoch_end: Callable[[int], object] | None = None,
    ) -> Iterator[Step]:
        """Call `step_fn(batch)` for each position in `data`, and yield each accepted step.

        `steps` and `epochs` count from the start of the run, and whichever comes first ends it. With neither,
        the data is gone through once. `step_fn` may be called more than once for a batch.
        """
        if not callable(step_fn):
            raise UsageError(f"step_fn should be a function of the batch, not {type(step_fn).__name__}")
        for name, value, least in (("steps", steps, 0), ("epochs", epochs, 0), ("accumulate", accumulate, 1)):
            if not ((value is None and least == 0) or (isinstance(value, Integral) and value >= least)):
                raise UsageError(f"{name} should be a whole number of at least {least}, not {value!r}")
        if self._loop is not None and (unfinished := self._loop()) is not None:
            unfinished.close()
        cursor = Cursor(data, accumulate, self._agent.ranks, self._agent.stepper.watched.device)
        step_fn = accelerated.syncing_once(step_fn, accumulate)
        loop = self._train(step_fn, cursor, steps, epochs, on_epoch_end)
        self._loop = weakref.ref(loop)
        return loop

    def _train(
        self,
        step_fn: Callable[[Any], Any],
        cursor: Cursor,
        steps: int | None,
        epochs: int | None,
        on_epoch_end: Callable[[int], object] | None,
    ) -> Generator[Step]:
        agent = self._agent
        previous = agent.state.cursor
        is_other_data = previous is not None and previous.data is not cursor.data
        if is_other_data:
            self._require_room(steps, epochs)
        number, resumed = (
            agent.state.stage.number + (is_other_data or not self._was_left),
            agent.resumed_stage,
        )
        agent.state.stage = Stage(number, None)
        with opened(agent):
            is_past = self._is_past(steps, epochs, is_earlier_stage=bool(resumed and number < resumed.number))
            agent.finish_resuming(for_good=not is_past)
            if is_past:
                return
            with guarding(agent):
                cursor, self._was_left = self._placed(cursor), True
                if steps is None and epochs is None:
                    begins_epoch = previous is not None and cursor.epoch_closed
                    epochs = (resumed and resumed.epochs) or cursor.epoch + 1 + begins_epoch
                    agent.state.stage = Stage(number, epochs)
                feed = Feed(cursor, epochs, on_epoch_end, agent.stepper.watched.device, agent.heartbeat)
                feed.after_epoch_end = agent.upkeep.after_epoch_end
                loop = Loop(agent, step_fn, feed, steps)
                try:
                    yield from loop
                except GeneratorExit:
                    self._leave(loop)
                    raise
                self._was_left = False

    def _require_room(self, steps: int | None, epochs: int | None) -> None:
        for name, limit, done in (("steps", steps, self.index), ("epochs", epochs, self.epoch + 1)):
            if limit is not None and 0 < limit <= done:
                raise UsageError(
                    f"{name}={limit} leaves nothing to do: {name} count from the start of the run, "
                    f"so for {limit} more, pass {name}={done + limit}"
                )

    def _is_past(self, steps: int | None, epochs: int | None, is_earlier_stage: bool) -> bool:
        """Whether the run is beyond this call, as it is when a script resumes in a later stage."""
        if steps is None and epochs is None:
            return is_earlier_stage
        past_steps = steps is not None and (self.index > steps or (self.index == steps and is_earlier_stage))
        return past_steps or (epochs is not None and self.epoch >= epochs)

    def _leave(self, loop: Loop) -> None:
        """A `break` and an exception in the loop's body look alike, and may be on one rank only."""
        agent = self._agent
        if sys.is_finalizing() or not agent.ranks.all_arrive(_LEAVING_TOGETHER_SECONDS):
            return
        if agent.ranks.any(agent.upkeep.weights_were_written_to):  # say, an average is swapped in
            log.warning("step %d is not saved: the loop's body wrote to the weights and left", self.index)
            return
        with contextlib.suppress(Halted, RestartRequested):  # they are logged, and no one could catch them
            loop.finish()

    def _placed(self, cursor: Cursor) -> Cursor:
        """The same data goes on where it stood. Other data begins a new epoch, which no rollback crosses."""
        state, previous = self._agent.state, self._agent.state.cursor
        if previous is not None and previous.data is cursor.data:
            previous.accumulate = cursor.accumulate
            return previous
        state.cursor = cursor
        if previous is not None:
            cursor.begin(previous.epoch + 1)
            self._agent.points.start_afresh()
        elif state.position is not None:
            cursor.seek(state.position)
        else:
            cursor.begin(0)
        return cursor
