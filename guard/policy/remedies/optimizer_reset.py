"""Clears what an optimizer has learnt about some parameters, or about all."""

from collections.abc import Iterator, Sequence

from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import Clues, OptimizerFacts, RemedyType, Variant, Wording, some_of
from guard.records import Action

EXPERIMENT = "fresh_optimizer"


class OptimizerReset(RemedyType):
    """It happens once, at the step from which the decision holds, and so has no setting."""

    action = Action.RESET_OPTIMIZER
    experiments = (Wording(EXPERIMENT, "with fresh optimizer state"),)

    def can_act_on(self, optimizers: Sequence[OptimizerFacts]) -> bool:
        return any(optimizer.has_state() for optimizer in optimizers)

    def variants(self, clues: Clues) -> Iterator[Variant]:
        # Half precision would spoil fresh moments as well, though perhaps not at once.
        if clues.is_in_the_update and clues.has_trained and not clues.updates_half_weights:
            yield Variant(EXPERIMENT, resets_optimizer=True)

    def cure(self, case: Case, experiment: str) -> Plan:
        return plans.give_back_skips(case, plan(case))


def plan(case: Case) -> Plan:
    """Reset the state of the parameters that the evidence names, or of all if it names none."""
    names = case.evidence.parameters
    scope = f" for {some_of(names)}" if names else ""
    return Plan(f"reset the optimizer's state{scope}", (OptimizerReset.action,), reset=names or ("*",))
