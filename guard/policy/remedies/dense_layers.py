"""Exempts a layer from pruning. The worker's pruner and mask repairs apply it."""

from collections.abc import Iterator

from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import Clues, RemedyType, Variant, Wording, some_of
from guard.records import Action

EXPERIMENT = "dense_layers"
_LISTED_IN_A_REPORT = 6


class DenseLayers(RemedyType):
    """Its value holds the names of the exempt parameters."""

    action = Action.ADJUST_PRUNING
    setting = "dense"
    experiments = (Wording(EXPERIMENT, "with that layer unpruned", is_failure_told=False),)

    def describe(self, value: tuple[str, ...]) -> str:
        return f"dense: {some_of(value, _LISTED_IN_A_REPORT)}"

    def abbreviate(self, value: tuple[str, ...]) -> str:
        return f"{len(value)} kept dense"

    def variants(self, clues: Clues) -> Iterator[Variant]:
        for key, name in clues.pruned_upstream.items():
            yield Variant(EXPERIMENT, {self.setting: (*clues.settings.dense, name)}, blames=key)

    def cure(self, case: Case, experiment: str) -> Plan:
        names = case.evidence.parameters
        dense = tuple(dict.fromkeys((*case.settings.dense, *names)))
        plan = Plan(f"exempted {some_of(names)} from pruning", (self.action,), {self.setting: dense})
        return plans.give_back_skips(case, plan)
