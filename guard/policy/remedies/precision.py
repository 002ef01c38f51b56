"""Runs the step in a precision with more range. Its worker's half has the same name."""

from collections.abc import Iterator

from guard.config import Precision
from guard.detectors.rounding import UNDERFLOW
from guard.policy import plans
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import Clues, Contender, RemedyType, Variant, Wording
from guard.records import Action

LEAST_GAIN = 0.02
"""The script has chosen its precision for speed or memory, and a wider one has to win clearly."""
_BAD_IN_ANY_PRECISION = ("bad_input", "invalid_parameter")
_OVERFLOWS = (None, "half_overflow", "exp_overflow")


class WiderPrecision(RemedyType):
    """Its value is a `Precision`, which is also the name of its experiment."""

    action = Action.CHANGE_PRECISION
    setting = "precision"
    experiments = (Wording("bf16", "in bf16", is_failure_told=False), Wording("fp32", "in fp32"))

    def describe(self, value: Precision) -> str:
        return f"precision {value}"

    def abbreviate(self, value: Precision) -> str:
        return value

    def variants(self, clues: Clues) -> Iterator[Variant]:
        half_types = {"float16"} if clues.half_types is None else clues.half_types
        present = clues.settings.precision
        if "bf16" in clues.precisions and "float16" in half_types and present in (None, "fp16"):
            yield Variant("bf16", {self.setting: "bf16"})
        if "fp32" in clues.precisions and half_types and present != "fp32":
            yield Variant("fp32", {self.setting: "fp32"})

    def cure(self, case: Case, experiment: str) -> Plan:
        return plans.give_back_skips(case, self._change_to(experiment))

    def contenders(self, case: Case) -> Iterator[Contender]:
        if case.evidence.cause != UNDERFLOW:
            return
        for name in ("bf16", "fp32"):
            if name in case.evidence.precisions and (plan := plans.roll_back(case, self._change_to(name))):
                yield Contender(f"in {name}", plan, LEAST_GAIN)

    def _change_to(self, name: str) -> Plan:
        return Plan(f"changed the precision to {name}", (self.action,), {self.setting: name})

    def cause(self, traced: str | None) -> str | None:
        if traced in _BAD_IN_ANY_PRECISION:
            return traced
        return "half_overflow" if traced in _OVERFLOWS else "half_rounding"
