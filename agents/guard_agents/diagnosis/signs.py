"""Follows a run's signs of damage, and raises a fault for one that lasts."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guard.config import GuardConfig
from guard.detectors.damage import DEAD_MODEL, DEAD_UNITS, DamageDetector, Sign
from guard.detectors.horizons import EARLY_STEPS
from guard.detectors.state import Stateful
from guard.policy import race_rules
from guard.policy.case import Case
from guard.records import Evidence, Fault, Incident, Kind
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.gauges import Gauges
from guard_agents.diagnosis.scout import Scout
from guard_agents.model.watched import Watched
from guard_agents.restore.schedule import spacing_at
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.step.verdict import Verdict

SIGNS = Part(
    "watch for signs of damage", "A run that learns too slowly at too high a learning rate goes unnoticed"
)

_YOUNGEST_RACE = 50
_LONGEST_WAIT = 80
"""A lower rate starts slowly, so a race has to go on for a while past the first sign."""
_STEPS_PUT_OFF = 5
_STEPS_LOOKED_BACK = 150
_MARKS_KEPT = 16


class Mark(NamedTuple):
    """What the run's step from a restore point gave, which a lap from there has to repeat."""

    step: int
    loss: float
    lr: float | None


@dataclass
class _Suspicion(Stateful):
    """What has come of the signs so far."""

    origin: int = 0
    """The step of the weights with which the detector began."""
    onset: int = 0
    seen_at: int = 0
    """The detector's age at the first sign."""
    due_at: int | None = None
    """The age at which a sign that was seen is looked for again. None while there is none."""
    is_rematch: bool = False
    dismissed: list[str] = field(default_factory=list)
    spent: int = 0
    """The steps of the races that were lost."""
    marks: list[Any] = field(default_factory=list)


class SignWatch:
    """Samples a few real steps. Every rank makes the same calls, and holds the same state."""

    def __init__(
        self,
        barrier: Barrier,
        config: GuardConfig,
        gauges: Gauges,
        scouts: Sequence[Scout],
        defer: Callable[[Fault], None],
        detectors: Detectors,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._barrier = barrier
        self._config = config
        self._gauges = gauges
        self._scouts = scouts
        self._defer = defer
        self._detectors = detectors
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._detector = DamageDetector()
        self._suspicion = _Suspicion()
        self._is_sampled = False
        self._due_scouts: list[Scout] = []

    @property
    def may_race_soon(self) -> bool:
        """Whether a sign has been seen, for which a race is allowed."""
        step = self._progress.index
        if self._suspicion.due_at is None and not any(scout.expects_a_race(step) for scout in self._scouts):
            return False
        return race_rules.allowance(self._config, self._progress.index, self.spent) > 0

    @property
    def has_to_wait(self) -> bool:
        """Whether a race would be unfair now, since something newer than the start has yet to be judged.

        Any trial beats a run that has just blown up, and yet a rollback to before the blow-up loses less.
        """
        detectors = self._detectors
        step = self._progress.index
        since = detectors.rising_since
        if detectors.rate_known_to_work(step if since is None else since) is not None:
            return True  # the rate has jumped, which the loss may take a few steps to answer
        age_at_onset = 0 if since is None else self._detector.age - (step - since)
        # A younger run has nothing to go back to, and its race finds a better rate than a rollback does.
        return age_at_onset >= _YOUNGEST_RACE

    @property
    def onset(self) -> int:
        """The step from which a race for the latest sign would start."""
        return self._suspicion.onset

    @property
    def untrained_loss(self) -> float:
        """The run's first loss, or 0 if that is not known."""
        return 0.0 if self._suspicion.origin else self._detector.first_loss

    @property
    def spent(self) -> int:
        """How many steps the races that were lost have trained."""
        return self._suspicion.spent

    def mark_at(self, step: int) -> Mark | None:
        return next((Mark(*mark) for mark in self._suspicion.marks if mark[0] == step), None)

    def sampling(self) -> AbstractContextManager[None]:
        """Put this around the user's code in each real step."""
        detector = self._detector
        is_due = detector.is_due or self._is_looked_for_again(detector.age)
        self._is_sampled = is_due and self._barrier.is_on(SIGNS)
        self._due_scouts = [scout for scout in self._scouts if scout.is_due(self._progress.index)]
        return self._sampling() if self._is_sampled or self._due_scouts else nullcontext()

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_sampled:
                # The audits listen to attention in the second step, and only one listener can.
                stack.enter_context(self._gauges.sampling(with_attention=self._detector.age != 1))
            for scout in self._due_scouts:
                stack.enter_context(scout.sampling())
            yield

    def after_commit(self, result: StepResult, *, may_raise: bool) -> None:
        """Take in an accepted step. Without `may_raise`, another fault is being dealt with."""
        if self._is_sampled:
            self._barrier.together(SIGNS, self._take_in, result.context.index, result.verdict, may_raise)
        else:
            self.note_step(result.context.index, result.verdict)
        for scout in self._scouts:
            scout.note_step(result)
        for scout in self._due_scouts:
            self._barrier.together(SIGNS, self._hear, scout, result, may_raise)

    def _hear(self, scout: Scout, result: StepResult, may_raise: bool) -> None:
        sighting = scout.look(result, self.untrained_loss)
        if sighting is None or sighting.sign.name in self._suspicion.dismissed:
            return
        step = result.context.index
        onset = self._onset_of_a_sign_at(step)
        if sighting.onset is not None:
            onset = sighting.onset - sighting.onset % spacing_at(sighting.onset)
        if may_raise and onset >= self._progress.floor and self._loss_measures_progress():
            self._defer(self._as_fault(sighting.sign, step + 1, onset))

    def _take_in(self, step: int, verdict: Verdict, may_raise: bool) -> None:
        readings = self._gauges.take()
        is_due = self._is_looked_for_again(self._detector.age)
        self.note_step(step, verdict)
        if not math.isfinite(verdict.loss):
            return
        sign = self._detector.judge(readings, seen_at=self._suspicion.seen_at if is_due else None)
        if not may_raise:
            return
        if sign is None or sign.name in self._suspicion.dismissed or not self._loss_measures_progress():
            if is_due:
                self._suspicion.due_at = None
            return
        self._follow(sign, step, is_due=is_due)

    def note_step(self, step: int, verdict: Verdict) -> None:
        """Take in a step that stands, without its sample."""
        suspicion = self._suspicion
        if not math.isfinite(verdict.loss):
            return
        if not self._detector.age:
            # Skips come first, or a rollback in a script whose steps go on forward.
            suspicion.origin = 0 if self._progress.updates <= 1 else step
        if not self._detector.age or step % spacing_at(step) == 0:
            suspicion.marks = [*suspicion.marks[-_MARKS_KEPT:], [step, verdict.loss, verdict.lr]]
        self._detector.note_loss(verdict.loss)

    def take_over(self, detector: DamageDetector) -> None:
        """Go on from where the lap that has won a race from the start has left its own detector."""
        if self._detector.age in (0, detector.age):
            self._detector = detector

    def detector_for_a_twin(self, age: int) -> DamageDetector:
        """Return one for a model that had the same start, and has had this many other updates since."""
        return self._detector.with_only_its_start(age)

    def put_off(self) -> None:
        """Look for the sign that has fallen due again in a few steps."""
        self._suspicion.due_at = self._detector.age + _STEPS_PUT_OFF

    def after_race(self, fault: Fault, *, was_interrupted: bool = False) -> None:
        """Take in the answer to a sign. If that is a rollback, it takes this state back too."""
        suspicion = self._suspicion
        suspicion.spent += sum(lap.steps for lap in fault.evidence.laps)
        if any(fault.evidence.cause in scout.signs for scout in self._scouts):
            suspicion.dismissed += [] if was_interrupted else [str(fault.evidence.cause)]
        elif was_interrupted:
            suspicion.due_at = self._detector.age
        elif not suspicion.is_rematch and race_rules.deserves_rematch(fault, _LONGEST_WAIT):
            suspicion.is_rematch = True
            suspicion.due_at = self._detector.age + _LONGEST_WAIT
        else:
            is_dead = fault.evidence.cause == DEAD_MODEL
            suspicion.dismissed += [DEAD_MODEL, DEAD_UNITS] if is_dead else [str(fault.evidence.cause)]

    def state_dict(self) -> dict[str, Any]:
        return {"detector": self._detector.state_dict(), "suspicion": self._suspicion.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state["detector"])
        self._suspicion.load_state_dict(state["suspicion"])

    def _is_looked_for_again(self, age: int) -> bool:
        due_at = self._suspicion.due_at
        return due_at is not None and age >= due_at

    def _loss_measures_progress(self) -> bool:
        detectors = self._detectors
        if not detectors.judges_loss or detectors.may_be_a_range_test or self._detector.first_loss <= 0:
            return False
        return not self._ranks.any(detectors.is_adversarial)

    def _follow(self, sign: Sign, step: int, *, is_due: bool) -> None:
        suspicion = self._suspicion
        age = self._detector.age
        if suspicion.due_at is None:
            suspicion.seen_at = age
            suspicion.onset = self._onset_of_a_sign_at(step)
        if sign.name == DEAD_MODEL:  # which the user has to hear of, whatever can be done
            suspicion.onset = max(suspicion.onset, self._progress.floor)
        if suspicion.onset < self._progress.floor:  # the script has put other weights in place since
            suspicion.due_at = None
            return
        if suspicion.due_at is None:
            wait = min(max(age * 3 // 2, _YOUNGEST_RACE - age), _LONGEST_WAIT)
            suspicion.due_at = age + wait - 1
        fault = self._as_fault(sign, step + 1, suspicion.onset)
        if not (is_due or race_rules.needs_no_race(Case(fault, self._progress.overrides, self._config))):
            return
        if self.has_to_wait or self._detectors.is_on_a_ramp:
            self.put_off()
            return
        suspicion.due_at = None
        waited = age - suspicion.seen_at
        if waited > _LONGEST_WAIT and not suspicion.is_rematch:  # it was put off, and the rate may have risen
            share = self._detectors.rate_at(step - waited)
            fault = fault.replace(evidence=fault.evidence.replace(rate_at_onset=share))
        self._defer(fault)

    def _onset_of_a_sign_at(self, step: int) -> int:
        if self._detector.age <= EARLY_STEPS:
            return self._suspicion.origin
        marked = [Mark(*mark).step for mark in self._suspicion.marks]
        return max((mark for mark in marked if mark <= step - _STEPS_LOOKED_BACK), default=marked[0])

    def _as_fault(self, sign: Sign, step: int, onset: int) -> Fault:
        text, where = sign.text, None
        if sign.layer is not None:
            # Under a pipeline, only one rank has that layer.
            is_mine = sign.layer in self._watched.modules
            own = [self._watched.label(sign.layer), self._watched.where(sign.layer)] if is_mine else None
            label, where = next(filter(None, self._ranks.gather(own)), ("a layer", None))
            text = text.format(label)
        is_dead_from_the_start = sign.name == DEAD_MODEL and onset == 0
        is_evident = is_dead_from_the_start and self._detector.has_learnt_nothing_since_a_blow_up
        incident = Incident(step=step, kind=Kind.DAMAGE, message=text, where=where or None)
        level = self._detector.share_of_first_loss
        evidence = Evidence(onset=onset, cause=sign.name, unstable=is_evident, level=level)
        return Fault(incident=self._ranks.share(Incident, [incident])[0], evidence=evidence)
