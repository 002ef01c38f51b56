"""A learning rate that cannot train."""

from guard.records import Incident, Kind
from guard_agents.audits.finding import warning

_VANISHED = 1e-6
_FEWEST_STEPS = 25
_SHARE_OF_RUN = 0.02


class LearningRates:
    def __init__(self) -> None:
        self._peak = 0.0
        self._vanished_since: int | None = None

    def audit(self, step: int, lr: float | None) -> list[Incident]:
        if lr is None:
            return []
        self._peak = max(self._peak, lr)
        if lr > _VANISHED * self._peak:
            self._vanished_since = None
            return []
        if lr < 0:
            text = f"the learning rate is negative ({lr:.3g}), so each update raises the loss"
            return [warning(step, Kind.LEARNING_RATE, text, "Make the schedule as long as the whole run")]
        since = self._vanished_since = (
            step if self._vanished_since is None else min(step, self._vanished_since)
        )
        if step - since < max(_FEWEST_STEPS, _SHARE_OF_RUN * step):  # a decay to zero ends like this
            return []
        text = f"the learning rate has been {lr:.3g} or near it since step {since}"
        advice = "Check that the schedule is long enough, and is not stepped per batch instead of per epoch"
        return [warning(step, Kind.LEARNING_RATE, text, advice)]
