"""Diagnosis of a step that cannot be run again: by the cheap checks, and by probing the steps that follow."""

import contextlib
import math
from contextlib import ExitStack
from dataclasses import replace

import torch

from guard import policy
from guard.causes import CAUSES
from guard.config import GuardConfig
from guard.detectors import Alarm
from guard.horizons import RECENT_STEPS
from guard.records import Evidence, Fault, Kind, Phase, Update
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis.diagnosis import Diagnosis, trend_evidence
from guard_agents.diagnosis.experiments import Findings
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.live_examiner import LiveExaminer
from guard_agents.diagnosis.origin import OUTSIDE_PYTORCH, Origin
from guard_agents.diagnosis.probe import Probe
from guard_agents.diagnosis.summary import summarise
from guard_agents.diagnosis.tracing import first_origin, origin_of
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.step.detectors import Detectors
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult
from guard_agents.step.undo import Undo, clear_gradients
from guard_agents.tensors.norms import is_finite

_MOST_PROBED_STEPS = 50


class LiveDiagnosis(Diagnosis[None]):
    """A vetoed update needs no undoing but the buffers'. The script's schedule and generators go on."""

    def __init__(
        self,
        config: GuardConfig,
        examiner: LiveExaminer,
        undo: Undo,
        detectors: Detectors,
        finiteness: FinitenessCheck,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        super().__init__(watched, ranks)
        self._config = config
        self._examiner = examiner
        self._undo = undo
        self._detectors = detectors
        self._finiteness = finiteness
        self._progress = progress
        self._probe: Probe | None = None
        self._probing = ExitStack()
        self._probe_until = self._probe_again_from = 0
        self._failed_at = self._spiked_at = -RECENT_STEPS
        self._failing_since = 0
        self._origin: tuple[Origin, int] | None = None
        """As last traced, with its rank."""

    def before_step(self, batch: None) -> list[float] | None:
        index = self._progress.index
        self._probe = Probe(self._watched, None) if index < self._probe_until else None
        with contextlib.suppress(RuntimeError):  # compiled code has called the optimizer
            self._probing.enter_context(self._examiner.recording())
            if self._probe is not None:
                self._probing.enter_context(self._probe.armed())
        # Only a lone spike is an outlier, and a veto cannot be taken back when the next one shows otherwise.
        may_veto = index > self._spiked_at + 1 and policy.may_skip(
            index, self._progress.overrides, self._config
        )
        return self._detectors.limits if may_veto else None

    def after_step(self) -> None:
        self._probing.close()

    def after_commit(self, batch: None) -> None:
        pass

    @collective
    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        return self._examiner.alarm_to_answer(alarm, result)

    @collective
    def examine(self, fault: Fault) -> Fault:
        return self._examiner.examine(fault)

    def take_back(self, result: StepResult) -> None:
        self._undo.restore_buffers()
        clear_gradients(self._watched)

    @collective
    def investigate(self, failure: Failure, result: StepResult, batch: None) -> Fault:
        is_spike = failure.symptom.kind is Kind.GRADIENT_SPIKE
        self._spiked_at = failure.index if is_spike else self._spiked_at
        findings = Findings(failure.rank) if is_spike else self._trace(failure, result)
        evidence = self._evidence(failure, result, findings.origin)
        is_second_in_a_row = not is_spike and self._failing_since == failure.index - 1
        if is_second_in_a_row and self._ranks.any(_clear_carried_activations()):
            text = f"{failure.symptom.text}; the non-finite activations that the script held are now zeros"
            failure = replace(failure, symptom=failure.symptom._replace(text=text))
        return summarise(failure, findings, evidence, self._watched, self._ranks.gather(self._ranks.host))

    def _evidence(self, failure: Failure, result: StepResult, origin: Origin | None) -> Evidence:
        """Also puts the buffers back."""
        was_finite = not self._ranks.any(not self._finiteness.model_is_finite())
        is_refused = result.context.vetoed or result.context.refused is not None  # or by DeepSpeed itself
        was_vetoed = self._ranks.any(is_refused) or result.verdict.overflowed
        if was_vetoed:
            self.take_back(result)
        elif not was_finite:
            self._undo.restore_buffers()
        update = Update.VETOED if was_vetoed else Update.APPLIED
        if failure.symptom.phase is Phase.OPTIMIZER or self._ranks.any(
            not self._finiteness.model_is_finite()
        ):
            update = Update.HARMFUL
        evidence = trend_evidence(failure, self._detectors, self._detectors.rising_since)
        # Weights that fail on batch after batch were spoilt by the last update that they got.
        is_lasting = update is Update.VETOED and self._failing_since < failure.index == self._failed_at
        is_lasting &= not (origin and origin.cause and CAUSES[origin.cause].needs_code_change)
        onset = min(evidence.onset, max(0, self._failing_since - 1)) if is_lasting else evidence.onset
        return evidence.replace(update=update, onset=onset)

    def _trace(self, failure: Failure, result: StepResult) -> Findings:
        """A fault that comes back arms the probe for twice as long as it took to."""
        index, gap = failure.index, failure.index - self._failed_at
        self._failing_since, self._failed_at = self._failing_since if gap == 1 else index, index
        if self._probe is not None:
            mine = origin_of(failure.symptom, result.context, self._probe, self._watched)
            self._origin = first_origin(mine and _minding_data(mine), self._ranks)
            self._probe_until, self._probe_again_from = 0, index + RECENT_STEPS
        elif gap > 1:  # it may be another fault than the one that was traced
            self._origin = None
        is_collapse = failure.symptom.kind is Kind.SCALE_COLLAPSE
        wants_origin = self._origin is None and (gap == 1 or index >= self._probe_again_from)
        if self._probe is None and wants_origin and (gap < RECENT_STEPS or is_collapse):
            self._probe_until = index + 1 + min(2 * gap, _MOST_PROBED_STEPS)
        origin, rank = self._origin or (None, failure.rank)
        return Findings(rank, origin=origin)


@torch.no_grad()
def _clear_carried_activations() -> bool:
    """An RNN's hidden state takes one bad batch into every later step. Returns whether there were any."""
    held = [each for each in alive(torch.Tensor) if type(each) is torch.Tensor]
    spoilt = [each for each in held if each.grad_fn is not None and each.dim() and not is_finite(each)]
    for activation in spoilt:
        with contextlib.suppress(RuntimeError):  # an expanded tensor takes no writes
            activation.data.nan_to_num_(0, 0, -math.inf)
    return bool(spoilt)


def _minding_data(origin: Origin) -> Origin:
    """The probe was shown no batch, so a bad value that it never saw made has come with the data."""
    if not origin.foreign or origin.operation == OUTSIDE_PYTORCH or origin.phase is Phase.BACKWARD:
        return origin
    reader = f"`{origin.operation}`" + (f" ({origin.source})" if origin.source else "")
    detail = f"what {reader} read held {origin.value} already, from the data or from an earlier step"
    return Origin(
        phase=Phase.INPUT, source=origin.source, value=origin.value, detail=detail, cause="bad_input"
    )
