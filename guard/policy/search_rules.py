"""What is allowed in a trial of a hyperparameter search, whose settings are being measured."""

from guard.config import GuardConfig
from guard.policy.case import Case, Plan
from guard.records import Action, Kind, Overrides, Phase, Update

_FAILED_STEPS = (Kind.NON_FINITE, Kind.STEP_ERROR, Kind.SCALE_COLLAPSE)
_OF_THE_MACHINES = (Kind.FAULTY_HOST, Kind.REPLICA_MISMATCH)
_UNTOUCHED = "changed nothing, since this is a trial of a hyperparameter search"


def within_a_search(case: Case, plan: Plan) -> Plan:
    """Skip bad batches, and report the rest. Change no setting, and never end the study."""
    kind = case.incident.kind
    is_only_a_warning = not (plan.actions or plan.changes or plan.undo)
    is_local = plan.actions in ((Action.SKIP,), (Action.RETRY,))
    is_a_repair = kind in _OF_THE_MACHINES and Action.HALT not in plan.actions
    if is_only_a_warning or is_local or is_a_repair or kind is Kind.NEW_START:
        return plan
    if kind not in _FAILED_STEPS:
        return Plan(_UNTOUCHED)
    has_trained = case.step > len(case.overrides.skipped)
    if case.incident.phase is Phase.INPUT and has_trained and case.evidence.update is not Update.HARMFUL:
        return Plan("skipped the batch", (Action.SKIP,))
    return Plan(f"{_UNTOUCHED}. It goes on as it would without the guard", tolerates=True)


def only_observes(overrides: Overrides, config: GuardConfig) -> bool:
    """Tell whether steps go through unhindered, as they do in a trial whose settings have made it fail."""
    if config.mode == "observe":
        return True
    return bool(config.search and overrides.remedies and overrides.remedies[-1].tolerates)
