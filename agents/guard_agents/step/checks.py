"""The cheap checks of what a step did on this rank."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from guard.errors import UsageError
from guard.records import Kind, Phase
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.step.changes import ModelChanges
from guard_agents.step.context import Gradients, StepContext, Symptom
from guard_agents.step.finiteness import FinitenessCheck, Keyed
from guard_agents.step.update_bound import UpdateBound
from guard_agents.tensors.norms import norms
from guard_agents.tensors.shards import local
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

    def measure(self, context: StepContext, result: Any) -> None:
        """Everything comes to the host in one read."""
        if not context.has_loss:
            result = {**(result if isinstance(result, Mapping) else {}), "loss": 0.0}
        scalars = _scalars_of(result)
        context.loss_value = scalars["loss"]
        tensors = self._finiteness.changed_by_a_step(lambda: not self._bound.holds(context))
        moments = self._finiteness.moments() if self._moments_at_risk(context) else []
        scales: list[Any] = [scale_of(scaler) for scaler in self._watched.scalers.values()]
        measured = norms([tensor for _, tensor in tensors + moments], self._watched.device)
        unread, context.unread = context.unread, None
        vector = measured if unread is None else torch.cat([measured, unread.vector])
        flags = [] if context.script_wrote is None else [context.script_wrote]
        groups = _read_together(vector, list(scalars.values()), self._rates, self._scales, scales, flags)
        each, values, rates, old_scales, scales, read_flags = groups
        context.script_wrote = next(iter(read_flags), None)
        if unread is not None:
            unread.on_read(each[len(measured) :])
            del each[len(measured) :]
        context.metrics = dict(zip(scalars, values, strict=True))
        context.loss = context.metrics.pop("loss")
        context.lr = (min(rates) if min(rates) < 0 else max(rates)) if rates else None
        context.scale = min(scales, default=context.scale)
        context.overflowed |= any(new < old or new == 0 for old, new in zip(old_scales, scales, strict=True))
        context.symptom = self._symptom(context, tensors, moments, each)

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
                text = f"the update made {label(keys[0])} non-finite, from finite gradients"
                return Symptom(Kind.NON_FINITE, Phase.OPTIMIZER, text, tuple(keys))
            return Symptom(Kind.NON_FINITE, Phase.BUFFER, f"{label(keys[0])} became non-finite", tuple(keys))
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
        text = f"the gradient of {self._watched.label(key)} is non-finite"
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


def _is_on_host(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_cpu


def _read_together(vector: torch.Tensor, *groups: list[Any]) -> list[list[float]]:
    """The vector and each group of scalars, as floats."""
    wide = torch.float32 if vector.device.type == "mps" else torch.float64
    if not vector.is_cpu:  # to send a number to the device would be one more wait
        groups = tuple([each.item() if _is_on_host(each) else each for each in group] for group in groups)
    tensors = [value for group in groups for value in group if isinstance(value, torch.Tensor)]
    parts = [local(part.detach()) for part in (vector, *tensors) if part.numel()]
    if len(parts) == 1 and not len(vector):  # the loss alone
        values = [float(parts[0].item())]
    else:
        values = torch.cat([part.reshape(-1).to(vector.device, wide) for part in parts or [vector]]).tolist()
    read = iter(values[len(vector) :])
    floats = [
        [next(read) if isinstance(each, torch.Tensor) else float(each) for each in group] for group in groups
    ]
    return [values[: len(vector)], *floats]
