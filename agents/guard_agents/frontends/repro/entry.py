"""Where `guard repro` takes a script's run over from the front end that the script uses."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

from guard.config import ConfigSource
from guard.errors import UsageError
from guard.runs.assignment import Assignment
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.train_forward import TrainForward
from guard_agents.engine.assembly import Core, Parts, assemble, assemble_around, core_for_replays, diagnoses
from guard_agents.engine.replaying_form import ReplayingForm
from guard_agents.frontends.repro.reproducer import Reproducer
from guard_agents.frontends.repro.saved_step import SavedStep, ending_on_error
from guard_agents.frontends.repro.start import ReproStart


def assemble_or_reproduce(
    objects: Sequence[Any],
    name: str | None,
    dir: str | os.PathLike[str] | None,
    source: ConfigSource,
    assignment: Assignment | None,
) -> Parts:
    """Build the run's guard, or under `guard repro` one whose first step is the failed one, and its last."""
    if assignment is None or assignment.repro is None:
        return assemble(objects, name, dir, source, assignment)
    saved = SavedStep(assignment, name)
    core = core_for_replays(objects, name, dir, source, assignment.replace(config=saved.config))
    start = ReproStart(saved, core.folder, core.state, core.storage, core.ranks)
    return assemble_around(core, _ReproducingForm(saved, core), start)


def refuse_hand_written_loop(assignment: Assignment) -> None:
    """Under `guard repro`, end a script whose step the guard does not hold."""
    if assignment.repro is not None:
        with ending_on_error(assignment):
            raise UsageError(
                "this command trains in a hand-written loop, whose step the guard cannot run by itself: "
                "that needs guard.watch or a Trainer"
            )


class _ReproducingForm(ReplayingForm):
    """Takes over before the first step, when the script's trainer, if it has one, is ready for a step."""

    def __init__(self, saved: SavedStep, core: Core) -> None:
        super().__init__(diagnoses(core, None), core.barrier, core.runner, core.applier, core.progress)
        self._saved = saved
        self._core = core

    def before_step(self, batch: Batch | None) -> NoReturn:
        assert batch is not None
        core = self._core
        forward = TrainForward(
            self._rerun.step, core.runner, core.undo, core.applier, core.progress, core.ranks, core.heartbeat
        )
        reproducer = Reproducer(
            self._saved,
            self._rerun,
            forward,
            core.runner,
            core.undo,
            core.state,
            core.progress,
            core.watched,
            core.ranks,
        )
        reproducer.run(batch)
