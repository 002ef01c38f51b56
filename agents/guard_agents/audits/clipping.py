"""Gradients that are clipped while a GradScaler's factor is still in them."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from guard.records import Incident, Kind
from guard.text.messages import compose
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import warning
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.runner import StepResult
from guard_agents.tensors.norms import plain_values
from guard_agents.torch_internals.optimizers import scale_of

_SAMPLED_GRADIENTS = 16
_FEWEST_STEPS = 6
_LEAST_LIMIT = 0.005
"""No one means to clip below this."""


class ScaledClipping(Audit):
    """The gradient's norm, or its largest value, is then the script's limit divided by the scale."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self.close()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._watched.scalers:
            return
        self._scale = float(min(map(scale_of, self._watched.scalers.values())))
        gradients = [plain_values(p.grad.detach()) for p in parameters_of(optimizer) if p.grad is not None]
        peaks = [each.abs().max().float() for each in gradients[-_SAMPLED_GRADIENTS:] if each.numel()]
        is_scaled = getattr(optimizer, "grad_scale", None) is not None  # a fused optimizer unscales later
        if peaks and self._scale:
            self._note(f"peak {id(optimizer)}", float(torch.stack(peaks).max()) / self._scale**is_scaled)

    def after_step(self, result: StepResult) -> list[Incident]:
        if self._watched.scalers and result.verdict.grad_norm is not None:
            self._steps += 1
            for place, norm in enumerate([result.verdict.grad_norm, *result.verdict.grad_norms]):
                self._note(f"norm {place}", norm or 0.0)
        return []

    def summary(self) -> list[float]:
        hits = [hit for counts in self._limits.values() for hit in counts.items()]
        enough = max(_FEWEST_STEPS, self._steps / 2)
        return next(([limit, self._scale] for limit, count in hits if count >= enough), [])

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        if not (found := next(filter(None, summaries), None)):
            return []
        text = compose(
            "the gradients seem to be clipped before the GradScaler has unscaled them",
            evidence=f"their size is repeatedly {found[0]:g} divided by the loss scale, {found[1]:g}",
        )
        return [
            warning(step, Kind.SCALED_CLIPPING, text, "Call `scaler.unscale_(optimizer)` before clipping")
        ]

    def close(self) -> None:
        self._limits: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self._steps, self._scale = 0, 1.0

    def _note(self, measure: str, size: float) -> None:
        """People choose round limits. After a proper clipping it is `size` itself that is round."""
        limit = _as_round_number(size * self._scale)
        if limit and limit >= _LEAST_LIMIT and (size < _LEAST_LIMIT or not _as_round_number(size)):
            self._limits[measure][limit] += 1


def _as_round_number(value: float) -> float | None:
    rounded = float(f"{value:.2g}")
    return rounded if math.isfinite(value) and math.isclose(value, rounded, rel_tol=1e-3) else None
