"""Records the state at each save, and has a later start go on from what the run knew then."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from guard.errors import GuardError
from guard.records import Kind
from guard.text.messages import compose
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.engine.controls import Controls
from guard_agents.frontends.resumes.ledger import Ledger
from guard_agents.frontends.resumes.marks import Mark, Schedule, State
from guard_agents.frontends.resumes.recognition import Start, recognise
from guard_agents.model.watched import Watched

RESUMES = Part(
    "record of the script's saves",
    "A later start is known only by its optimizer's count of steps",
    (OSError, GuardError),
)
_MOST_NAMED = 3


class Resume(NamedTuple):
    """What all ranks know of a start."""

    step: int
    saved_step: int | None = None
    """Of the save that it has resumed, if that is known."""
    trends: dict[str, Any] | None = None
    """What the detectors had learnt by then, if the state is still the one that they had watched."""
    floor: int | None = None
    """Given if the state is the very one that was saved, so that a rollback may go to before that save."""
    weights_problem: str | None = None
    where: str | None = None
    schedule_problem: str | None = None
    lacks_most_weights: bool = False
    """If only a few did not load, they may be those of a part that the script never saves."""
    is_sound: bool = False
    """The state is the very one that was saved, and the run was calm then."""


class ResumeCheck:
    """Rank 0 keeps the record, and tells the others what it shows."""

    def __init__(
        self,
        ledger: Ledger,
        controls: Controls,
        watched: Watched,
        ranks: Collectives,
        barrier: Barrier,
        schedulers: Sequence[Any] = (),
        count_updates: Callable[[], int] = lambda: 0,
    ) -> None:
        self._ledger = ledger
        self._controls = controls
        self._watched = watched
        self._ranks = ranks
        self._barrier = barrier
        self._schedulers = schedulers
        self._count_updates = count_updates
        self._first: State | None = None
        self._latest: Mark | None = None

    def recognise(self) -> Resume:
        """Compare the present state with the record. Every rank calls this, before the first update."""
        resume = self._barrier.alone(RESUMES, self._recognise) if self._ranks.rank == 0 else None
        fields = self._ranks.reduce(list(resume) if resume else [])
        return Resume(*fields) if fields else Resume(self._count_updates())

    def carry_on(self, resume: Resume) -> None:
        """Give the run back what it knew, and report what was not loaded. Every rank calls this."""
        if resume.trends is not None:
            self._barrier.alone(RESUMES, self._controls.recall_trends, resume.trends)
        if resume.schedule_problem is not None:
            self._controls.expect_new_rate()
        if resume.floor is not None:
            self._controls.reach_back_to(resume.floor)
        for problem, where in ((resume.weights_problem, resume.where), (resume.schedule_problem, None)):
            if problem is not None:
                self._controls.warn(Kind.INEXACT_RESUME, problem, topic=problem, where=where)

    def mark(self) -> None:
        """Record the present state as saved. Any rank may call this, as often as it likes."""
        if self._ranks.rank == 0 and (self._latest is None or self._latest.step != self._controls.index):
            self._barrier.alone(RESUMES, self._mark)

    def note_schedule(self) -> None:
        """Call this before the update that follows a save. A faithful resume begins with the same rate."""
        if self._latest is not None and self._latest.step == self._controls.index:
            self._barrier.alone(RESUMES, self._note_schedule, self._latest)

    def _mark(self) -> None:
        controls = self._controls
        self._latest = Mark(
            controls.index,
            time.time(),
            self._state(),
            self._first,
            controls.floor,
            controls.trends(),
            is_calm=controls.rising_since is None,
        )
        self._write(self._latest)

    def _note_schedule(self, mark: Mark) -> None:
        schedule = Schedule.of(self._watched, self._schedulers)
        if schedule != mark.state.schedule:
            mark.state.schedule = schedule
            self._write(mark)

    def _write(self, mark: Mark) -> None:
        with suppress(OSError):  # the disk may be full for a while, and the room is the script's
            self._ledger.write_mark(mark)

    def _state(self) -> State:
        return State.of(self._watched, self._schedulers, self._count_updates())

    def _recognise(self) -> Resume:
        now = self._state()
        start = recognise(now, self._ledger.read_marks())
        mark = start.mark
        if mark is None:
            self._first = now if start.step <= 1 else None  # updates during `backward` are seen one late
            return Resume(start.step)
        self._first = mark.first
        return Resume(
            start.step,
            mark.step,
            mark.trends if start.is_exact else None,
            mark.floor if start.is_exact else None,
            self._describe_weights(start, mark) if start.unloaded else None,
            self._watched.where(start.unloaded[0]) if start.unloaded else None,
            _describe_schedule(now.schedule, mark) if start.has_new_schedule else None,
            2 * len(start.unloaded) >= len(mark.state.weights),
            is_sound=start.is_exact and mark.is_calm,
        )

    def _describe_weights(self, start: Start, mark: Mark) -> str:
        names = ", ".join(map(self._watched.label, start.unloaded[:_MOST_NAMED]))
        return compose(
            f"the script has resumed its optimizer from its checkpoint of step {mark.step}, but not all "
            "of the weights",
            evidence=(
                f"{len(start.unloaded)} of the {len(mark.state.weights)} tensors that were compared are not "
                f"as they were saved, such as {names}"
            ),
            advice=(
                "look at what `load_state_dict` returns: with `strict=False` it ignores keys that have a "
                "wrapper's prefix, such as `module.`."
            ),
        )


def _describe_schedule(now: Schedule, mark: Mark) -> str:
    saved = mark.state.schedule
    evidence = (
        f"the learning rate was {max(saved.rates, default=0):.3g} at the save, "
        f"and is {max(now.rates, default=0):.3g} now"
    )
    if now.position is not None and saved.position is not None:
        evidence = f"its scheduler's count went from {saved.position} to {now.position}, and {evidence}"
    return compose(
        f"the script has resumed from its checkpoint of step {mark.step}, but its schedule has restarted",
        evidence=evidence,
        advice=(
            "if that is not intended, save and load the scheduler's `state_dict`, or the step that the "
            "learning rate is computed from"
        ),
    )
