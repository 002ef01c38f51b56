"""Has the masks leave a weight in every output channel. The worker's pruner and mask repairs apply it."""

from collections.abc import Iterator

from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import Clues, RemedyType, Variant, Wording
from guard.records import Action

EXPERIMENT = "live_channels"


class LiveChannels(RemedyType):
    """Its value is True."""

    action = Action.ADJUST_PRUNING
    setting = "live_channels"
    experiments = (Wording(EXPERIMENT, "when every channel keeps a weight"),)

    def describe(self, value: bool) -> str:
        return "a weight kept in every channel"

    def abbreviate(self, value: bool) -> str:
        return "live channels"

    def variants(self, clues: Clues) -> Iterator[Variant]:
        if clues.has_empty_channels and not clues.settings.live_channels:
            yield Variant(EXPERIMENT, {self.setting: True})

    def cure(self, case: Case, experiment: str) -> Plan:
        reason = "changed the masks to keep a weight in every channel, at the same sparsity"
        return plans.give_back_skips(case, Plan(reason, (self.action,), {self.setting: True}))

    def cause(self, traced: str | None) -> str:
        return "empty_channel"
