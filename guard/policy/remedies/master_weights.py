"""Has the optimizer update fp32 copies of half-precision weights. Its worker's half has the same name."""

from collections.abc import Iterator

from guard.detectors.rounding import LOST_UPDATES
from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import Clues, Contender, RemedyType, Variant, Wording
from guard.policy.remedies.precision import LEAST_GAIN
from guard.records import Action

EXPERIMENT = "master_weights"


class MasterWeights(RemedyType):
    """Its value is True."""

    action = Action.CHANGE_PRECISION
    setting = "master_weights"
    experiments = (Wording(EXPERIMENT, "with fp32 master weights", is_failure_told=False),)

    def describe(self, value: bool) -> str:
        return "fp32 master weights"

    def abbreviate(self, value: bool) -> str:
        return "master weights"

    def variants(self, clues: Clues) -> Iterator[Variant]:
        if clues.is_in_the_update and clues.updates_half_weights:
            yield Variant(EXPERIMENT, {self.setting: True})

    def cure(self, case: Case, experiment: str) -> Plan:
        return plans.give_back_skips(case, self._plan())

    def contenders(self, case: Case) -> Iterator[Contender]:
        if case.evidence.cause == LOST_UPDATES and (plan := plans.roll_back(case, self._plan())):
            yield Contender(self.experiments[0].condition, plan, LEAST_GAIN)

    def _plan(self) -> Plan:
        return Plan("gave the optimizer fp32 master weights", (self.action,), {self.setting: True})

    def cause(self, traced: str | None) -> str:
        return "half_optimizer"
