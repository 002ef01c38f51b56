"""Raises the learning rate from 0 over the first steps. `Overrides.settings_at` applies it."""

from collections.abc import Sequence

from guard.policy.remedies.contract import OptimizerFacts, RemedyType
from guard.records import Action
from guard.records.directives import WARM_UP

STEPS = 30


class WarmUp(RemedyType):
    """Its value is the first step of the warm-up, and the first one after it."""

    action = Action.LOWER_LR
    setting = WARM_UP

    def describe(self, value: list[int]) -> str:
        return f"a warm-up of {value[1] - value[0]} steps"

    def abbreviate(self, value: list[int]) -> str:
        return "warm-up"

    def can_act_on(self, optimizers: Sequence[OptimizerFacts]) -> bool:
        return any(optimizer.has_rate() for optimizer in optimizers)


def starting_at(step: int) -> dict[str, list[int]]:
    """Return the change of the settings that begins a warm-up at this step."""
    return {WARM_UP: [step, step + STEPS]}
