"""Whether dead or hung workers are started again."""

from guard.records import Action, CheckpointReport, CheckpointState, Incident, Kind, Record

_AFTER_A_LOSS = "nothing, unless it keeps happening: then look for an OOM kill in `dmesg`, or for a bad host"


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
        used = budget.used + 1
        restarted = incident.adding(
            action=f"restarting the workers (restart {used} of at most {budget.limit})",
            advice=_AFTER_A_LOSS if incident.kind is Kind.WORKER_LOST else "",
        )
        return restarted.replace(actions=(Action.RESTART,)), budget.replace(used=used)
    halted = incident.adding(
        action=f"halted after too many restarts without a new checkpoint (max_restarts: {budget.limit})",
        advice="find the cause in the workers' output, then start the job again",
    )
    return halted.replace(actions=(Action.HALT,)), budget
