"""The race of a script whose steps cannot be run again. Copies of the model train on its next steps."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from statistics import fmean, median
from typing import NamedTuple

import torch

from guard.config import GuardConfig
from guard.detectors.damage import DEAD_MODEL, DamageDetector
from guard.detectors.horizons import EARLY_STEPS
from guard.detectors.rounding import LOST_UPDATES, UNDERFLOW
from guard.policy import race_rules
from guard.policy.case import Case
from guard.policy.race_rules import COOL_DOWN_STEPS
from guard.policy.remedies import lower_rate
from guard.policy.requests import LapRequest, next_lap
from guard.records import Fault, Lap, Overrides, Update
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.earlier_weights import EarlierWeights
from guard_agents.diagnosis.obstacles import Inconclusive, attempt, heed_sigterm
from guard_agents.diagnosis.race import not_raced, racing, with_allowance, with_lap
from guard_agents.diagnosis.recorded_losses import RecordedStep
from guard_agents.diagnosis.recorder import Recorder
from guard_agents.diagnosis.recording import Recording
from guard_agents.diagnosis.shadow import Shadow, can_be_shadowed
from guard_agents.diagnosis.signs import SignWatch
from guard_agents.model.watched import Watched
from guard_agents.remedies.precision import DTYPES, overridden_autocast
from guard_agents.restore.memory_budget import MEMORY
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.rng import RngState, preserved_rng
from guard_agents.torch_internals.compiler import has_compiled_code

_MOST_BYTES = 2**27
"""Of the batches and other constants in all recordings, which stay on the device."""
_MOST_RATES = 2 * EARLY_STEPS
_FEWEST_STEPS = 20


@dataclass
class _Tape:
    """The steps that have been recorded since a sign was first seen."""

    revision: int
    recorder: Recorder
    most_bytes: int
    steps: list[RecordedStep] = field(default_factory=list)
    largest_norm: float = 0.0
    has_writes: bool = False
    """The script has written to weights itself, which no recording holds."""
    obstacle: str | None = None

    def add(self, recording: Recording, rng: RngState, result: StepResult) -> None:
        recording.finish(result.context.loss_value)
        self.steps.append(RecordedStep(recording, result.context.loss, rng))
        self.has_writes |= result.verdict.signals.wrote_in_body
        if result.verdict.overflowed:
            recording.witness = None
        else:
            self.largest_norm = max(self.largest_norm, result.verdict.grad_norm or math.inf)
        self.obstacle = recording.obstacle
        if recording.black_boxes or recording.is_partial:
            self.obstacle = "a part of the loss cannot be recorded"
        if sum(step.recording.held_bytes for step in self.steps) > self.most_bytes:
            self.obstacle = "its batches are too large to keep"
        if self.obstacle is not None:
            self.steps = []


class _HeldSign(NamedTuple):
    """A sign that has lasted, and waits for the steps of the cool-down to be recorded."""

    fault: Fault
    control: Shadow
    rates: list[float]
    """The script's own, in each step that the weights have had."""
    steps_before: int
    """How many steps the tape had by then."""


class _Leader(NamedTuple):
    """The contender that has done best so far."""

    lap: Lap
    overrides: Overrides
    shadow: Shadow
    detector: DamageDetector


class RecordedRace:
    """Races from the start of the run, on one rank.

    The control is the run's own state once a sign has lasted. A contender makes as many updates, on the steps
    since the sign was first seen, over and over. Both then cool down on steps that neither has trained on.
    The run goes on from a winner's state, because the script may end too soon for a new start.
    """

    def __init__(
        self,
        config: GuardConfig,
        defer: Callable[[Fault], None],
        points: RestorePoints,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        self._config = config
        self._defer = defer
        self._points = points
        self._progress = progress
        self._watched = watched
        self._ranks = ranks
        self._rates: deque[float] = deque(maxlen=_MOST_RATES)
        self._tape: _Tape | None = None
        self._held: _HeldSign | None = None
        self._running: tuple[Recording, RngState] | None = None
        self._leader: _Leader | None = None
        self._spent = 0
        self.after_take_over: Callable[[], None] = lambda: None
        """Called once the script's model holds a winner's weights."""

    @property
    def holds_a_sign(self) -> bool:
        return self._held is not None

    def wants_recording(self, signs: SignWatch) -> bool:
        """Call this before each step. It lets go of the recordings once no race can come of them."""
        self._leader = None
        revision = self._progress.overrides.revision
        is_wanted = self._held is not None or (signs.may_race_soon and signs.onset == 0)
        if not is_wanted or (self._tape is not None and self._tape.revision != revision):
            self._tape = None
            self._held = None
            return False
        if self._tape is None and self._ranks.size == 1 and can_be_shadowed(self._watched):
            self._tape = None if has_compiled_code() else self._new_tape(revision)
        return self._tape is not None and self._tape.obstacle is None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Put this around the user's code in a real step that nothing else records or probes."""
        assert self._tape is not None
        rng = RngState.capture(self._watched.device)
        held = self._held
        cool_down = [] if held is None else self._tape.steps[held.steps_before :]
        needs_witness = held is not None and not any(step.recording.witness for step in cool_down)
        with self._tape.recorder.recording(is_exact=needs_witness) as recording:
            self._running = recording, rng
            yield

    def after_step(self, result: StepResult, signs: SignWatch) -> None:
        """Take in an accepted step, and pass a held sign on once its race can be run, or cannot."""
        self._rates.append(result.verdict.lr or 0.0)
        if self._held and self._held.fault.evidence.cause in lower_rate.SIGNS and signs.has_to_wait:
            self._held = None
            signs.put_off()
        running, tape, held = self._running, self._tape, self._held
        self._running = None
        if running is None or tape is None or not math.isfinite(result.verdict.loss):
            return
        tape.add(*running, result)
        if held is None:
            return
        fault = held.fault.replace(incident=held.fault.incident.replace(step=self._progress.index))
        if tape.obstacle is not None:
            self._held = None
            self._defer(not_raced(fault, tape.obstacle))
        elif len(tape.steps) == held.steps_before + COOL_DOWN_STEPS:
            self._defer(fault)

    def forget_step(self) -> None:
        """The step has failed, so its recording is of no use."""
        self._running = None

    def take_sign(self, fault: Fault) -> None:
        """Hold the fault back for the steps of the cool-down, or pass it on if it can have no race."""
        fault = fault.replace(evidence=fault.evidence.replace(update=Update.APPLIED))
        tape, age = self._tape, self._progress.updates
        case = Case(fault, self._progress.overrides, self._config)
        is_known = fault.evidence.unstable or race_rules.needs_no_race(case)
        can_race = self._can_differ(fault) and age <= len(self._rates)
        if is_known or tape is None or not (can_race and self._next_lap(self._allowed(fault))):
            self._defer(fault)
            return
        try:
            if len(tape.steps) < _FEWEST_STEPS:
                raise Inconclusive(tape.obstacle or "too few steps could be recorded")
            control = attempt(partial(Shadow.of_the_present, self._watched), self._ranks)
        except Inconclusive as obstacle:
            self._defer(not_raced(fault, obstacle))
            return
        self._held = _HeldSign(fault, control, list(self._rates)[-age:], len(tape.steps))

    def after_sign(self, fault: Fault, signs: SignWatch) -> Fault:
        """Add the laps to the evidence, if the race's steps have been recorded."""
        tape, held = self._tape, self._held
        self._tape = None
        self._held = None
        if tape is not None and held is not None:
            try:
                fault = self._race(self._allowed(fault), tape, held, signs)
            except Inconclusive as obstacle:
                self._leader = None
                fault = not_raced(fault, obstacle)
        self._spent += sum(lap.steps for lap in fault.evidence.laps)
        signs.after_race(fault)
        return fault

    def take_over_from_winner(self, signs: SignWatch) -> int:
        """After a rollback, go on from the race's winner, if any. Return how many updates that has had."""
        leader = self._leader
        self._leader = None
        if leader is None or self._progress.updates:
            return 0
        if self._progress.overrides.latest != leader.overrides.latest:
            return 0
        leader.shadow.hand_over()
        self._progress.updates = leader.shadow.updates
        signs.take_over(leader.detector)
        self.after_take_over()
        return leader.shadow.updates

    def _new_tape(self, revision: int) -> _Tape:
        """The script's own steps have to fit beside it, so it leaves them what torch has cached, and more."""
        device = self._watched.device
        room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else MEMORY.room()
        return _Tape(revision, Recorder(self._watched), min(_MOST_BYTES, room))

    def _can_differ(self, fault: Fault) -> bool:
        """Tell whether the sides can differ as this sign asks. A recording has casts and masks built in."""
        cause = fault.evidence.cause
        if cause == UNDERFLOW and any(
            weight.dtype in HALF_TYPES for weight in self._watched.parameters.values()
        ):
            return False
        return cause in lower_rate.SIGNS or (cause in (UNDERFLOW, LOST_UPDATES) and fault.evidence.onset == 0)

    def _allowed(self, fault: Fault) -> Fault:
        return with_allowance(fault, self._config, self._spent)

    def _next_lap(self, fault: Fault) -> LapRequest | None:
        return next_lap(fault, self._progress.overrides, self._config)

    def _race(self, fault: Fault, tape: _Tape, held: _HeldSign, signs: SignWatch) -> Fault:
        start = self._points.read(0)
        if start is None:
            raise Inconclusive("no snapshot or checkpoint is as old as step 0")
        weights = attempt(partial(EarlierWeights, self._watched, start), self._ranks)
        with racing(fault, self._ranks) as work, preserved_rng(self._watched.device):
            while request := self._next_lap(fault):
                work.now_at(f"training a copy of the model {race_rules.describe_entry(request.entry)}")
                if request.entry == race_rules.CONTROL:
                    run_lap = partial(self._control_lap, fault, request, tape, held)
                else:
                    run_lap = partial(self._contenders_lap, request, tape, held, weights, signs)
                fault = with_lap(fault, attempt(run_lap, self._ranks))
        if tape.has_writes or not held.control.is_confirmed:
            # Only a dead model gets this far. It takes no winner's weights, and starts again from step 0.
            self._leader = None
        return fault

    def _control_lap(self, fault: Fault, request: LapRequest, tape: _Tape, held: _HeldSign) -> Lap:
        lap = self._lap(request, tape, held, held.control)
        if fault.evidence.cause != DEAD_MODEL:
            if tape.has_writes:
                raise Inconclusive("the script writes to the weights itself")
            if not held.control.is_confirmed:
                raise Inconclusive("the script changes gradients or buffers in a way that cannot be recorded")
        return lap

    def _contenders_lap(
        self, request: LapRequest, tape: _Tape, held: _HeldSign, weights: EarlierWeights, signs: SignWatch
    ) -> Lap:
        shadow = Shadow.of_the_start(self._watched, weights)
        lap = self._lap(request, tape, held, shadow)
        if lap.last_loss is not None and (key := shadow.left_untrained(weights)) is not None:
            raise Inconclusive(f"{self._watched.label(key)} is no longer trained, so no copy can catch up")
        if race_rules.takes_the_lead(lap, self._leader and self._leader.lap):
            self._leader = None  # so that its copy of the state is freed first
            shadow.catch_up_on_counts(weights)
            shadow.park()
            self._leader = _Leader(lap, request.overrides, shadow, signs.detector_for_a_twin(shadow.updates))
        return lap

    def _lap(self, request: LapRequest, tape: _Tape, held: _HeldSign, shadow: Shadow) -> Lap:
        is_control = shadow is held.control
        settings = request.overrides.latest
        shadow.has_masters = settings.master_weights
        cool_down = tape.steps[held.steps_before :][:COOL_DOWN_STEPS]
        steps = [] if is_control else list(islice(cycle(tape.steps[: held.steps_before]), len(held.rates)))
        rates = [] if is_control else list(held.rates)
        rates += [held.rates[-1] * (1 - place / COOL_DOWN_STEPS) for place in range(COOL_DOWN_STEPS)]
        present_rate = self._rates[-1]
        losses: list[float] = []
        for place, (step, rate) in enumerate(zip([*steps, *cool_down], rates, strict=True)):
            heed_sigterm(self._ranks)
            factor = request.overrides.settings_at(request.end + place).lr_factor
            with overridden_autocast(DTYPES[settings.precision]) if settings.precision else nullcontext():
                witness = step.recording.witness if is_control else None
                losses.append(shadow.train(step, factor * rate / present_rate, tape.largest_norm, witness))
            if not math.isfinite(losses[-1]):
                return Lap(
                    entry=request.entry, end=request.end, steps=len(losses), first_loss=0, last_loss=None
                )
        return Lap(
            entry=request.entry,
            end=request.end,
            steps=len(losses),
            first_loss=median(losses[:COOL_DOWN_STEPS]),
            last_loss=fmean(losses[-COOL_DOWN_STEPS // 2 :]),
        )
