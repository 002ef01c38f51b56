"""Signs that half precision loses a model's gradients or updates, though nothing is NaN."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from guard.detectors.damage import Sign
from guard.detectors.robust import median
from guard.detectors.state import Stateful

UNDERFLOW = "gradient_underflow"
LOST_UPDATES = "updates_round_away"

COARSE_IN_FP16 = 8 * 2.0**-24
"""Up to here fp16 has only eight values above 0, so such a gradient has lost nearly all its digits."""

_FIRST_LOOKS = (53, 113, 413, 2013, 10_013)
"""The later ones are for runs with a long warm-up. None is a step in which the audits listen to layers."""
_STEPS_FOR_LOST_UPDATES_TO_SHOW = 100
"""A rate that is so small lowers the loss too slowly for an earlier race to tell."""
_STEPS_TO_SECOND_LOOK = 24
"""A hand-written loop has its race on recordings of the steps in between."""
_MOSTLY_COARSE = 0.5
_MOSTLY_UNMOVED = 0.6
_SHARE_OF_HIGHEST_RATE = 0.5
_SHARE_OF_FIRST_LOSS = 0.1
"""Below this a model has converged, and its gradients and updates may well be tiny."""


@dataclass
class RoundingDetector(Stateful):
    """Looks at a few steps of a run. What one of them shows is a sign only if a second one shows it too."""

    suspected: str | None = None
    """The name of the sign that the last first look has shown."""
    _rate: float = 0.0
    _highest_rate: float = 0.0
    _is_warming_up: bool = False

    def is_due(self, step: int) -> bool:
        """Tell whether this step is to be sampled."""
        is_second_look = self.suspected is not None and step - _STEPS_TO_SECOND_LOOK in _FIRST_LOOKS
        return step in _FIRST_LOOKS or is_second_look

    def note_rate(self, rate: float | None) -> None:
        """Call this after every accepted step."""
        self._rate = rate or 0.0
        self._is_warming_up = self._rate > self._highest_rate
        self._highest_rate = max(self._highest_rate, self._rate)

    def judge(
        self, step: int, share_of_first_loss: float, coarse: Mapping[str, float], unmoved: Mapping[str, float]
    ) -> Sign | None:
        """Take in a sample, and return the sign that it confirms. Both readings are by layer.

        `coarse` is the share of an fp16 gradient's squared norm that lies below `COARSE_IN_FP16`, or NaN
        if it is all zeros. `unmoved` is the share of half-precision weights that the update has not moved.
        """
        sign = None
        if share_of_first_loss > _SHARE_OF_FIRST_LOSS:
            sign = _underflow(coarse) or self._lost_updates(step, unmoved)
        suspected = self.suspected
        self.suspected = None
        if sign is None:
            return None
        if step in _FIRST_LOOKS:
            self.suspected = sign.name
            return None
        return sign if sign.name == suspected else None

    def _lost_updates(self, step: int, unmoved: Mapping[str, float]) -> Sign | None:
        if step < _STEPS_FOR_LOST_UPDATES_TO_SHOW:
            return None
        is_at_full_rate = not self._is_warming_up and self._rate > _SHARE_OF_HIGHEST_RATE * self._highest_rate
        if not (unmoved and is_at_full_rate) or (share := median(list(unmoved.values()))) <= _MOSTLY_UNMOVED:
            return None
        text = f"updates round away: {share:.0%} of the half-precision weights do not change, worst in {{}}"
        return Sign(LOST_UPDATES, text, max(unmoved, key=unmoved.__getitem__))


def _underflow(coarse: Mapping[str, float]) -> Sign | None:
    # One layer may have no gradient by design, as behind a gate that starts at 0.
    with_gradient = {layer: share for layer, share in coarse.items() if not math.isnan(share)}
    if coarse and not with_gradient:
        return Sign(UNDERFLOW, "all fp16 gradients are 0, such as that of {}", next(iter(coarse)))
    layer = max(with_gradient, key=with_gradient.__getitem__, default=None)
    if layer is None or with_gradient[layer] <= _MOSTLY_COARSE:
        return None
    text = f"{with_gradient[layer]:.0%} of the gradient of {{}} is below {COARSE_IN_FP16:.0e}"
    return Sign(UNDERFLOW, f"{text}, where fp16 underflows", layer)
