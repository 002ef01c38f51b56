"""Writes what the experiments found as one fault: an incident for people, and evidence for the policy."""

from guard.policy import remedies
from guard.policy.remedies import dense_layers, live_channels
from guard.records import Evidence, Experiment, Fault, Incident, Kind, Phase
from guard.text.messages import compose
from guard_agents.diagnosis.experiments import Findings
from guard_agents.diagnosis.failure import Failure
from guard_agents.diagnosis.origin import OUTSIDE_PYTORCH, Origin
from guard_agents.model.watched import Watched

_PASSES = {
    Experiment.SAME_BATCH: "the same batch passes when run again",
    Experiment.NEXT_BATCH: "other batches pass",
    Experiment.EARLIER_BATCH: "the previous batch still passes",
}
_OUTSIDE_THE_MODEL = {Phase.INPUT: "in the input data", Phase.LOSS: "in the loss"}


def summarise(
    failure: Failure, findings: Findings, evidence: Evidence, watched: Watched, hosts: list[str]
) -> Fault:
    symptom, origin = failure.symptom, findings.origin
    suspects = tuple(watched.where(key) or key for key in findings.suspects)
    evidence = evidence.replace(trials=tuple(findings.trials), parameters=suspects)
    clauses = [] if origin is not None and symptom.kind is Kind.NON_FINITE else [symptom.text]
    if origin is not None and origin.cause == "invalid_parameter" and origin.detail:
        clauses = ["a distribution rejected its argument"]  # torch's own text is mostly shapes
    if symptom.kind is Kind.GRADIENT_SPIKE and evidence.grad_norm:
        clauses = [f"{symptom.text}, where the usual norm is {evidence.grad_norm:.3g}"]
    if origin is not None:
        clauses += [_birth(origin, watched), origin.detail]
    masks_cure = any(map(evidence.passed, (live_channels.EXPERIMENT, dense_layers.EXPERIMENT)))
    if masks_cure and (blamed := findings.suspects or findings.emptied):
        emptied = blamed[0] in findings.emptied
        clauses.append(
            f"pruning has {'emptied channels of' if emptied else 'thinned'} {watched.label(blamed[0])}"
        )
    clauses += _results(evidence, findings)
    headline, *facts = [clause for clause in clauses if clause] or [symptom.text]
    key = origin.key if origin is not None else next(iter(symptom.keys), None)
    incident = Incident(
        step=failure.index,
        kind=symptom.kind,
        message=compose(headline, where=_place(origin, watched) if origin else "", evidence=facts),
        rank=findings.rank,
        host=hosts[findings.rank] if findings.rank is not None and findings.is_repeatable else None,
        phase=origin.phase if origin is not None else symptom.phase,
        where=watched.where(key),
        operation=origin.operation if origin else None,
        source=origin.source if origin else None,
    )
    return Fault(incident=incident, evidence=evidence.replace(cause=_cause(findings, evidence)))


def _birth(origin: Origin, watched: Watched) -> str:
    if origin.value is None:
        return ""
    if origin.operation is None:
        return f"{watched.label(origin.key)} holds {origin.value}" if origin.key else ""
    what = "code outside PyTorch" if origin.operation == OUTSIDE_PYTORCH else f"`{origin.operation}`"
    if origin.phase is Phase.BACKWARD:
        return f"the backward pass of {what} gave {origin.value}"
    return f"{what} gave {origin.value}"


def _place(origin: Origin, watched: Watched) -> str:
    if origin.value is not None and origin.operation is None:  # the headline names the tensor
        return origin.source or ""
    if origin.phase is Phase.OPTIMIZER:
        place = "in the update" + (f" of {watched.label(origin.key)}" if origin.key else "")
    elif origin.key:
        place = f"in {watched.label(origin.key)}"
    else:
        place = _OUTSIDE_THE_MODEL.get(origin.phase, "outside the model")
    return f"{place}, at {origin.source}" if origin.source else place


def _results(evidence: Evidence, findings: Findings) -> list[str]:
    same = []
    passes = [words for experiment, words in _PASSES.items() if evidence.passed(experiment)]
    for experiment, wording in reversed(remedies.experiments().items()):  # the largest change first
        passed = evidence.passed(experiment)
        if passed:
            passes.append(f"the step passes {wording.condition}")
        elif passed is False and wording.is_failure_told:
            same.append(wording.condition)
    if evidence.passed(Experiment.NEXT_BATCH) is False:
        same.append("on other batches")
    asks_for_more = not passes and findings.origin is not None and findings.origin.operation is not None
    precision = "the step is in fp32 already" if asks_for_more and findings.halves == set() else ""
    untested = f"some experiments could not run ({findings.obstacle})" if findings.obstacle else ""
    varies = "" if findings.is_repeatable else "each run of the step gives a different loss"
    return [precision, "the step also fails " + " and ".join(same) if same else "", *passes, varies, untested]


def _cause(findings: Findings, evidence: Evidence) -> str | None:
    if evidence.passed(Experiment.SAME_BATCH):
        return "transient" if findings.is_repeatable else "unrepeatable"
    cause = findings.origin.cause if findings.origin else None
    for remedy, _ in remedies.proven(evidence):
        if shown := remedy.cause(cause):
            return shown
    if cause in ("bad_input", "invalid_parameter"):
        return cause
    # A jump in the learning rate may be a coincidence, unless the run has been unsteady since.
    if evidence.cause is not None and (evidence.cause != "lr_jump" or evidence.unstable or cause is None):
        return evidence.cause
    return "overflow" if evidence.unstable else cause
