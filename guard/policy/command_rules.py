"""Rules for what an operator asks for. They hold in every mode, outside all budgets."""

from typing import Any

from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.records import Action, Command


def for_command(case: Case, command: Command) -> Plan:
    match command.verb:
        case "stop":
            # A job asks only once its save is verified, and itself refuses a stop that it cannot save.
            return Plan("stopped, with the state saved in the run's folder", (Action.HALT,))
        case "rollback":
            return _roll_back(case, command.to_step)
        case "set":
            return _set(case, command)


def _roll_back(case: Case, step: int | None) -> Plan:
    if step is None:
        return Plan("refused, because no checkpoint is healthy yet")
    if step > case.step:
        return Plan(f"refused, because the run has not reached step {step}")
    plan = plans.roll_back(case, Plan(keeps_skips=True), step)
    return plan or Plan(f"refused, because no snapshot or checkpoint is as old as step {step}")


def _set(case: Case, command: Command) -> Plan:
    if command.precision and command.precision not in case.evidence.precisions:
        return Plan(f"refused, because the device cannot compute in {command.precision}")
    if command.lr_factor is not None and Action.LOWER_LR in case.evidence.inert:
        return Plan("refused, because no watched optimizer has a learning rate")
    asked: list[tuple[str, Any, Action, str]] = [
        ("lr_factor", command.lr_factor, Action.LOWER_LR, f"the learning-rate factor to {command.lr_factor}"),
        ("precision", command.precision, Action.CHANGE_PRECISION, f"the precision to {command.precision}"),
        ("pruning", command.pruning, Action.ADJUST_PRUNING, "the pruning schedule"),
    ]
    given = [row for row in asked if row[1] is not None]
    if not given:
        return Plan("refused, because it sets nothing")
    fields, values, actions, phrases = zip(*given, strict=True)
    return Plan("set " + " and ".join(phrases), actions, dict(zip(fields, values, strict=True)))
