"""Whether dead or hung workers are started again."""

from guard.records import Action, CheckpointReport, CheckpointState, Incident, Record


class RestartBudget(Record):
    """Restarts in a row. Only a newer checkpoint refills it, because a restart loses all other progress."""

    limit: int
    used: int = 0
    revision: int = 0
    step: int = 0
    """With `revision`, the furthest checkpoint so far."""


def refill(budget: RestartBudget, checkpoint: CheckpointReport) -> RestartBudget:
    usable = checkpoint.state in (CheckpointState.VERIFIED, CheckpointState.HEALTHY)
    if usable and (checkpoint.revision, checkpoint.step) > (budget.revision, budget.step):
        return budget.replace(used=0, revision=checkpoint.revision, step=checkpoint.step)
    return budget


def decide_restart(incident: Incident, budget: RestartBudget) -> tuple[Incident, RestartBudget]:
    """The incident with its action, and what is left of the budget."""
    if budget.used < budget.limit:
        return incident.replace(actions=(Action.RESTART,)), budget.replace(used=budget.used + 1)
    summary, newline, details = incident.message.partition("\n")
    reason = (
        f"Halted: the restarts allowed without a new checkpoint are used up (max_restarts: {budget.limit})."
    )
    message = f"{summary.rstrip('.')}. {reason}{newline}{details}"
    return incident.replace(actions=(Action.HALT,), message=message), budget
