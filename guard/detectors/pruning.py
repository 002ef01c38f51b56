"""Signs that the guard's own pruning has cost more quality than its sparsity calls for."""

from collections.abc import Callable

from guard.config import PruningConfig
from guard.detectors.damage import Sign
from guard.detectors.robust import median

TOO_SOON = "pruned_too_soon"
TOO_HARD = "pruned_too_hard"

SETTLING_STEPS = 20
"""A model needs about this many steps after its last mask update, before its loss says what it has lost."""
_STEPS_TO_RECOVER = 60
_UNTRAINED_STEPS = 50
_MOST_OF_THE_WEIGHTS = 0.6
_SHORTEST_GENTLE_SCHEDULE = 200
_STEPS_COMPARED = 15
_LASTING_RISE = 1.4
"""A schedule that was tuned by hand left the loss up to 1.3 times as high, and a harmful one 1.5 or more."""


def judged_at(schedule: PruningConfig) -> int:
    """Return the step before which a schedule is judged, so that a gentler one has time to end as sparse."""
    recovered = schedule.end_step + _STEPS_TO_RECOVER
    return max(recovered, _SHORTEST_GENTLE_SCHEDULE) if _is_early(schedule) else recovered


def judge(schedule: PruningConfig, step: int, losses: Callable[[int, int], list[float]]) -> Sign | None:
    """Return the sign that the losses before this step show. `losses` gives those between two steps."""
    if _is_early(schedule):
        text = (
            f"{schedule.final_sparsity:.0%} of the weights were pruned as early as step {schedule.end_step}"
        )
        return Sign(TOO_SOON, text)
    before = losses(schedule.begin_step - _STEPS_COMPARED, schedule.begin_step)
    latest = losses(step - _STEPS_COMPARED, step)
    if not (before and latest and 0 < _LASTING_RISE * median(before) < median(latest)):
        return None
    text = (
        f"pruning has raised the loss from {median(before):.3g} to {median(latest):.3g}, and it has stayed up"
    )
    return Sign(TOO_HARD, text)


def _is_early(schedule: PruningConfig) -> bool:
    return schedule.end_step < _UNTRAINED_STEPS and schedule.final_sparsity > _MOST_OF_THE_WEIGHTS
