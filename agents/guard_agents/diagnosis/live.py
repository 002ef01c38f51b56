"""Diagnosis of a step that cannot be run again: by the cheap checks, and by probing the steps that follow."""

import contextlib
from collections import deque
from contextlib import ExitStack

from guard.detectors import Alarm
from guard.detectors.horizons import RECENT_STEPS
from guard.policy import live_rules
from guard.records import Evidence, Fault, Kind, Phase, Update
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.diagnosis import Diagnosis, trend_evidence
from guard_agents.diagnosis.experiments import Findings
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.live_examiner import LiveExaminer
from guard_agents.diagnosis.live_trials import LiveTrials
from guard_agents.diagnosis.origin import OUTSIDE_PYTORCH, Origin
from guard_agents.diagnosis.probe import LiveProbe
from guard_agents.diagnosis.recorded_race import RecordedRace
from guard_agents.diagnosis.signs import SignWatch
from guard_agents.diagnosis.summary import summarise
from guard_agents.diagnosis.tracing import first_origin, origin_of
from guard_agents.model.watched import Watched
from guard_agents.step.context import ANY_FINITE
from guard_agents.step.detectors import Detectors
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.step.undo import Undo, clear_gradients
from guard_agents.torch_internals.compiler import has_compiled_code, is_under_a_transform

_MOST_PROBED_STEPS = 50
_LONGEST_GAP_IN_BAD_DATA = 10


class LiveDiagnosis(Diagnosis[None]):
    """A vetoed update needs no undoing but the buffers'. The script's schedule and generators go on."""

    def __init__(
        self,
        examiner: LiveExaminer,
        trials: LiveTrials,
        signs: SignWatch,
        race: RecordedRace,
        undo: Undo,
        detectors: Detectors,
        finiteness: FinitenessCheck,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        super().__init__(watched, ranks)
        self._examiner = examiner
        self._trials = trials
        self._signs = signs
        self._race = race
        self._undo = undo
        self._detectors = detectors
        self._finiteness = finiteness
        self._progress = progress
        self._is_probing = False
        """On all ranks, though one that runs compiled code has no probe."""
        self._probe: LiveProbe | None = None
        self._probing = ExitStack()
        self._probe_until = self._probe_again_from = 0
        self._failed_at = -RECENT_STEPS
        self._failing_since = 0
        self._bad_data_at: deque[int] = deque(maxlen=RECENT_STEPS)
        """The latest steps that failed on their data while the loss was not rising."""
        self._origin: tuple[Origin, int] | None = None
        """As last traced, with its rank."""

    def before_step(self) -> list[float]:
        """Return the gradient norms above which this step's update is vetoed."""
        index = self._progress.index
        self._is_probing = index < self._probe_until
        # Compiled kernels hide their operations, and run eagerly they may not fit the device.
        can_probe = self._is_probing and not (has_compiled_code() or is_under_a_transform())
        self._probe = LiveProbe(self._watched) if can_probe else None
        with contextlib.suppress(RuntimeError):  # compiled code has called the optimizer
            self._probing.enter_context(self._examiner.recording())
            is_free = self._examiner.held_since is None and self._probe is None
            if self._race.wants_recording(self._signs) and is_free:
                self._probing.enter_context(self._race.recording())
        self._probing.enter_context(self._signs.sampling())
        if self._probe is not None:
            self._probing.enter_context(self._probe)
        # A veto cannot be taken back, and only later steps show whether a finite gradient did harm.
        return [ANY_FINITE] * len(self._watched.optimizers)

    def after_step(self) -> None:
        self._probing.close()

    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        if not (result.verdict.failed or result.verdict.overflowed):
            self._trials.after_sound_step()
        alarm = self._examiner.alarm_to_answer(alarm, result)
        self._race.after_step(result, self._signs)
        is_taken_up = alarm is not None or self._examiner.held_since is not None or self._race.holds_a_sign
        self._signs.after_commit(result, may_raise=not is_taken_up)
        return alarm

    def examine(self, fault: Fault) -> Fault:
        if fault.incident.kind is Kind.DAMAGE:
            return self._race.after_sign(fault, self._signs)
        fault = self._examiner.examine(fault)
        rate = self._detectors.rate_at(fault.evidence.onset)
        return fault.replace(evidence=fault.evidence.replace(rate_at_onset=rate))

    def take_over_from_winner(self) -> int:
        """After a rollback, go on from a race's winner, if any. Return how many updates that has had."""
        return self._race.take_over_from_winner(self._signs)

    def take_back(self, result: StepResult) -> None:
        self._undo.restore_buffers()
        # The script clears the gradients of its optimizers, unless a `step` that was left out does that.
        known = [adapter for adapter in self._watched.adapters if adapter.is_known]
        clear_gradients(self._watched, spared={id(each) for adapter in known for each in adapter.weights()})

    def investigate(self, failure: Failure, result: StepResult) -> Fault:
        """Say what is known of the failed step, and take back what can be."""
        self._race.forget_step()
        findings = self._trace(failure, result)
        evidence = self._evidence(failure, result, findings.origin)
        findings = self._trials.after_failed_step(failure, evidence, findings)
        return summarise(failure, findings, evidence, self._watched, self._ranks.gather(self._ranks.host))

    def _evidence(self, failure: Failure, result: StepResult, origin: Origin | None) -> Evidence:
        """Also puts the buffers back."""
        was_finite = not self._ranks.any(not self._finiteness.model_is_finite())
        is_refused = result.context.vetoed or result.context.refused is not None  # or by the layout itself
        was_vetoed = self._ranks.any(is_refused) or result.verdict.overflowed
        if was_vetoed:
            self.take_back(result)
        elif not was_finite:
            self._undo.restore_buffers()
        update = Update.VETOED if was_vetoed else Update.APPLIED
        is_spoilt = self._ranks.any(result.context.veto_failed or not self._finiteness.model_is_finite())
        if failure.symptom.phase is Phase.OPTIMIZER or is_spoilt:
            update = Update.HARMFUL
        evidence = trend_evidence(failure, self._detectors, self._rise_behind(failure, origin))
        evidence = evidence.replace(update=update)
        traced_cause = origin.cause if origin else None
        onset = live_rules.onset_of_failures(evidence, traced_cause, self._failing_since, failure.index)
        return evidence.replace(onset=onset)

    def _rise_behind(self, failure: Failure, origin: Origin | None) -> int | None:
        """Return the onset of a rise that may have led to this failure.

        A model that blows up can spoil its own inputs, but not those that were bad before it did.
        """
        rising_since = self._detectors.rising_since
        if origin is None or origin.phase is not Phase.INPUT:
            return rising_since
        if rising_since is None:
            self._bad_data_at.append(failure.index)
            return None
        was_bad_before = any(rising_since - RECENT_STEPS < step < rising_since for step in self._bad_data_at)
        return None if was_bad_before else rising_since

    def _trace(self, failure: Failure, result: StepResult) -> Findings:
        """A fault that comes back arms the probe for twice as long as it took to."""
        index, gap = failure.index, failure.index - self._failed_at
        self._failing_since, self._failed_at = self._failing_since if gap == 1 else index, index
        if self._is_probing:
            mine = None
            if self._probe is not None and not has_compiled_code():
                mine = origin_of(failure.symptom, result.context, self._probe, self._watched)
                self._trials.note_types(self._probe.dtypes)
            self._origin = first_origin(mine and _minding_data(mine), self._ranks)
            self._probe_until, self._probe_again_from = 0, index + RECENT_STEPS
        elif gap > 1:  # it may be another fault than the one that was traced
            self._origin = _presumed(self._origin, failure, gap)
        is_collapse = failure.symptom.kind is Kind.SCALE_COLLAPSE
        wants_origin = self._origin is None and (gap == 1 or index >= self._probe_again_from)
        if not self._is_probing and wants_origin and (gap < RECENT_STEPS or is_collapse):
            self._probe_until = index + 1 + min(2 * gap, _MOST_PROBED_STEPS)
        origin, rank = self._origin or (None, failure.rank)
        return Findings(rank, origin=origin)


def _presumed(traced: tuple[Origin, int] | None, failure: Failure, gap: int) -> tuple[Origin, int] | None:
    """Bad data comes in stretches that hold sound batches too, and to trace each step would be slow."""
    if traced is None or traced[0].phase is not Phase.INPUT or gap > _LONGEST_GAP_IN_BAD_DATA:
        return None
    detail = f"{failure.symptom.text}, shortly after a step that failed on its data"
    return Origin(phase=Phase.INPUT, detail=detail, cause="bad_input"), traced[1]


def _minding_data(origin: Origin) -> Origin:
    """The probe was shown no batch, so a bad value that it never saw made has come with the data."""
    if not origin.foreign or origin.operation == OUTSIDE_PYTORCH or origin.phase is Phase.BACKWARD:
        is_a_target = origin.of_the_data and origin.phase is Phase.LOSS  # a gradient needs no gradient either
        return origin.replace(phase=Phase.INPUT) if is_a_target else origin
    reader = f"`{origin.operation}`" + (f", called from {origin.source}" if origin.source else "")
    detail = f"the data, or a tensor from an earlier step, held {origin.value}. It was first read by {reader}"
    return Origin(
        phase=Phase.INPUT, source=origin.source, value=origin.value, detail=detail, cause="bad_input"
    )
