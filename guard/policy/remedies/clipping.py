"""Clips the gradients at a multiple of their usual norm."""

import math
from collections.abc import Sequence

from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import (
    MeasuredRemedy,
    OptimizerFacts,
    PendingUpdate,
    Rehearsal,
    UpdateRemedy,
)
from guard.records import Action

_TIMES_USUAL = 5
_REHEARSED_SHARE = 0.1


class Clipping(MeasuredRemedy, UpdateRemedy):
    """Its value is the largest norm that an optimizer's gradients may have."""

    action = Action.CLIP_GRADIENTS
    setting = "clip_norm"
    name = "gradient clipping"
    tames_spikes = True

    def describe(self, value: float) -> str:
        return f"gradients clipped at {value:.3g}"

    def abbreviate(self, value: float) -> str:
        return f"clip at {value:.3g}"

    def can_act_on(self, optimizers: Sequence[OptimizerFacts]) -> bool:
        return bool(optimizers)

    def before_update(self, update: PendingUpdate, value: float) -> None:
        norm = update.gradient_norm
        if norm is not None and value < norm < math.inf:
            update.scale_gradients(value / norm)

    def rehearse(self, update: Rehearsal, value: float) -> None:
        update.scale_gradients(_REHEARSED_SHARE)


def plan(case: Case) -> Plan | None:
    """Return None if clipping is on already, would change nothing, or has no usual norm to go by."""
    usual = case.evidence.grad_norm
    if case.settings.clip_norm is not None or not usual or Clipping.action in case.evidence.inert:
        return None
    limit = float(f"{_TIMES_USUAL * usual:.2g}")
    return Plan(
        f"turned on gradient clipping at norm {limit:g}", (Clipping.action,), {Clipping.setting: limit}
    )
