"""The one loop that trains steps again, unseen by the user's loop."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from guard.records import Overrides
from guard_agents.comm.collectives import Collectives
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.batch import Batch
from guard_agents.data.trail import Trail
from guard_agents.diagnosis.obstacles import heed_sigterm
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult, StepRunner
from guard_agents.step.undo import Undo

log = logging.getLogger("guard")


class TrainForward:
    """Goes from the present position to a later one. It needs no restore points. Every rank does:

    for batch in forward.batches_to(end, overrides, fetch):
        forward.train(batch)
    """

    def __init__(
        self,
        step: Callable[[Any], Any],
        runner: StepRunner,
        undo: Undo,
        applier: SettingsApplier,
        progress: Progress,
        ranks: Collectives,
        heartbeat: Heartbeat,
    ) -> None:
        self._step = step
        self._runner = runner
        self._undo = undo
        self._applier = applier
        self._progress = progress
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._groups_at = Trail[list[Any]]()

    def note_step(self, restore_point: int) -> None:
        """Remembers the optimizers' settings, which many loops change in their body, as on a plateau."""
        self._groups_at.add(self._progress.index, self._undo.groups, restore_point)

    def batches_to(
        self,
        end: int,
        overrides: Overrides,
        fetch: Callable[[int], Batch | None],
        on_skip: Callable[[Batch], None] = lambda batch: None,
    ) -> Iterator[Batch]:
        """Yields the batch of each step before `end` that is not skipped, with its settings in place.

        It stops early if the data does, and raises `Interrupted` between two steps after a SIGTERM.
        """
        progress = self._progress
        while progress.index < end:
            heed_sigterm(self._ranks)
            if (batch := fetch(progress.index)) is None:
                return
            self._undo.apply_groups(self._groups_at.get(progress.index) or [])
            self._settings = self._applier.arrive_at(progress.index, overrides)
            if overrides.skips(progress.index):
                on_skip(batch)
            elif self._is_readable(batch):
                yield batch
            progress.index += 1
            self._heartbeat.step = progress.index

    def train(self, batch: Batch, *, is_experiment: bool = False, share_of_rate: float = 1.0) -> StepResult:
        """Runs the step on the batch that `batches_to` has just given. An experiment returns its errors."""
        step = partial(self._step, batch.take())
        settings = self._settings
        if share_of_rate != 1:
            settings = settings.replace(lr_factor=settings.lr_factor * share_of_rate)
        result = self._runner.run(step, self._progress.index, settings, is_experiment=is_experiment)
        self._progress.updates += 1
        return result

    def throw_away(self, argument: Any) -> StepResult:
        """Run the step of the present position with its update vetoed. The caller takes the rest back."""
        step = partial(self._step, argument)
        progress = self._progress
        return self._runner.run(step, progress.index, progress.settings, veto_all=True, is_experiment=True)

    def _is_readable(self, batch: Batch) -> bool:
        if batch.unreadable is not None:
            text = "the batch of step %d loaded before, but not for a replay, and is left out: %r"
            log.warning(text, self._progress.index, batch.unreadable.error)
        return not self._ranks.any(batch.unreadable is not None)
