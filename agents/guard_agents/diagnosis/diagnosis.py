"""From a step that failed on some rank to one fault that all ranks hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Generic, TypeVar

from guard.detectors import Alarm
from guard.detectors.horizons import PROGRESS_STEPS
from guard.records import Evidence, Experiment, Fault, Incident, Kind, Phase
from guard.text.progress import SlowWork
from guard_agents.audits.auditor import Auditor
from guard_agents.audits.state import StateAudit
from guard_agents.comm.collectives import Collectives
from guard_agents.data.batch import Batch
from guard_agents.diagnosis.damage_watch import DamageWatch
from guard_agents.diagnosis.experiments import Experiments, Findings
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.lost_time import LostTime
from guard_agents.diagnosis.raised import NotAFault, Raised, examine
from guard_agents.diagnosis.recompute import Recompute
from guard_agents.diagnosis.repeat_check import RepeatCheck
from guard_agents.diagnosis.replayer import Replayer
from guard_agents.diagnosis.replaying_examiner import ReplayingExaminer
from guard_agents.diagnosis.repro import ReproWriter
from guard_agents.diagnosis.samples import with_samples
from guard_agents.diagnosis.summary import summarise
from guard_agents.model.counters import StepCounters
from guard_agents.model.watched import Watched
from guard_agents.restore.restore_points import NoRestorePoint
from guard_agents.step.detectors import Detectors
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult

_BLOWN_UP_NORM = 1e11
"""A gradient this large is a fault with no experiment. It is low enough for the device to veto by itself."""

B = TypeVar("B")
"""The kind of batch that the front end can show."""


class Diagnosis(ABC, Generic[B]):
    """How a session takes a failed step back and finds its cause. Every method is a collective."""

    def __init__(self, watched: Watched, ranks: Collectives) -> None:
        self._watched = watched
        self._ranks = ranks

    def failure_of(self, result: StepResult, own_gradient_norm: float | None) -> Failure:
        return Failure.of_step(result, own_gradient_norm, self._ranks)

    def undiagnosed(self, failure: Failure) -> Fault:
        return failure.undiagnosed(self._watched)

    def after_step(self) -> None:
        """The user's code has run."""

    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        """After each accepted step. An alarm may be held back until later steps can be examined."""
        return alarm

    def examine(self, fault: Fault) -> Fault:
        """Adds the experiments that the policy wants before a rollback, as far as they can be made."""
        return fault

    def after_commit(self, batch: B) -> None:
        """The step on this batch stands."""

    @abstractmethod
    def take_back(self, result: StepResult) -> None:
        """Raises `NoRestorePoint` if that cannot be done."""


class DiagnosisByReplay(Diagnosis[Batch]):
    """For a step that can be run again."""

    def __init__(
        self,
        replayer: Replayer,
        experiments: Experiments,
        examiner: ReplayingExaminer,
        damage: DamageWatch,
        check: RepeatCheck,
        counters: StepCounters,
        repro: ReproWriter,
        recompute: Recompute,
        incidents: Callable[[], Sequence[Incident]],
        detectors: Detectors,
        state_audit: StateAudit,
        auditor: Auditor,
        lost: LostTime,
        progress: Progress,
        watched: Watched,
        ranks: Collectives,
    ) -> None:
        super().__init__(watched, ranks)
        self._replayer = replayer
        self._experiments = experiments
        self._examiner = examiner
        self._damage = damage
        self._check = check
        self._counters = counters
        self._repro = repro
        self._recompute = recompute
        self._incidents = incidents
        self._detectors = detectors
        self._state_audit = state_audit
        self._auditor = auditor
        self._lost = lost
        self._progress = progress
        self._earlier_batch: Batch | None = None
        self._recording = ExitStack()

    def before_step(self, batch: Batch) -> list[float]:
        """Return the gradient norms above which this step's update is vetoed."""
        self._check.agree()
        if not self._progress.updates:
            self._replayer.note_first_pass()
        self._replayer.warm_up(batch)
        self._recompute.before_step(batch)
        self._damage.before_step()
        self._check.before_step(self._progress.index, batch)
        self._recording.enter_context(self._examiner.recording())
        self._recording.enter_context(self._damage.sampling())
        # A large gradient is only a suspicion, and its diagnosis runs the step again.
        may_veto = self._replayer.may_veto_on_suspicion and self._examiner.held_since is None
        limits = self._detectors.limits
        return limits if may_veto else [max(limit, _BLOWN_UP_NORM) for limit in limits]

    def after_step(self) -> None:
        self._recording.close()
        self._check.after_step()
        self._counters.after_step()

    def alarm_to_answer(self, alarm: Alarm | None, result: StepResult) -> Alarm | None:
        alarm = self._examiner.alarm_to_answer(alarm, result)
        return self._damage.after_commit(result, alarm, is_alarm_held=self._examiner.held_since is not None)

    def take_over_from_winner(self) -> bool:
        """After a rollback, go on from the end of a lap that was trained under the same decision, if any."""
        return self._damage.take_over_from_winner()

    def after_commit(self, batch: Batch) -> None:
        self._check.agree()  # while the ranks are together, and before the run is saved
        self._replayer.note_step(batch)
        self._examiner.note_step(batch)
        self._earlier_batch = batch

    def examine(self, fault: Fault) -> Fault:
        if fault.incident.kind is Kind.DAMAGE:
            return self._damage.examine(fault)
        with self._showing_progress(fault.incident.step):
            return self._examiner.examine(fault)

    def take_back(self, result: StepResult) -> None:
        self._replayer.take_back(result)

    def investigate(self, failure: Failure, result: StepResult, batch: Batch) -> Fault | NotAFault:
        """Find the cause by experiments, and leave the run just before the step."""
        with self._lost.counting(), self._showing_progress(failure.index):
            return self._investigate(failure, result, batch)

    def _showing_progress(self, step: int) -> SlowWork:
        start = self._progress.index

        def state() -> str:
            now = self._progress.index
            return "running it again with one thing changed" if now == start else f"replaying step {now}"

        return SlowWork(f"diagnosing step {step}", state, shown=self._ranks.rank == 0)

    def _investigate(self, failure: Failure, result: StepResult, batch: Batch) -> Fault | NotAFault:
        self._replayer.note_fault()
        onsets = (self._detectors.rising_since, self._examiner.held_since)
        rising_since = min((step for step in onsets if step is not None), default=None)
        raised = None
        if failure.symptom.kind is Kind.STEP_ERROR:
            raised = examine(result.context.error, failure, self._watched, self._ranks)
        try:
            self.take_back(result)
        except NoRestorePoint:
            if raised is None or raised.may_be_explained:
                raise
            raise raised.error from raised.error.__cause__
        fault: Fault | NotAFault | None = self._state_audit.non_finite(
            failure.index, max(0, failure.index - 1)
        )
        is_of_the_state = fault is not None
        if fault is None and (raised is None or raised.may_be_explained):
            fault = self._by_experiment(failure, raised, batch, rising_since)
        if fault is None:
            assert raised is not None
            with self._replayer.leaving_no_trace():
                fault = self._experiments.isolate(failure, raised, batch, self._earlier_batch, result)
        if isinstance(fault, Fault) and failure.symptom.phase is not Phase.INPUT and not is_of_the_state:
            fault = self._with_samples(fault, batch)
            self._repro.save(fault.incident, failure, batch, self._detectors.limits)
        return fault

    def _with_samples(self, fault: Fault, batch: Batch) -> Fault:
        if not self._ranks.any(any(part.indices for part in batch.parts)):
            return fault
        with self._replayer.leaving_no_trace():
            samples = self._experiments.samples_at_fault(fault)
        return fault.replace(incident=with_samples(fault.incident, samples, self._incidents()))

    def _by_experiment(
        self, failure: Failure, raised: Raised | None, batch: Batch, rising_since: int | None
    ) -> Fault | None:
        """None for an exception that no bad value explains."""
        limits, unstable = self._detectors.limits, rising_since is not None
        with self._replayer.leaving_no_trace():
            findings = self._experiments.conduct(failure, batch, self._earlier_batch, limits, unstable)
        evidence = trend_evidence(failure, self._detectors, rising_since)
        if raised is not None:
            if raised.cause == "stale_mask" and self._auditor.stale_masks:
                symptom = failure.symptom._replace(keys=tuple(self._auditor.stale_masks))
                failure = replace(failure, symptom=symptom)
            elif not _is_explained(raised, findings, evidence):
                return None
            evidence = evidence.replace(cause=raised.cause) if findings.origin is None else evidence
        fault = summarise(failure, findings, evidence, self._watched, self._ranks.gather(self._ranks.host))
        earlier_fails = fault.evidence.passed(Experiment.EARLIER_BATCH) is False
        if fault.evidence.cause == "invalid_parameter" and earlier_fails:
            self._replayer.keep_step_before()
        return fault


def _is_explained(raised: Raised, findings: Findings, evidence: Evidence) -> bool:
    if findings.origin is not None:
        return True
    if raised.cause == "rejected_value":  # a sound value that is refused every time is the user's bug
        return findings.passed(Experiment.SAME_BATCH) or evidence.unstable
    return raised.cause not in (None, "stale_mask")


def trend_evidence(failure: Failure, detectors: Detectors, rising_since: int | None) -> Evidence:
    """What the steps before a failure say of it."""
    has_learnt = detectors.usual_grad_norm is not None or failure.index > PROGRESS_STEPS
    # What looked like the scaler's first search may have been the fault already.
    dated = 0 if failure.symptom.kind is Kind.SCALE_COLLAPSE and not has_learnt else failure.onset
    onset = min(step for step in (failure.index, dated, rising_since) if step is not None)
    return Evidence(
        onset=onset,
        cause=detectors.schedule_as_cause(onset),
        grad_norm=detectors.usual_grad_norm,
        unstable=rising_since is not None,
        overflowed=failure.is_ridden_out,
    )
