"""The cheap checks of what a step did on this rank."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from guard.errors import UsageError
from guard.records import Kind, Phase
from guard.text.messages import counted
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.changes import ModelChanges
from guard_agents.step.context import Forecast, Gradients, StepContext, Symptom
from guard_agents.step.finiteness import FinitenessCheck, Keyed
from guard_agents.step.update_bound import UpdateBound
from guard_agents.tensors.norms import norms
from guard_agents.tensors.terms import Term, as_term, as_vector
from guard_agents.torch_internals.optimizers import scale_of

_SQUARE_FITS_FP32 = 1e18


class StepChecks:
    """Reads the loss, the rate, the scale and the norms of all that a step changes."""

    def __init__(
        self,
        watched: Watched,
        applier: SettingsApplier,
        finiteness: FinitenessCheck,
        changes: ModelChanges,
        bound: UpdateBound,
    ) -> None:
        self._bound = bound
        self._watched = watched
        self._applier = applier
        self._finiteness = finiteness
        self._changes = changes
        self._rates: list[Any] = []
        self._scales: list[Any] = []

    def begin(self, *, is_vigilant: bool) -> None:
        """The step's scheduler and scaler change the rates and scales."""
        self._bound.begin_step(is_wanted=not is_vigilant)
        self._rates = [
            group["lr"]
            for adapter in self._watched.adapters
            for part in adapter.parts()
            for group in adapter.rate_groups(part)
        ]
        self._scales = [scale_of(scaler) for scaler in self._watched.scalers.values()]

    def measure(self, context: StepContext, result: Any) -> dict[str, Any]:
        """Queue all that is to be read, and return the step's scalars. The read fills in the context."""
        if not context.has_loss:
            result = {**(result if isinstance(result, Mapping) else {}), "loss": 0.0}
        scalars = _scalars_of(result)
        context.loss_value = scalars["loss"]
        tensors = self._finiteness.changed_by_a_step(lambda: not self._bound.holds(context))
        moments = self._finiteness.moments() if self._moments_at_risk(context) else []
        checked = [tensor for _, tensor in tensors + moments]
        measured = [norms(checked, self._watched.device)] if checked else []
        scales = [scale_of(scaler) for scaler in self._watched.scalers.values()]
        if context.forecast is not None:
            self._foresee(context, context.forecast, measured, scales)

        def on_read(
            each: list[float],
            values: list[float],
            rates: list[float],
            old_scales: list[float],
            new_scales: list[float],
        ) -> None:
            context.metrics = dict(zip(scalars, values, strict=True))
            context.loss = context.metrics.pop("loss")
            if rates:
                context.lr = min(rates) if min(rates) < 0 else max(rates)
            if new_scales:
                context.scale = min(new_scales)
                context.overflowed |= any(map(_has_overflowed, old_scales, new_scales))
            context.symptom = self._symptom(context, tensors, moments, each)

        context.reads.later(on_read, measured, list(scalars.values()), self._rates, self._scales, scales)
        return scalars

    def _foresee(
        self, context: StepContext, forecast: Forecast, measured: list[torch.Tensor], scales: list[Any]
    ) -> None:
        forecast.loss = as_term(context.loss_value) if context.has_loss else None
        if self._rates:
            least, greatest = self._extremes(self._rates)
            if isinstance(least, torch.Tensor):
                forecast.lr = torch.where(least < 0, least, greatest)
            else:
                forecast.lr = least if least < 0 else greatest
        forecast.scale = self._extremes(scales)[0] if scales else context.scale
        forecast.doubts += map(_has_overflowed, map(as_term, self._scales), map(as_term, scales))
        forecast.doubts += [vector.sum() * 0 for vector in measured]  # NaN unless all are finite

    def _extremes(self, scalars: list[Any]) -> tuple[Term, Term]:
        terms: list[Any] = list(map(as_term, scalars))
        if len(terms) == 1 or not any(isinstance(term, torch.Tensor) for term in terms):
            return min(terms), max(terms)
        least, greatest = as_vector(terms, self._watched.device).aminmax()
        return least, greatest

    def form_has_changed(self) -> bool:
        return self._changes.refresh()

    def sparsity(self) -> float | None:
        pruned = self._applier.sparsity
        return self._changes.user_sparsity() if pruned is None else pruned

    def _moments_at_risk(self, context: StepContext) -> bool:
        """In fp32 only a vast gradient overflows a moment and spares the weight. Audits see the rest."""
        vast = any(reading.total > _SQUARE_FITS_FP32 for reading in context.gradients.values())
        return context.landed and (vast or self._applier.has_half_weights)

    def _symptom(
        self, context: StepContext, tensors: Keyed, moments: Keyed, each: list[float]
    ) -> Symptom | None:
        label = self._watched.label
        if not math.isfinite(context.loss):
            return Symptom(Kind.NON_FINITE, Phase.LOSS, f"the loss is {_spelt(context.loss)}")
        spoilt = [reading for reading in context.gradients.values() if not math.isfinite(reading.total)]
        if reading := context.refused or next(iter(spoilt), None):
            return self._gradient_symptom(reading)
        if keys := self._finiteness.non_finite(tensors, each[: len(tensors)]):
            if keys[0] in self._watched.parameters:
                text = f"the update put NaN or inf into {label(keys[0])}, though the gradients were finite"
                return Symptom(Kind.NON_FINITE, Phase.OPTIMIZER, text, tuple(keys))
            return Symptom(Kind.NON_FINITE, Phase.BUFFER, f"{label(keys[0])} became NaN or inf", tuple(keys))
        if keys := self._finiteness.non_finite(moments, each[len(tensors) :]):
            text = f"the optimizer's state for {label(keys[0])} overflowed"
            return Symptom(Kind.NON_FINITE, Phase.OPTIMIZER, text, tuple(keys))
        return None

    def _gradient_symptom(self, reading: Gradients) -> Symptom:
        if not any(reading.norms):  # the layout told only their total
            kind = Kind.GRADIENT_SPIKE if math.isfinite(reading.total) else Kind.NON_FINITE
            return Symptom(kind, Phase.BACKWARD, f"the gradient norm is {reading.total:.3g}")
        sizes = [norm if math.isfinite(norm) else math.inf for norm in reading.norms]
        key = self._watched.key_of[id(reading.parameters[sizes.index(max(sizes))])]
        if math.isfinite(reading.total):
            text = f"the gradient norm is {reading.total:.3g}, most of it in {self._watched.label(key)}"
            return Symptom(Kind.GRADIENT_SPIKE, Phase.BACKWARD, text, (key,))
        text = f"the gradient of {self._watched.label(key)} is NaN or inf"
        others = sizes.count(math.inf) - 1
        if others > 0:
            text += f", as in {counted(others, 'other weight')}"
        return Symptom(Kind.NON_FINITE, Phase.BACKWARD, text, (key,))


def _spelt(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, Real) or (isinstance(value, np.ndarray) and isinstance(value[()], Real))


def _scalars_of(result: Any) -> dict[str, Any]:
    values = result if isinstance(result, Mapping) else {"loss": result}
    if not is_scalar(loss := values.get("loss")):
        got = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, torch.Tensor)
            else type(loss).__name__
        )
        got = got if "loss" in values else f"a mapping with the keys {list(values)}"
        raise UsageError(
            f'the step function should return its loss, or a mapping with a "loss", and gave {got}'
        )
    return {name: value for name, value in values.items() if is_scalar(value)}


def _has_overflowed(old_scale: Any, new_scale: Any) -> Any:
    """Both may be numbers, or tensors on the device."""
    return (new_scale < old_scale) | (new_scale == 0)
