"""A learning rate that cannot train."""

from guard.records import Incident, Kind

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
            text = (
                f"the learning rate is negative ({lr:.3g}), so updates climb the loss. "
                "Size the schedule for the whole run."
            )
            return [Incident(step=step, kind=Kind.LEARNING_RATE, message=text)]
        since = self._vanished_since = (
            step if self._vanished_since is None else min(step, self._vanished_since)
        )
        if step - since < max(_FEWEST_STEPS, _SHARE_OF_RUN * step):  # a decay to zero ends like this
            return []
        text = (
            f"the learning rate has been {lr:.3g} or near it since step {since}. "
            "The schedule may be too short, or be stepped per batch in place of per epoch."
        )
        return [Incident(step=step, kind=Kind.LEARNING_RATE, message=text)]
